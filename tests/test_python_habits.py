"""A model among the tools that people already use: scikit-learn, transformers, and `print`."""

import pickle
from functools import partial

import datasets
import kinds
import numpy as np
import pandas
import pytest
import tiny
import torch
import transformers
from runs import MOOD, ROWS, fit, fresh, same
from safetensors.torch import load_file, save_file
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import softprompt as sp
from softprompt import classifier, engine
from softprompt.training.transformers_trainer import _separate_accelerate_state

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
TEXTS = [row["text"] for row in ROWS]
CLASSES = np.array([7 if row["label"] == "up" else 3 for row in ROWS])
OPTIONS = {"label_words": {7: "good", 3: "bad"}, "method": sp.PrefixTuning(3), "steps": 2}


def test_a_classifier_is_searched_over_and_loads_its_backbone_once(folders, monkeypatch):
    classifier._load.cache_clear()
    loads, load = [], engine.load
    monkeypatch.setattr(engine, "load", lambda *args: loads.append(args) or load(*args))
    lower = FunctionTransformer(lambda texts: [text.lower() for text in texts])
    pipeline = make_pipeline(lower, sp.PromptClassifier(folders["gpt2"], **OPTIONS))
    assert len(cross_val_score(pipeline, TEXTS, CLASSES, cv=2, error_score="raise")) == 2

    grid = {"promptclassifier__learning_rate": [1e-6, 0.1], "promptclassifier__steps": [12]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(TEXTS, CLASSES)
    assert search.best_params_["promptclassifier__learning_rate"] == 0.1
    assert len(search.best_estimator_[-1].history_.steps) == 12 and len(loads) == 1


def test_a_classifier_answers_in_its_classes_and_pickles_without_its_backbone(folders):
    estimator = sp.PromptClassifier(str(folders["gpt2"]), **OPTIONS)
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)
    probs = estimator.fit(pandas.Series(TEXTS), pandas.Series(CLASSES)).predict_proba(TEXTS)
    assert estimator.classes_.tolist() == [3, 7] and probs.shape == (24, 2)
    assert estimator.predict(np.array(TEXTS)).tolist() == estimator.model_.predict(TEXTS)
    assert np.array_equal(estimator.predict_proba(pandas.DataFrame({"body": TEXTS})), probs)
    pickled = pickle.dumps(estimator)
    assert np.array_equal(pickle.loads(pickled).predict_proba(TEXTS), probs)
    assert len(pickled) < 20_000


def test_a_classifier_leaves_a_given_model_alone_and_names_a_mistake():
    model = fresh()
    scores = cross_val_score(sp.PromptClassifier(model, **OPTIONS), TEXTS, CLASSES, cv=2)
    assert np.isfinite(scores).all() and list(model.tasks) == ["mood", "echo"]
    assert len(model.prompts) == 2
    with pytest.raises(sp.SoftpromptError, match="no option 'epochs'"):
        sp.PromptClassifier(model, epochs=2).fit(TEXTS, CLASSES)
    with pytest.raises(sp.SoftpromptError, match="one class for each text"):
        sp.PromptClassifier(model).fit(TEXTS, CLASSES[1:])
    for missing in (None, np.nan, pandas.NA):
        with pytest.raises(sp.SoftpromptError, match="Row 3: expected a class"):
            sp.PromptClassifier(model).fit(TEXTS[:3], ["up", "down", missing])
    for several in ([["up"], [], ["up", "down"]], np.eye(3, dtype=int)):
        with pytest.raises(sp.SoftpromptError, match="multi_label=True"):
            sp.PromptClassifier(model).fit(TEXTS[:3], several)


