"""Labelled spans and answers in a text: what is read from a row, learned, saved and served."""

import itertools
import json
from urllib.request import Request, urlopen

import numpy as np
import pytest
import tiny
import torch
from plain import Plain
from server import serving

import softprompt as sp
from softprompt.tasks.answers import span_metrics, squad_metrics

SPANS = sp.Task("{text}", ["animal", "colour"], "spans", extract="text")
QUESTION = sp.Task("{question}\n{text}", target="answers", extract="text")
BACKBONES = [*tiny.KINDS, "sentence-encoder"]
METHODS = [sp.PrefixTuning, sp.PromptTuning, sp.PTuning]


def make_model(family):
    if family == "sentence-encoder":
        return tiny.sentence_encoder()
    return tiny.model(family)


def make_rows():
    rows = []
    options = ["the", "a very dull"], ["red", "green", "blue"], ["cat", "dog"]
    for opening, colour, animal in itertools.product(*options):
        text = f"{opening} {colour} {animal} sat on the mat"
        spans = [
            {"start": text.index(word), "end": text.index(word) + len(word), "label": label}
            for word, label in [(colour, "colour"), (animal, "animal")]
        ]
        rows.append({"text": text, "spans": spans, "question": "a?", "answers": animal})
    return rows


ROWS = make_rows()


@pytest.mark.parametrize("family", BACKBONES)
def test_losses_in_a_mixed_batch_equal_the_plain_computation(family):
    model = make_model(family)
    model.add_task("mood", tiny.MOOD, sp.PrefixTuning(2))
    names = []
    for task, method in itertools.product([SPANS, QUESTION], METHODS):
        names.append(f"{task.target} {method.__name__}")
        model.add_task(names[-1], task.replace(max_length=32), method(3))
    tiny.jiggle(model)
    row = {**ROWS[0], "text": ROWS[0]["text"] + " and a film" * 12, "label": "up"}
    losses = model(model.collate([row] * 7, [*names, "mood"])).losses
    for name, loss in zip(names, losses, strict=False):
        windows = model.collate([row], name).examples
        assert len(windows) > 1
        torch.testing.assert_close(loss, Plain(model, name).loss(windows), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "method"), list(zip(BACKBONES, itertools.cycle(METHODS), strict=False))
)
def test_both_kinds_are_learned_saved_and_served(family, method, tmp_path):
    model, loaded = make_model(family), make_model(family)
    for name, task in {"spans": SPANS, "answer": QUESTION}.items():
        model.add_task(name, task, method(4))
        sp.Trainer(model, name, steps=4, batch_size=12).fit(ROWS, validation=ROWS)
        assert model.evaluate(ROWS, name)["f1"] == 1
        model.save_task(name, tmp_path / f"{name}.safetensors")
        loaded.load_task(tmp_path / f"{name}.safetensors")

    expected = [
        [
            {"start": 4, "end": 7, "label": "colour", "text": "red"},
            {"start": 8, "end": 11, "label": "animal", "text": "cat"},
        ],
        "cat",
    ]
    assert loaded.predict([ROWS[0]] * 2, ["spans", "answer"]) == expected
    words = {"text": ROWS[0]["text"].split()}
    assert loaded.predict([words, ""], "spans") == [["O", "B-colour", "B-animal", *"OOOO"], []]
    body = json.dumps({"rows": [ROWS[0]] * 2, "task": ["spans", "answer"]}).encode()
    with serving(loaded) as port:
        headers = {"Content-Type": "application/json"}
        response = json.load(urlopen(Request(f"http://127.0.0.1:{port}/predict", body, headers)))
    assert [result["prediction"] for result in response["results"]] == expected


@pytest.mark.parametrize("task", [SPANS, QUESTION])
def test_what_makes_no_sense_for_these_kinds_is_refused(task):
    model = tiny.model("bert")
    with pytest.raises(sp.SoftpromptError, match="has to be learned"):
        model.add_task("hard", task)
    with pytest.raises(sp.SoftpromptError, match=r"Remove \{mask\}"):
        model.add_task("t", task.replace(template="{text} {mask}"), sp.PrefixTuning(2))
    model.add_task("t", task, sp.PrefixTuning(2))
    for method in (model.generate, model.predict_proba):
        with pytest.raises(sp.SoftpromptError, match="Use predict"):
            method(ROWS)


