"""A task's training batches. Their order depends on the seed alone, so any step can be resumed."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows, stream_rows
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, Renderer, TruncationStats

EPOCHS, FEWEST_STEPS, MOST_STEPS = 3, 100, 1000
SAMPLE = 48
WINDOW = 4096
"""How many streamed rows are held and shuffled at a time."""


class Sampler:
    """Endless passes over the data. Only a stream is read a window at a time."""

    def __init__(self, data: Any, renderer: Renderer, seed: int, stats: TruncationStats) -> None:
        self._data, self._renderer, self._seed, self._notes = data, renderer, seed, stats
        streams = isinstance(data, IterableDataset) or hasattr(data, "n_shards")
        columns = renderer.task.needs
        rows = list(islice(stream_rows(data), WINDOW)) if streams else read_rows(data, columns)
        if not rows:
            raise SoftpromptError("The training data has no rows.")
        self._first = self._render(rows, 0)
        self._redrawn = rows if renderer.task.draws else None
        self.size = None if streams and len(rows) == WINDOW else len(rows)
        self.digest = digest(self._first)
        # Spread evenly, since the data may be sorted.
        spread = slice(None, None, math.ceil(len(rows) / SAMPLE))
        self.sample_rows, self.sample = rows[spread], self._first[spread]

    def steps(self, batch_size: int) -> int:
        """How many to take if the user doesn't say."""
        passes = math.ceil(EPOCHS * self.size / batch_size) if self.size else MOST_STEPS
        return min(max(passes, FEWEST_STEPS), MOST_STEPS)

    def examples(self, skip: int) -> Iterator[Example]:
        for number, window in enumerate(self._windows()):
            order = np.random.default_rng([self._seed, number]).permutation(len(window))
            yield from (window[index] for index in order[skip:])
            skip = max(skip - len(window), 0)

    def _windows(self) -> Iterator[list[Example]]:
        for turn in count() if self.size is not None else ():
            rows = turn and self._redrawn
            yield (
                self._renderer.encode_for_training(
                    rows, row_locations(rows), TruncationStats(), turn=turn
                )
                if rows
                else self._first
            )
        while True:
            stream = stream_rows(self._data)
            for start in count(0, WINDOW):
                if not (rows := list(islice(stream, WINDOW))):
                    break
                yield self._render(rows, start) if start else self._first
            if not start:
                raise SoftpromptError("The stream can be read only once. Pass one that restarts.")

    def _render(self, rows: Sequence[Any], start: int) -> list[Example]:
        return self._renderer.encode_for_training(rows, row_locations(rows, start + 1), self._notes)


def digest(examples: Sequence[Example]) -> str:
    """Changes if the rows, their order, the template or the tokenizer do."""
    state = hashlib.sha256()
    for example in examples:
        state.update(repr((example.tokens, example.gold, hash(example.answers))).encode())
        state.update(repr(example.target_probs).encode())
    return state.hexdigest()[:16]