def test_transformers_trainer_saves_only_the_prompts_and_resumes(tmp_path):
    def train(resume=None):
        model = fresh()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=0.05,
            remove_unused_columns=False,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        collate = partial(model.collate, task="mood")
        trainer = transformers.Trainer(model, arguments, collate, ROWS, eval_dataset=ROWS)
        trainer.train(resume)
        return model, trainer.evaluate()["eval_loss"]

    with _separate_accelerate_state():
        whole, loss = train()
        resumed, _ = train(str(tmp_path / "checkpoint-2"))
    same(whole, resumed)
    untrained = fresh()
    batch = whole.collate(ROWS, "mood")
    assert (
        loss == pytest.approx(whole(batch).loss.item(), abs=1e-5) and loss < untrained(batch).loss
    )
    saved = load_file(tmp_path / "checkpoint-4" / "model.safetensors")
    assert saved and all(key.startswith("prompts.") for key in saved)
    untrained.load_state_dict(saved)
    same(whole, untrained)


@pytest.mark.parametrize("as_data", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("target", ["label", "mood"])
def test_transformers_trainer_is_told_to_keep_the_columns(as_data, target, tmp_path):
    model = tiny.model("gpt2")
    model.add_task("mood", MOOD.replace(target=target), sp.PrefixTuning(3))
    rows = as_data([{"text": row["text"], target: row["label"]} for row in ROWS])
    with _separate_accelerate_state():
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
        trainer = transformers.Trainer(model, arguments, model.collate, rows)
        with pytest.raises((sp.SoftpromptError, ValueError), match="remove_unused_columns=False"):
            trainer.train()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_state_dict_brings_back_the_rounded_and_calibrated_prompt(frozen, tmp_path):
    trained, loaded = fresh(), fresh().requires_grad_(not frozen)
    fit(trained, validation=ROWS, bits=4)
    assert trained.bound_task("mood").temperature != 1
    save_file(torch.nn.ModuleList([trained]).state_dict(), tmp_path / "state")
    torch.nn.ModuleList([loaded]).load_state_dict(load_file(tmp_path / "state"))
    same(trained, loaded)
    assert loaded.predict_proba(ROWS, "mood") == trained.predict_proba(ROWS, "mood")

    tiny.jiggle(trained)  # The rounding and the temperature were for the earlier weights.
    assert all(key.startswith("prompts.") for key in trained.state_dict())
    loaded.load_state_dict(trained.state_dict())
    same(trained, loaded)
    assert loaded.bound_task("mood").temperature == 1


def test_printing_a_model_tells_what_it_holds(tmp_path):
    model = fresh()
    model.add_task("hard", tiny.ECHO)
    fit(model, steps=1, output=tmp_path / "out")
    size = (tmp_path / "out").stat().st_size / 1000
    lines = str(model).splitlines()
    assert "decoder" in lines[1] and lines[2].startswith("  runner: packed")
    assert lines[3:5] == [
        f"  task 'mood': PrefixTuning of length 3, 384 parameters, a file of {size:.0f} kB",
        "    2 labels: 'up', 'down'",
    ]
    assert lines[-1] == "  task 'hard': a hard prompt, with nothing learned"


def test_every_task_is_asked_of_every_row():
    names = [kind for kind in kinds.TASKS if kind != "conversation"]
    model, rows = kinds.model_with(*names), kinds.ROWS[:3]
    answers = model.predict_all(rows)
    for name in names:
        expected = model.predict(rows, name)
        expected = pytest.approx(expected, abs=1e-5) if name == "regression" else expected
        assert [answer[name] for answer in answers] == expected
    [answer] = model.answer_all(["good"], ["text", "labels"])
    assert list(answer) == ["text", "labels"] and "probabilities" in answer["labels"]
    with pytest.raises(sp.SoftpromptError, match="Can't ask 'answer': Row 1"):
        model.predict_all(["good"], ["labels", "answer"])


def test_a_rows_loss_is_the_mean_of_its_windows_in_any_number_of_passes():
    model = kinds.model_with("spans")
    tiny.jiggle(model)  # So that the trainer leaves its label vectors as they are.
    batch = model.collate(kinds.LONG_ROWS)
    assert len(batch) == 4 < len(batch.examples)
    alone = [model(type(batch)(["spans"], [(example,)])).loss for example in batch.rows[-1]]
    output = model(batch)
    torch.testing.assert_close(output.losses[-1], torch.stack(alone).mean())
    history = fit(model, "spans", kinds.LONG_ROWS, steps=1, batch_size=4, accumulation=3)
    assert history.steps[0]["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
