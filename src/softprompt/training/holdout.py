"""Set some of the training rows aside for validation."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from numbers import Real

from softprompt.data.records import row_locations, with_location
from softprompt.data.sources import Data, stream_labelled_rows
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row, get_cell, map_rows, normalize_name
from softprompt.training.sampler import MAX_HELD_ROWS, is_stream

AUTO_SHARE = 0.2
MAX_AUTO_ROWS = 1000
"""This many rows measure an accuracy to within about two points, so more are better trained on."""
MIN_AUTO_ROWS = 50
"""With fewer, a score on a fifth of them could be off by 25 points."""
FEW_ROWS_PER_LABEL = 10
"""Up to here, every row that is held out costs accuracy."""
MIN_CONTEXTS = 10
"""A field with fewer values than this is more like an instruction than like a context."""


@dataclass(frozen=True)
class Split:
    """A task's training and validation data, and what to tell the user about them."""

    train: Data
    validation: Data | None
    note: str = ""


@dataclass
class _Group:
    """Rows that must stay on one side."""

    key: Hashable
    """What its rows have in common."""
    indices: list[int]
    label_counts: Counter[Label]
    """In how many of the rows each label occurs."""
    is_demonstration: bool = False
    """Whether the task shows one of the rows, with its answer, before every input."""


def split_data(train: Data, validation: Data | float | None, task: Task, seed: int) -> Split:
    """Act on `Trainer.fit`'s `validation`, which may be rows, a share, `"auto"` or None."""
    is_auto = is_automatic(validation)
    if not is_auto and not isinstance(validation, Real):
        return Split(train, validation)  # type: ignore[arg-type]
    if isinstance(validation, Real) and validation == 0:
        return Split(train, None)
    if is_auto and is_stream(train):
        return Split(train, None, "no rows of a stream are held out, so there will be no score.")

    rows = _read_all(train, task)
    if isinstance(validation, Real):
        train_rows, held_out = hold_out(rows, task, float(validation), seed)
    else:
        train_rows, held_out = _hold_out_if_enough(rows, task, seed)
    if held_out:
        note = f"held out {len(held_out):,} of {len(rows):,} rows for validation."
        return Split(train_rows, held_out, note)
    note = (
        f"all {len(rows):,} rows are trained on, since they are too few to spare any, so there "
        f"will be no score. For one, pass validation={AUTO_SHARE} or --hold-out {AUTO_SHARE}."
    )
    return Split(rows, None, note)


def is_automatic(validation: object) -> bool:
    """Whether the trainer is to decide how much to hold out."""
    return isinstance(validation, str) and validation == "auto"


def hold_out(
    rows: Sequence[Row], task: Task, share: float, seed: int = 0
) -> tuple[list[Row], list[Row]]:
    """Split rows as `Trainer.fit(rows, validation=share)` does.

    Each label is held out in proportion, but always keeps a row to be trained on. Rows with the
    same input, and questions about the same context, stay together. The choice follows the rows'
    texts and not their order, so as a file grows, nearly all of its rows stay on their side.

    Args:
        rows: Rows that hold their answers.
        task: The task that they are for.
        share: How much to hold out, between 0 and 1.
        seed: Fixes the choice.

    Returns:
        The rows to train on and the rows to validate on, each in their first order.
    """
    if not isinstance(share, Real) or not 0 < share < 1:
        raise SoftpromptError(
            f"The share to hold out must be between 0 and 1, such as {AUTO_SHARE}, but is "
            f"{short_repr(share)}."
        )
    train_rows, held_out = _split(rows, task, share, seed)
    if not held_out:
        raise SoftpromptError(
            f"None of the {len(rows):,} rows can be held out, since duplicates stay together and "
            "each label needs a row to be trained on. Give more rows, or train with no validation."
        )
    return train_rows, held_out


def _read_all(data: Data, task: Task) -> list[Row]:
    stream = stream_labelled_rows(data, task)
    rows = list(islice(stream, MAX_HELD_ROWS) if is_stream(data) else stream)
    if next(stream, None) is not None:
        raise SoftpromptError(
            f"Can't hold out a share of a stream that has over {MAX_HELD_ROWS:,} rows. Split it "
            "yourself, as in fit(stream.skip(1000), stream.take(1000))."
        )
    if not rows:
        raise SoftpromptError("The training data has no rows.")
    return rows


