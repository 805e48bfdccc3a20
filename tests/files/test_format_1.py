"""Files that release 0.1.0 wrote still give the answers that it gave.

`answers.json` holds those answers. Neither it nor the files may be written again with later code.
"""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file
from saved import FIXTURES, fixture_model, header_of

import softprompt as sp
from softprompt.files.prompt_file import PromptFile

FOLDER = FIXTURES / "format-1"
RECORDS = json.loads((FOLDER / "answers.json").read_text())
shared_model = cache(fixture_model)


@pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
@pytest.mark.parametrize("name", RECORDS)
def test_a_file_answers_as_it_did_and_again_when_saved_as_format_2(name, tmp_path):
    record = RECORDS[name]
    model = shared_model(record["backbone"])
    original, resaved = FOLDER / f"{name}.safetensors", tmp_path / "resaved.safetensors"
    assert model.load_task(original) == name
    model.save_task(name, resaved)
    model.load_task(resaved, f"{name} resaved")

    for task in (name, f"{name} resaved"):
        answers = model.answer(record["rows"], task)
        for answer, expected in zip(answers, record["answers"], strict=True):
            assert answer["prediction"] == expected["prediction"]
            expected_probs = pytest.approx(expected.get("probabilities", {}), abs=2e-5)
            assert answer.get("probabilities", {}) == expected_probs

    before, after = header_of(original), header_of(resaved)
    assert (before["version"], after["version"]) == (1, 2)
    for key in ("name", "method", "members", "run", "scores"):
        assert after.get(key) == before.get(key)
    assert after["task"].items() >= before["task"].items()
    np.testing.assert_equal(load_file(resaved), load_file(original))


def test_a_task_typed_again_is_rendered_as_the_file_was_trained():
    record, model = RECORDS["chat"], shared_model("gpt2")
    task = sp.Task("{text}", ["yes", "no"], chat=True, system="answer yes or no")
    model.load_task(FOLDER / "chat.safetensors", "typed again", task)
    expected = [pytest.approx(answer["probabilities"], abs=2e-5) for answer in record["answers"]]
    assert model.predict_proba(record["rows"], "typed again") == expected


@pytest.mark.parametrize("name", ["chat", "sentence-pair"])
def test_these_files_would_answer_otherwise_under_the_current_rendering(name):
    record = RECORDS[name]
    model = shared_model(record["backbone"])
    file = PromptFile.read(FOLDER / f"{name}.safetensors")
    current = replace(file, task=file.task.replace(rendering_version=2))
    model.load_task(current, "current", replace=True)
    [probs] = model.predict_proba(record["rows"][:1], "current")
    assert probs != pytest.approx(record["answers"][0]["probabilities"], abs=1e-3)
