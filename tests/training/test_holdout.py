"""Holding out some of the training rows."""

import itertools
from collections import Counter

import datasets
import kinds
import pytest
from runs import MOOD, ROWS, fit, fresh

import softprompt as sp
from softprompt.training import hold_out
from softprompt.training.holdout import split_data

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
TASK = sp.Task("{text}", ["a", "b", "c", "d"])


def rows_with(**counts):
    labels = Counter(counts).elements()
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("seed", range(3))
def test_each_label_is_held_out_in_proportion_but_keeps_a_row(seed):
    rows = rows_with(a=50, b=20, c=5, d=1)
    train, held_out = hold_out(rows, TASK, 0.2, seed)
    assert Counter(row["label"] for row in held_out) == {"a": 10, "b": 4, "c": 1}
    assert sorted(train + held_out, key=rows.index) == rows
    assert held_out == hold_out(rows, TASK, 0.2, seed)[1] != hold_out(rows, TASK, 0.2, seed + 1)[1]
    assert {row["label"] for row in hold_out(rows, TASK, 0.99, seed)[0]} == set("abcd")


def test_duplicates_stay_together_however_they_are_typed():
    rows = rows_with(a=20, b=20)
    rows += [{"text": f" {row['text'].upper()}", "label": "a"} for row in rows]
    train, held_out = hold_out(rows, TASK, 0.25)
    texts = [{row["text"].strip().lower() for row in side} for side in (train, held_out)]
    assert len(held_out) == 20 and not texts[0] & texts[1]


@pytest.mark.parametrize("extract", ["context", None])
def test_questions_on_one_context_stay_together(extract):
    task = sp.Task("{question} {context}", target="answer", extract=extract)
    rows = [
        {
            "question": f"why {n}?",
            "context": f"a long text about the number {n // 3}",
            "answer": "text",
        }
        for n in range(60)
    ]
    train, held_out = hold_out(rows, task, 0.2)
    assert len(held_out) == 12
    assert not {row["context"] for row in train} & {row["context"] for row in held_out}


def test_numbers_are_held_out_from_all_over_their_scale():
    task = sp.Task("{text}", {0: "no", 100: "yes"}, regression=True)
    _, held_out = hold_out([{"text": f"row {n}", "label": n} for n in range(100)], task, 0.1)
    assert [row["label"] // 10 for row in held_out] == list(range(10))


def test_a_demonstration_is_never_held_out():
    rows = rows_with(a=10, b=10)
    _, held_out = hold_out(rows, TASK.replace(demonstrations=rows[::2]), 0.5)
    assert held_out and all(row in rows[1::2] for row in held_out)


@pytest.mark.parametrize(
    ("counts", "held"),
    [({"a": 24, "b": 24}, 0), ({"a": 25, "b": 25}, 10), ({"a": 3000, "b": 3000}, 1000)],
)
def test_the_automatic_share_follows_the_number_of_rows(counts, held):
    split = split_data(rows_with(**counts), "auto", TASK, seed=0)
    assert len(split.validation or []) == held and ("too few" in split.note) == (held == 0)


def test_few_rows_of_many_labels_are_all_trained_on():
    counts = {f"label{number}": 8 for number in range(12)}
    split = split_data(rows_with(**counts), "auto", sp.Task("{text}", list(counts)), seed=0)
    assert split.validation is None and len(split.train) == 96


def test_what_cannot_be_held_out_is_refused():
    for share in (1, -0.2, 20, True, float("nan")):
        with pytest.raises(sp.SoftpromptError, match="between 0 and 1"):
            fit(fresh(), validation=share)
    with pytest.raises(sp.SoftpromptError, match="None of the 2 rows"):
        fit(fresh(), train=ROWS[:2], validation=0.5)
    with pytest.raises(sp.SoftpromptError, match="Row 25: expected one of the labels"):
        fit(fresh(), train=[*ROWS, {"text": "a", "label": "left"}], validation=0.2)


def test_the_history_gives_the_score_beside_its_baselines(capsys):
    model = fresh()
    rows = ROWS + [{"text": f"good {n}", "label": "up"} for n in range(16)]
    train, held_out = hold_out(rows, MOOD, 0.25)
    untrained = model.evaluate(held_out, "mood")["accuracy"]
    trainer = sp.Trainer(model, "mood", steps=4)
    history = trainer.fit(datasets.Dataset.from_list(rows).to_iterable_dataset(), validation=0.25)
    assert [row["text"] for row in trainer.validation_rows["mood"]] == [r["text"] for r in held_out]
    assert model.prompt_file("mood").run["training_rows"] == len(train) == 30
    score = model.evaluate(held_out, "mood")["accuracy"]
    summary = (
        f"accuracy {score:.3f} on 10 validation rows "
        f"(untrained prompt {untrained:.3f}, commonest answer 0.700)"
    )
    printed = capsys.readouterr().err
    assert history.summary("mood") == summary and summary in printed
    assert "held out 10 of 40 rows" in printed


def test_every_kind_of_task_trains_on_one_list_of_rows():
    model = kinds.model_with(*kinds.TASKS)
    trainer = sp.Trainer(model, list(kinds.TASKS), steps=3, batch_size=4, progress=False)
    history = trainer.fit(dict.fromkeys(kinds.TASKS, kinds.ROWS), validation=0.25)
    for kind, best in history.best.items():
        rows = trainer.validation_rows[kind]
        assert len(rows) == 6
        assert best["loss"] == pytest.approx(model(model.collate(rows, kind)).loss.item(), abs=1e-4)
        if kind not in ("threshold", "text", "conversation"):
            metric, score = next(iter(model.evaluate(rows, kind).items()))
            assert best[metric] == pytest.approx(score, abs=1e-4)
    assert history.best.keys() == kinds.TASKS.keys()


def test_rows_that_were_trained_on_are_not_held_out_once_the_file_has_grown():
    def rows_of(label, numbers):
        return [{"text": f"{label} {number}", "label": label} for number in numbers]

    def held_out_texts(rows):
        task = sp.Task("{text}", sorted({row["label"] for row in rows}))
        return {row["text"] for row in hold_out(rows, task, 0.2)[1]}

    earlier = rows_of("a", range(200)) + rows_of("b", range(100))
    trained_on = {row["text"] for row in earlier} - held_out_texts(earlier)
    assert held_out_texts(earlier[::-1]) == held_out_texts(earlier)
    assert not held_out_texts(rows_of("new", range(10)) + earlier) & trained_on
    grown = held_out_texts(earlier + rows_of("a", range(200, 250)) + rows_of("b", range(100, 125)))
    assert len(grown) == 75 and len(grown & trained_on) <= 5  # A fresh draw would give 48.


def test_a_start_that_wins_on_rows_without_the_new_label_is_warned_of():
    model = fresh()
    fit(model)
    grown = [*ROWS, {"text": "so so", "label": "so_so"}]
    sp.recipes.add_labels(model, "mood", grown)
    assert list(model.get_task("mood").verbalizer["so_so"]) == ["so so"]

    scores = itertools.count(step=-1)

    def always_worse(predictions, references):
        return next(scores)

    with pytest.warns(sp.SoftpromptWarning, match="no rows of 'so_so'"):
        fit(model, train=grown, validation=ROWS, steps=1, metrics=always_worse)


def test_a_score_at_step_0_says_if_the_labels_were_fitted():
    model = kinds.model_with("spans")
    summary = fit(model, "spans", kinds.ROWS, 0.25, steps=1).summary("spans")
    assert "(fitted label vectors alone " in summary