def _hold_out_if_enough(rows: list[Row], task: Task, seed: int) -> tuple[list[Row], list[Row]]:
    references = map_rows(task.answers.reference, rows, row_locations(rows))
    label_counts: Counter[Label] = Counter()
    for reference in references:
        label_counts.update(task.answers.labelled_parts(reference).values())
    is_few_shot = 0 < label_counts.total() <= FEW_ROWS_PER_LABEL * len(label_counts)
    if len(rows) < MIN_AUTO_ROWS or is_few_shot:
        return rows, []
    return _split(rows, task, min(AUTO_SHARE, MAX_AUTO_ROWS / len(rows)), seed)


def _split(rows: Sequence[Row], task: Task, share: float, seed: int) -> tuple[list[Row], list[Row]]:
    locations = row_locations(rows)
    map_rows(task.check_row, rows, locations)
    references = [task.answers.reference(row) for row in rows]
    groups = _group(rows, references, task)
    label_counts: Counter[Label] = Counter()
    for group in groups:
        label_counts.update(group.label_counts)

    def stratum(group: _Group) -> tuple[tuple[int, str], float]:
        """A group's rarest label or, if its answer is a number, that number."""
        by_rarity = [(label_counts[label], repr(label)) for label in group.label_counts]
        reference = references[group.indices[0]]
        number = float(reference) if isinstance(reference, Real) else 0.0
        return min(by_rarity, default=(0, "")), number

    # Unlike a shuffle, a hash puts the same rows first after more have been added. So a prompt
    # that is trained further isn't scored on the rows that it learned in an earlier run.
    groups.sort(key=lambda group: hashlib.sha256(ascii((seed, group.key)).encode()).digest())
    groups.sort(key=stratum)
    strata = [list(members) for _, members in groupby(groups, key=stratum)]
    held_indices = _choose(strata, label_counts, share, len(rows))

    train_rows: list[Row] = []
    held_out: list[Row] = []
    for index, (row, location) in enumerate(zip(rows, locations, strict=True)):
        side = held_out if index in held_indices else train_rows
        side.append(with_location(row, location))  # An error still names the row's first place.
    return train_rows, held_out


def _choose(
    strata: list[list[_Group]], label_counts: Counter[Label], share: float, num_rows: int
) -> set[int]:
    """Take each stratum's first groups, for as long as that comes nearer to the share so far."""
    held_indices: set[int] = set()
    left_to_train = label_counts.copy()

    def can_spare(group: _Group) -> bool:
        if group.is_demonstration or len(held_indices) + len(group.indices) == num_rows:
            return False
        return all(left_to_train[label] > count for label, count in group.label_counts.items())

    rows_seen = 0
    for groups in strata:
        rows_seen += sum(len(group.indices) for group in groups)
        for group in groups:
            rows_owed = share * rows_seen - len(held_indices)
            if rows_owed >= len(group.indices) / 2 and can_spare(group):
                held_indices.update(group.indices)
                left_to_train.subtract(group.label_counts)
    if held_indices:
        return held_indices
    # The share comes to less than half of any group.
    spare = [group for groups in strata for group in groups if can_spare(group)]
    if not spare:
        return set()
    smallest = min(spare, key=lambda group: len(group.indices))
    return set(smallest.indices)


def _group(rows: Sequence[Row], references: Sequence[object], task: Task) -> list[_Group]:
    groups: dict[Hashable, _Group] = {}
    # Demonstrations that are chosen for each row never include the row itself.
    demonstrations = [] if task.nearest or task.draws else task.demonstrations
    keys = _group_keys([*rows, *demonstrations], task)
    demonstration_keys = set(keys[len(rows) :])
    for index, key in enumerate(keys[: len(rows)]):
        group = groups.setdefault(key, _Group(key, [], Counter(), key in demonstration_keys))
        group.indices.append(index)
        group.label_counts.update(set(task.answers.labelled_parts(references[index]).values()))
    return list(groups.values())


def _group_keys(rows: Sequence[Row], task: Task) -> Sequence[Hashable]:
    """What is equal in rows that belong together, whatever their case and spacing."""
    texts = {
        column: [normalize_name(get_cell(row, column)) for row in rows] for column in task.columns
    }
    if task.answers.extract:
        return [normalize_name(get_cell(row, task.answers.extract)) for row in rows]
    # The field with the most text is the context, the premise or the only field that there is.
    context = max(texts.values(), key=lambda values: sum(map(len, set(values))))
    if len(set(context)) >= MIN_CONTEXTS:
        return context
    # Rows that share a question differ in their options.
    options = [tuple(task.scored.candidates(row)) if task.scored else () for row in rows]
    return list(zip(options, *texts.values(), strict=True))
