"""Files that release 0.1.0 wrote still give the answers that it gave.

`answers.json` holds those answers. Neither it nor the files may be written again with later code.
"""

import json
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file
from saved import FIXTURES, fixture_model, header_of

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
