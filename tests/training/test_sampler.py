"""Training from streams."""

import datasets
import pytest
import torch
from runs import ROWS, fit, fresh

import softprompt as sp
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