@pytest.mark.parametrize(
    "cell",
    [
        [{"start": 2, "end": 5, "label": "Animal"}],
        [[1, 6, "animal"], [2, 5, "animal"]],
        {"start": np.array([2]), "end": [5.0], "label": ["animal"]},
        '[{"start": 2, "end": 5, "label": "animal", "text": "cat"}]',
    ],
)
def test_spans_are_read_in_the_forms_that_tools_write(cell):
    reference = SPANS.answers.reference({"text": "a cat sat", "spans": cell})
    assert reference == [{"start": 2, "end": 5, "label": "animal", "text": "cat"}]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("cat", [(7, 10)]),  # The whole word, and not the start of "cats".
        ("[1]", [(11, 14)]),
        (["a", "cats "], [(5, 6), (0, 4)]),
        ({"text": ["cat", "a cat"], "answer_start": [0, 5]}, [(0, 3), (5, 10)]),
        ([{"text": "cat", "answer_start": 7}], [(7, 10)]),
        ("{'text': [], 'answer_start': []}", []),
        ("", []),
    ],
)
def test_answers_are_read_as_text_or_in_squads_form(cell, expected):
    assert QUESTION.answers.locate_answers({"text": "cats a cat [1]", "answers": cell}) == expected


@pytest.mark.parametrize(
    ("task", "cells", "message"),
    [
        (SPANS, {"spans": [[2, 50, "animal"]]}, "9 characters .* from 2 to 50"),
        (SPANS, {"spans": [[-3, 2, "animal"]]}, "from -3 to 2"),
        (SPANS, {"spans": [[0, 5, "animal"], [2, 9, "colour"]]}, "overlap"),
        (SPANS, {"spans": [[0, 1, "plant"]]}, "one of the labels"),
        (SPANS, {"spans": [[0.5, 1, "animal"]]}, "whole number"),
        (SPANS, {"spans": [{"start": 3, "end": 6, "label": "animal", "text": "cat"}]}, "UTF-16"),
        (SPANS, {"spans": ["O", "O", "O"]}, "a list of words"),
        (SPANS, {"text": ["a", "cat"], "spans": ["O"]}, "each of the 2 words .* found 1"),
        (SPANS, {"text": ["cat"], "spans": ["animal"]}, "tag_scheme='plain'"),
        (SPANS, {"text": ["cat"], "spans": [1]}, "list every tag"),
        (QUESTION, {"answers": "dog"}, "'dog' isn't in 'text'"),
        (QUESTION, {"answers": {"text": ["cat"], "answer_start": [3]}}, "first at 2"),
    ],
)
def test_a_bad_row_is_named(task, cells, message):
    model = tiny.model("bert")
    model.add_task("task", task, sp.PrefixTuning(2))
    with pytest.raises(sp.SoftpromptError, match=f"Row 2: .*{message}"):
        model.collate([ROWS[0], {**ROWS[0], "text": "a cat sat", **cells}])


def test_tags_may_be_numbers_or_plain():
    numbered = sp.Task("{text}", ["O", "I-pet", "B-pet"], "tags", extract="text")
    row = {"text": "['a' 'red' 'cat']", "tags": np.array([0, 2, 1])}
    assert numbered.answers.reference(row) == ["O", "B-pet", "I-pet"]

    model = tiny.model("bert")
    plain_tags = sp.Task("{text}", ["DET", "NOUN"], "tags", extract="text", tag_scheme="plain")
    model.add_task("task", sp.Task.from_dict(plain_tags.to_dict()), sp.PrefixTuning(2))
    row = {"text": ["a", "cat", "xy"], "tags": ["DET", "NOUN", "NOUN"]}
    assert model.collate([row]).examples[0].token_targets == (0, 1, 1, 1)
    sp.Trainer(model, "task", steps=5).fit([row])
    assert model.predict([row]) == [row["tags"]]


def test_the_best_tags_are_the_best_of_all_well_formed_ones():
    scheme = SPANS.answers.scheme
    well_formed = []
    for tags in itertools.product(scheme.names, repeat=4):
        pairs = itertools.pairwise(["O", *tags])
        if all(tag[0] != "I" or tag[1:] == previous[1:] for previous, tag in pairs):
            well_formed.append([scheme.names.index(tag) for tag in tags])
    for scores in np.random.default_rng(0).normal(size=(30, 4, 5)):
        best = well_formed[scores[range(4), well_formed].sum(1).argmax()]
        assert scheme.best_tags(scores) == [scheme.names[index] for index in best]


def test_only_a_whole_span_with_its_label_counts():
    references = [["B-a", "I-a", "O", "B-b"], ["B-a", "B-a"]]
    predictions = [["I-a", "I-a", "O", "B-a"], ["B-a", "I-a"]]
    assert span_metrics.precision(predictions, references) == 1 / 3
    assert span_metrics.recall(predictions, references) == 1 / 4
    assert span_metrics.f1(predictions, references) == 2 / 7
    assert span_metrics.f1([[]], [[]]) == 0


def test_squads_scores_take_the_closest_reference():
    predictions = ["The Cat!", "red dog", "", "cat", "北京市"]
    references = [["dog", "cat"], ["big red old dog"], [], [], ["北京"]]
    assert squad_metrics.exact_match(predictions, references) == 2 / 5
    assert squad_metrics.f1(predictions, references) == pytest.approx((1 + 2 / 3 + 1 + 0.8) / 5)
