"""A task's training examples. Their order depends on the seed alone, so any step can be resumed."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise

import numpy as np
from torch.utils.data import IterableDataset

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows, stream_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, Label, Renderer, Task, TruncationStats
from softprompt.tasks.rows import Row, map_rows
from softprompt.training import few_shot

RowExamples = tuple[Example, ...]
"""All that one row teaches: usually one example, but one for each window of a long text."""

EPOCHS = 3
SENTENCE_ENCODER_EPOCHS = 6
"""A sentence encoder's steps are cheap, and its labels go on gaining from them."""
FEWEST_STEPS = 100
MOST_STEPS = 1000
SAMPLE_SIZE = 48
WINDOW = 4096
"""How many streamed rows are held and shuffled at a time."""
MAX_HELD_ROWS = 200_000
"""A stream that can't be used a window at a time is held whole, up to this size."""


@dataclass(frozen=True)
class _Window:
    """Rows that are shuffled together."""

    rows: list[Row]
    examples: list[RowExamples]


class Sampler:
    """Endless shuffled epochs over some data. Only a long stream is read a window at a time.

    Args:
        balanced: Draw each label equally often, and not each row.
        format_1: Whether the run began with a checkpoint of format 1, and so ends as it would have
            then: a stream that is grouped by its answers isn't shuffled whole, and rows are
            never few.

    Attributes:
        size: The number of rows, or None for a long stream.
        rows: Those that were read beforehand, which are all unless it is a long stream.
        digest: A hash of their examples.
        sample_rows: A few rows from all over those, and `sample` their examples.
        stream_stats: What rendering cut from the windows of a stream after its first.
    """

    def __init__(
        self,
        data: Data,
        renderer: Renderer,
        seed: int,
        stats: TruncationStats,
        balanced: bool = False,
        format_1: bool = False,
    ) -> None:
        self.balanced = balanced
        self._data = data
        self._renderer = renderer
        self._task = renderer.task
        self._seed = seed
        self._format_1 = format_1
        self.rows, is_complete = self._read_ahead()
        if not self.rows:
            raise SoftpromptError("The training data has no rows.")
        self._first_window = self._render(self.rows, stats)
        if balanced and not any(_label_sets(self.rows, self._task)):
            raise SoftpromptError(
                "balanced=True draws each label equally often, but these rows have no classes. "
                "Leave it out."
            )

        self.size = len(self.rows) if is_complete else None
        self.digest = digest(self.row_examples)
        self.stream_stats = TruncationStats()
        stride = math.ceil(len(self.rows) / SAMPLE_SIZE)  # Spread evenly, as data may be sorted.
        self.sample_rows = self.rows[::stride]
        self.sample = self.row_examples[::stride]

    @property
    def row_examples(self) -> list[RowExamples]:
        """The examples of each of `rows`."""
        return self._first_window.examples

    @property
    def all_examples(self) -> list[Example]:
        """The same examples, in one list."""
        return list(chain.from_iterable(self.row_examples))

    @property
    def is_few_shot(self) -> bool:
        """Whether the labels are to be learned from few rows."""
        return not self._format_1 and few_shot.has_few_rows(self._renderer, self.all_examples)

    def default_steps(self, batch_size: int) -> int:
        """How many steps to take if the user doesn't say."""
        if self.size is None:
            return MOST_STEPS
        epochs = EPOCHS
        min_steps = FEWEST_STEPS
        if self.is_few_shot and self.size <= few_shot.MAX_ROWS_PER_LABEL * len(self._task.labels):
            min_steps = FEWEST_STEPS // 2
        elif self._renderer.kind == "sentence-encoder" and self._task.scored:
            epochs = SENTENCE_ENCODER_EPOCHS
        steps = math.ceil(epochs * self.size / batch_size)
        return min(max(steps, min_steps), MOST_STEPS)

    def examples(self, skip: int = 0) -> Iterator[RowExamples]:
        """Yield rows' examples without end, leaving out the first `skip` rows that a run saw."""
        windows = self._stream_windows() if self.size is None else self._epochs(self._first_window)
        for number, window in enumerate(windows):
            if skip >= len(window.rows):
                skip -= len(window.rows)
                continue
            rng = np.random.default_rng([self._seed, number])
            indices = np.arange(len(window.rows))
            if self.balanced:
                indices = _balanced_indices(_label_sets(window.rows, self._task), rng)
            for index in rng.permutation(indices)[skip:]:
                yield window.examples[index]
            skip = 0

    def _render(
        self, rows: list[Row], stats: TruncationStats, first_number: int = 1, epoch: int = 0
    ) -> _Window:
        locations = row_locations(rows, first_number)
        examples = self._renderer.training_examples(rows, locations, stats, epoch=epoch)
        return _Window(rows, examples)

    def _epochs(self, window: _Window) -> Iterator[_Window]:
        for epoch in count(1):
            yield window
            if self._task.draws:  # Each epoch has other demonstrations.
                window = self._render(window.rows, TruncationStats(), epoch=epoch)

    def _stream_windows(self) -> Iterator[_Window]:
        first_change_rate = _change_rate(_answers(self.rows, self._task))
        for epoch in count():
            stream = stream_labelled_rows(self._data, self._task)
            if not list(islice(stream, WINDOW)):
                raise SoftpromptError("The stream can be read only once. Pass one that restarts.")
            yield self._first_window

            stats = self.stream_stats if epoch == 0 else TruncationStats()  # Count each row once.
            rows_read = WINDOW
            while rows := list(islice(stream, WINDOW)):
                # One change is added, since a rare label may be missing from a window by chance.
                answers = _answers(rows, self._task, rows_read + 1)
                change_rate = _change_rate(answers) + 1 / len(rows)
                if not self._format_1 and change_rate < first_change_rate / 4:
                    yield from self._epochs(self._whole_stream(rows_read))
                yield self._render(rows, stats, rows_read + 1)
                rows_read += len(rows)

    def _whole_stream(self, grouped_after: int) -> _Window:
        rows = list(islice(stream_labelled_rows(self._data, self._task), MAX_HELD_ROWS + 1))
        if len(rows) > MAX_HELD_ROWS:
            raise _too_long_to_shuffle(f"rows after its first {grouped_after:,}", self._task)
        self.stream_stats = TruncationStats()
        later = self._render(rows[WINDOW:], self.stream_stats, WINDOW + 1)
        return _Window(self.rows + later.rows, self.row_examples + later.examples)

    def _read_ahead(self) -> tuple[list[Row], bool]:
        """Return the rows to hold in memory, and whether they are all that there are."""
        task = self._task
        if not is_stream(self._data):
            return read_labelled_rows(self._data, task), True
        stream = stream_labelled_rows(self._data, task)
        first_rows = list(islice(stream, WINDOW))
        if len(first_rows) < WINDOW:
            return first_rows, True
        if self._format_1:
            return first_rows, False
        labels_seen = set().union(*_label_sets(first_rows, task))
        lacks_labels = 0 < len(labels_seen) < len(task.labels)
        if not lacks_labels and not _is_grouped(_answers(first_rows, task)):
            return first_rows, False

        # Shuffled a window at a time, it may teach one answer after another, or only its first.
        rows = first_rows + list(islice(stream, MAX_HELD_ROWS + 1 - WINDOW))
        if len(rows) <= MAX_HELD_ROWS:
            return rows, True
        if _is_grouped(_answers(rows, task)):
            raise _too_long_to_shuffle(f"first {MAX_HELD_ROWS:,} rows", task)
        return first_rows, False


