"""What a task with labels reads of a text that doesn't fit."""

import numpy as np
import pytest
import tiny
import torch
from plain import Plain

import softprompt as sp
from softprompt.tasks import TruncationStats

TEXT = " ".join(np.random.default_rng(0).choice(tiny.WORDS.split(), 300))
ROW = {"text": TEXT, "label": "down"}


@pytest.mark.parametrize("family", tiny.KINDS)
def test_keep_end_cuts_the_start_even_of_a_huge_text(family):
    model = tiny.model(family)
    model.add_task("task", tiny.MOOD.replace(long_texts="keep_end", max_length=32))
    with pytest.warns(sp.SoftpromptWarning, match="1 of 1 rows were too long"):
        [(_, example)] = model.inputs(["bad " * 10**5 + "a " * 40 + "red cat"])
    shown = model.tokenizer.decode(example.tokens)
    assert "review" in shown and "a a red cat it was" in shown and "bad" not in shown


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_rows_scores_and_loss_are_the_mean_of_its_windows(family):
    model = tiny.model(family)
    task = tiny.MOOD.replace(long_texts="windows", max_length=48)
    model.add_task("task", task, sp.PrefixTuning(2))
    batch = model.collate([ROW])
    plain = Plain(model, "task")
    torch.testing.assert_close(model(batch).loss, plain.loss(batch.examples))

    expected = torch.stack(plain.scores(batch.examples)).mean(0).softmax(0).tolist()
    long, short = model.predict_proba([TEXT, "a cat"])
    assert list(long.values()) == pytest.approx(expected, abs=1e-4)
    assert short == pytest.approx(model.predict_proba(["a cat"])[0], abs=1e-5)


def test_windows_overlap_by_a_third_and_cover_the_text():
    model = tiny.model("bert")
    task = sp.Task("{title}: {text}", ["yes", "no"], long_texts="windows", max_length=40)
    model.add_task("task", task)
    renderer = model.bound_task("task").renderer
    rows = [{"title": "a cat", "text": TEXT, "label": "no"}]
    [examples] = renderer.training_examples(rows, ["Row 1"], TruncationStats())

    words = []
    for example in examples:
        window = model.tokenizer.convert_ids_to_tokens(example.tokens)
        assert window[:4] == ["[CLS]", "a", "cat", ":"] and len(window) <= 40
        assert not words or window[4:15] == words[-11:]
        words += window[15 if words else 4 : -3]
    assert words == TEXT.split()


def test_a_long_second_field_is_cut_and_no_room_is_an_error():
    model = tiny.model("bert")
    task = sp.Task("{a}: {b}", ["yes", "no"], long_texts="windows", max_length=40)
    model.add_task("task", task)
    with pytest.warns(sp.SoftpromptWarning, match="1 of 1 rows were too long"):
        model.predict([{"a": TEXT, "b": TEXT}])
    model.add_task("task", task.replace(max_length=8), replace=True)
    with pytest.raises(sp.SoftpromptError, match=r"Row 1: .*raise max_length"):
        model.predict([{"a": TEXT, "b": ""}])
