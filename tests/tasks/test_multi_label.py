"""Several labels a row, and thresholds."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

import softprompt as sp
from softprompt.tasks.answers.multi_label import macro_f1, micro_f1

LABELS = ["cat", "dog", "food"]
TAGS = sp.Task("{text}", LABELS, multi_label=True, label_separator=";")
ROWS = [
    {"text": "the cat sat", "label": ["cat"]},
    {"text": "a dog sat on the mat", "label": ["dog"]},
    {"text": "the cat and the dog", "label": ["cat", "dog"]},
    {"text": "fine food", "label": ["food"]},
    {"text": "good dog food", "label": ["dog", "food"]},
    {"text": "it was a film", "label": []},
]
BACKBONES = [*tiny.KINDS, "sentence-encoder"]


def load(backbone):
    return tiny.sentence_encoder("bert") if backbone == "sentence-encoder" else tiny.model(backbone)


@pytest.mark.parametrize(
    "cells",
    [
        {"label": ["food", "cat"]},
        {"label": np.array([1, 0, 1])},
        {"label": [1.0, 0.0, 1.0]},
        {"label": [True, False, True]},
        {"label": " Cat ; food;"},
        {"label": "['cat' 'food']"},
        {"label": "[1, 0, 1]"},
        {"label": {"cat": 0.9, "dog": 0.2, "food": 1}},
        {"cat": "1", "Dog": "", "food": "True"},
    ],
)
def test_every_form_of_the_answer_gives_the_same_labels(cells):
    assert TAGS.answers.reference({"text": "a", **cells}) == ["cat", "food"]


@pytest.mark.parametrize("cell", [[], "", " ", "[]", None, float("nan"), [0, 0, 0]])
def test_a_row_may_have_no_labels(cell):
    assert TAGS.answers.reference({"label": cell}) == []


@pytest.mark.parametrize(
    ("labels", "cells", "message"),
    [
        (LABELS, {"label": "cat|dog"}, r"label_separator='\|'"),
        (LABELS, {"label": ["bird"]}, "found 'bird'"),
        (LABELS, {"label": [1, 0]}, "each of the 3 labels"),
        (LABELS, {"cat": 1, "dog": 2, "food": 0}, "0 or 1 in 'dog'"),
        (LABELS, {"cat": 1, "dog": 0}, "the column 'food'"),
        (LABELS, {"tags": ["cat"]}, "the column 'label'"),
        ([0, 1], {"label": [1, 0]}, "a list of labels or a 0/1 vector"),
    ],
)
def test_an_unclear_answer_is_refused(labels, cells, message):
    with pytest.raises(sp.SoftpromptError, match=message):
        sp.Task("{text}", labels, multi_label=True).check_row({"text": "a", **cells})


def test_numbered_labels_are_told_from_a_vector():
    answers = sp.Task("{text}", [0, 1, 2], multi_label=True).answers
    assert answers.reference({"label": [0, 1]}) == [0, 1]
    assert answers.reference({"label": [0, 1, 1]}) == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"multi_label": True, "calibrate": True},
        {"label_separator": ";"},
        {"multi_label": True, "label_separator": ""},
        {"threshold": 80},
        {"threshold": float("nan")},
        {"threshold": 0.5, "labels": None},
        {"multi_label": True, "labels": None},
    ],
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(sp.SoftpromptError):
        sp.Task("{text}", **{"labels": LABELS, **options})


def test_demonstrations_show_every_label_and_survive_saving():
    task = TAGS.replace(template="{text}:", demonstrations=[ROWS[2], ROWS[5]], separator="\n")
    assert task.spell() == "the cat and the dog: cat, dog\nit was a film: none"
    assert sp.Task.from_dict(task.to_dict()).spell() == task.spell()


def test_f1_agrees_with_scikit_learn():
    predicted, right = np.random.default_rng(0).random((2, 30, 5)) < 0.3
    lists = [[np.flatnonzero(row).tolist() for row in table] for table in (predicted, right)]
    assert micro_f1(*lists) == pytest.approx(f1_score(right, predicted, average="micro"))
    assert macro_f1(*lists) == pytest.approx(f1_score(right, predicted, average="macro"))


def test_probabilities_and_loss_are_those_of_the_plain_computation():
    model = tiny.model("gpt2")
    model.add_task("t", TAGS, sp.PromptTuning(2))
    tiny.jiggle(model)
    prompt = model.encoder("t")()
    embeddings = model.backbone.get_input_embeddings()
    for row in ROWS:
        tokens = embeddings(torch.tensor(model.tokenizer(row["text"]).input_ids))
        inputs = torch.cat([prompt.embeddings, tokens])[None]
        state = model.backbone.base_model(inputs_embeds=inputs).last_hidden_state[0, -1]
        logits = prompt.label_vectors @ state + prompt.label_bias
        targets = torch.tensor([float(label in row["label"]) for label in LABELS])
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        [probs] = model.predict_proba([row])
        assert list(probs.values()) == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)
        torch.testing.assert_close(model(model.collate([row])).loss, loss)


@pytest.mark.parametrize("method", [sp.PromptTuning, sp.PTuning, sp.PrefixTuning])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_method_learns_several_labels_and_saves_them(backbone, method, tmp_path):
    model = load(backbone)
    model.add_task("t", TAGS, method(2))
    before = model(model.collate(ROWS)).loss
    sp.Trainer(model, "t", steps=4, batch_size=6, progress=False).fit(ROWS)
    assert model(model.collate(ROWS)).loss < before
    model.save_task("t", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "again")
    assert model.answer(ROWS, "again") == model.answer(ROWS, "t")
    assert list(model.evaluate(ROWS, "t")) == ["micro_f1", "macro_f1"]
    with pytest.raises(sp.SoftpromptError, match="scored with label vectors"):
        model.export_task("t", tmp_path / "peft")


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_hard_prompt_judges_each_label_alone(backbone, tmp_path):
    model = load(backbone)
    model.add_task("three", TAGS)
    model.add_task("one", sp.Task("{text}", ["dog"], multi_label=True))
    three, one = model.predict_proba(["a dog sat"] * 2, ["three", "one"])
    assert three["dog"] == pytest.approx(one["dog"], abs=1e-4)
    assert model.predict(["N/A"], "three") == [[]]
    model.save_task("three", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "again")
    assert model.answer(ROWS, "again") == model.answer(ROWS, "three")


def test_the_threshold_is_each_labels_cut():
    probabilities = {"cat": 0.9, "dog": 0.6, "food": 0.1}
    assert TAGS.answers.decide(probabilities) == ["cat", "dog"]
    assert TAGS.replace(threshold=0.8).answers.decide(probabilities) == ["cat"]


def test_below_the_threshold_a_task_abstains_and_that_counts_as_a_miss():
    model = tiny.model("gpt2")
    model.add_task("sure", tiny.MOOD)
    rows = tiny.moods(12)
    confidences = [max(probs.values()) for probs in model.predict_proba(rows)]
    threshold = (min(confidences) + max(confidences)) / 2
    model.add_task("careful", tiny.MOOD.replace(threshold=threshold))
    answered = [confidence >= threshold for confidence in confidences]
    pairs = zip(model.predict(rows, "sure"), answered, strict=True)
    expected = [label if is_answered else None for label, is_answered in pairs]
    assert model.predict(rows, "careful") == expected
    scores = model.evaluate(rows, "careful")
    assert scores["coverage"] == pytest.approx(np.mean(answered))
    assert scores["accuracy"] == pytest.approx(scores["coverage"] * scores["answered_accuracy"])