def is_stream(data: Data) -> bool:
    """Whether the data is an `IterableDataset`, which may be endless."""
    return isinstance(data, IterableDataset) or hasattr(data, "n_shards")


def digest(rows: Sequence[RowExamples]) -> str:
    """A hash that changes if the rows, their order, the template or the tokenizer do.

    Checkpoints of every format hold it, so what it covers can't change without a migration.
    """
    state = hashlib.sha256()
    for examples in rows:
        for example in examples:
            state.update(repr((example.tokens, example.gold, hash(example.answers))).encode())
            state.update(repr(example.target_probs).encode())
            if example.token_indices:
                state.update(repr((example.token_indices, example.token_targets)).encode())
    return state.hexdigest()[:16]


def _label_sets(rows: Sequence[Row], task: Task) -> list[set[Label]]:
    references = map_rows(task.answers.reference, rows, row_locations(rows))
    return [set(task.answers.labelled_parts(reference).values()) for reference in references]


def _balanced_indices(label_sets: Sequence[set[Label]], rng: np.random.Generator) -> np.ndarray:
    """`[rows]` indices, in which a row repeats in inverse proportion to its rarest label's rows."""
    # Having no label is a class too.
    classes: list[Collection[Label | None]] = [labels or [None] for labels in label_sets]
    counts = Counter(label for labels in classes for label in labels)
    weights = [1 / min(counts[label] for label in labels) for labels in classes]
    # Evenly spaced draws give each row its due to within one, which independent ones wouldn't.
    order = rng.permutation(len(weights))
    cumulative = np.cumsum(np.array(weights)[order])  # [rows]
    draws = (np.arange(len(weights)) + rng.random()) / len(weights) * cumulative[-1]
    return order[np.searchsorted(cumulative, draws)]


def _answers(rows: Sequence[Row], task: Task, first_number: int = 1) -> list[str]:
    references = map_rows(task.answers.reference, rows, row_locations(rows, first_number))
    return [repr(reference) for reference in references]


def _change_rate(answers: Sequence[str]) -> float:
    """How often the answer changes from one row to the next."""
    return sum(previous != answer for previous, answer in pairwise(answers)) / len(answers)


def _is_grouped(answers: Sequence[str]) -> bool:
    """Whether the answer changes far less often than it would after shuffling."""
    chance_of_repeat = sum((n / len(answers)) ** 2 for n in Counter(answers).values())
    return _change_rate(answers) <= (1 - chance_of_repeat) / 4


def _too_long_to_shuffle(which_rows: str, task: Task) -> SoftpromptError:
    return SoftpromptError(
        f"The stream's {which_rows} are grouped by their {task.target!r}, and it has over "
        f"{MAX_HELD_ROWS:,} rows, too many to shuffle here. Shuffle it first, with a buffer that "
        "spans the groups, or pass a Dataset or a list."
    )
