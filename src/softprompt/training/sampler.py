"""A task's training examples. Their order depends on the seed alone, so any step can be resumed."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice, pairwise

import numpy as np
from torch.utils.data import IterableDataset

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows, stream_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, Renderer, Task, TruncationStats
from softprompt.tasks.rows import Row, map_rows

EPOCHS = 3
FEWEST_STEPS = 100
MOST_STEPS = 1000
SAMPLE_SIZE = 48
WINDOW = 4096
"""How many streamed rows are held and shuffled at a time."""
MAX_SORTED_ROWS = 200_000
"""A stream that is sorted by its answers is held whole, to be shuffled, up to this size."""


class Sampler:
    """Endless shuffled epochs over some data. Only a long stream is read a window at a time.

    Attributes:
        size: The number of rows, or None for a long stream.
        digest: A hash of the examples that were read beforehand.
        sample_rows: A few rows from all over those, and `sample` their examples.
        stream_stats: What rendering cut from the windows of a stream after its first.
    """

    def __init__(self, data: Data, renderer: Renderer, seed: int, stats: TruncationStats) -> None:
        self._data = data
        self._renderer = renderer
        self._seed = seed
        rows, is_complete = _read_ahead(data, renderer.task)
        if not rows:
            raise SoftpromptError("The training data has no rows.")
        self._examples = renderer.encode_for_training(rows, row_locations(rows), stats)
        # A task that draws its demonstrations renders its rows anew in each epoch.
        self._rows_to_redraw = rows if renderer.task.draws else []

        self.size = len(rows) if is_complete else None
        self.digest = digest(self._examples)
        self.stream_stats = TruncationStats()
        stride = math.ceil(len(rows) / SAMPLE_SIZE)  # Spread evenly, since the data may be sorted.
        self.sample_rows = rows[::stride]
        self.sample = self._examples[::stride]

    def default_steps(self, batch_size: int) -> int:
        """How many steps to take if the user doesn't say."""
        if self.size is None:
            return MOST_STEPS
        steps = math.ceil(EPOCHS * self.size / batch_size)
        return min(max(steps, FEWEST_STEPS), MOST_STEPS)

    def examples(self, skip: int = 0) -> Iterator[Example]:
        """Yield examples without end, leaving out the first `skip` that a run has already seen."""
        windows = self._stream_windows() if self.size is None else self._epochs()
        for number, window in enumerate(windows):
            order = np.random.default_rng([self._seed, number]).permutation(len(window))
            for index in order[skip:]:
                yield window[index]
            skip = max(skip - len(window), 0)

    def _epochs(self) -> Iterator[list[Example]]:
        rows = self._rows_to_redraw
        for epoch in count():
            if epoch > 0 and rows:
                yield self._renderer.encode_for_training(
                    rows, row_locations(rows), TruncationStats(), turn=epoch
                )
            else:
                yield self._examples

    def _stream_windows(self) -> Iterator[list[Example]]:
        for epoch in count():
            stream = stream_labelled_rows(self._data, self._renderer.task)
            if not list(islice(stream, WINDOW)):
                raise SoftpromptError("The stream can be read only once. Pass one that restarts.")
            yield self._examples  # The first window is rendered already.

            stats = self.stream_stats if epoch == 0 else TruncationStats()  # Count each row once.
            rows_read = WINDOW
            while rows := list(islice(stream, WINDOW)):
                locations = row_locations(rows, rows_read + 1)
                yield self._renderer.encode_for_training(rows, locations, stats)
                rows_read += len(rows)


def digest(examples: Sequence[Example]) -> str:
    """A hash that changes if the rows, their order, the template or the tokenizer do.

    Checkpoints of every format hold it, so what it covers can't change without a migration.
    """
    state = hashlib.sha256()
    for example in examples:
        state.update(repr((example.tokens, example.gold, hash(example.answers))).encode())
        state.update(repr(example.target_probs).encode())
    return state.hexdigest()[:16]


def _read_ahead(data: Data, task: Task) -> tuple[list[Row], bool]:
    """Return the rows to hold in memory, and whether they are all that there are."""
    is_stream = isinstance(data, IterableDataset) or hasattr(data, "n_shards")
    if not is_stream:
        return read_labelled_rows(data, task), True
    stream = stream_labelled_rows(data, task)
    rows = list(islice(stream, WINDOW))
    if len(rows) < WINDOW:
        return rows, True
    if not _is_sorted_by_answer(rows, task):
        return rows, False

    # Shuffled a window at a time, it would teach one answer after another, or only its first.
    rows += islice(stream, MAX_SORTED_ROWS + 1 - WINDOW)
    if len(rows) > MAX_SORTED_ROWS:
        raise SoftpromptError(
            f"The stream's first {WINDOW:,} rows are grouped by their {task.target!r}, and it has "
            f"over {MAX_SORTED_ROWS:,} rows, too many to shuffle here. Shuffle it first, with a "
            "buffer that spans the groups, or pass a Dataset or a list."
        )
    return rows, True


def _is_sorted_by_answer(rows: Sequence[Row], task: Task) -> bool:
    """Whether the answer changes from row to row far less often than it would after shuffling."""
    answers = list(map(repr, map_rows(task.answers.reference, rows, row_locations(rows))))
    changes = sum(previous != answer for previous, answer in pairwise(answers))
    chance_of_repeat = sum((n / len(answers)) ** 2 for n in Counter(answers).values())
    changes_if_shuffled = len(answers) * (1 - chance_of_repeat)
    return changes <= changes_if_shuffled / 4
