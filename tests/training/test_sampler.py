"""The order of the training rows: streams, and balanced labels."""

from collections import Counter
from itertools import islice

import datasets
import pytest
import tiny
import torch
from runs import MOOD, ROWS, fit, fresh

import softprompt as sp
from softprompt.tasks import TruncationStats
from softprompt.training import sampler

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_a_stream_is_read_a_window_at_a_time(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 10)
    read = []

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                read.append(0)
                yield ROWS[len(read) % 24]

    assert len(fit(fresh(), train=Endless()).steps) == 8 and len(read) <= 50
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    assert len(fit(fresh(), train=stream, steps=12).steps) == 12


@pytest.mark.parametrize("window", [10, 16])
def test_a_stream_sorted_by_label_is_shuffled_whole_or_refused(window, monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", window)
    rows = sorted(ROWS, key=lambda row: row["label"])
    streamed, listed = (fit(fresh(), train=data).steps for data in (Stream(rows), rows))
    assert [record["loss"] for record in streamed] == [record["loss"] for record in listed]
    monkeypatch.setattr(sampler, "MAX_HELD_ROWS", 20)
    with pytest.raises(sp.SoftpromptError, match="grouped by their 'label'"):
        fit(fresh(), train=Stream(rows))


def test_rows_that_are_cut_late_in_a_stream_are_counted_once(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 10)
    rows = [*ROWS[:12], {"text": "good " * 400, "label": "up"}]
    with pytest.warns(sp.SoftpromptWarning, match="1 of 3 rows were too long"):
        fit(fresh(), train=Stream(rows))


def labels_drawn(data, count, skip=0, task=MOOD, **options):
    model = tiny.model("gpt2")
    model.add_task("task", task)
    rows = sampler.Sampler(data, model.bound_task("task").renderer, 0, TruncationStats(), **options)
    return [task.labels[example.gold] for [example] in islice(rows.examples(skip), count)]


def test_a_stream_that_is_sorted_only_later_is_shuffled_whole_from_there(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 10)
    stream = Stream(ROWS[:10] + [ROWS[0]] * 100 + [ROWS[1]] * 100)
    drawn = labels_drawn(stream, 70)
    assert 20 < drawn[10:].count("down") < 40
    assert labels_drawn(stream, 40, skip=30) == drawn[30:]
    monkeypatch.setattr(sampler, "MAX_HELD_ROWS", 50)
    with pytest.raises(sp.SoftpromptError, match="rows after its first 10 are grouped"):
        labels_drawn(stream, 70)


def test_a_label_that_comes_late_in_a_stream_is_still_trained_on(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 10)
    stream = Stream(ROWS * 2 + [{"text": "fine", "label": "flat"}] * 24)
    assert "flat" in labels_drawn(stream, 20, task=tiny.MOOD)


def test_balancing_draws_each_label_equally_often_and_resumes():
    rows = [ROWS[0]] * 57 + [ROWS[1]] * 3
    drawn = labels_drawn(rows, 120, balanced=True)
    assert all(abs(count - 60) <= 8 for count in Counter(drawn).values())
    assert labels_drawn(rows, 50, skip=70, balanced=True) == drawn[70:]
    assert labels_drawn(rows, 120).count("down") == 6


def test_balancing_keeps_the_step_with_the_best_macro_f1_and_needs_classes():
    model = fresh()
    best = fit(model, validation=ROWS, balanced=True).best["mood"]
    assert list(best)[3:] == ["macro_f1", "accuracy", "loss"]
    assert best["macro_f1"] == pytest.approx(model.evaluate(ROWS, "mood")["f1"])
    with pytest.raises(sp.SoftpromptError, match="these rows have no classes"):
        fit(model, "echo", balanced=True)
