"""Few-shot splits, and LM-BFF's protocol of five of them (Gao, Fisch and Chen, 2021)."""

import random
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from softprompt.data.sources import Data, read_labelled_rows
from softprompt.errors import SoftpromptError, require_count, short_repr
from softprompt.recipes.demonstrations import read_label_ids
from softprompt.recipes.model_tasks import require_one_label
from softprompt.tasks import Task
from softprompt.tasks.rows import Row

SEEDS = (13, 21, 42, 87, 100)


class Split(NamedTuple):
    """Rows to train on, and other rows to validate on."""

    train: list[Row]
    validation: list[Row]


class Spread(NamedTuple):
    """The scores of several splits, with their mean and standard deviation."""

    mean: float
    deviation: float
    scores: list[float]


def split(task: Task, data: Data, shots: int | None = 16, seed: int = 0) -> Split:
    """Draw a few rows of each label to train on, and as many others to validate on.

    Args:
        task: A task with labels.
        data: Rows that hold their labels.
        shots: The number of rows of each label on each side. With None, all of each label's rows
            are divided in half.
        seed: Fixes the draw.

    Returns:
        A named tuple of two lists of rows, `train` and `validation`.
    """
    require_one_label(task, "A few-shot split")
    min_rows = 2 if shots is None else 2 * require_count("shots", shots)
    rows = read_labelled_rows(data, task)
    rows_by_label: list[list[Row]] = [[] for _ in task.labels]
    for row, label_id in zip(rows, read_label_ids(task, rows), strict=True):
        rows_by_label[label_id].append(row)

    rng = random.Random(seed)
    train: list[Row] = []
    validation: list[Row] = []
    for label, label_rows in zip(task.labels, rows_by_label, strict=True):
        if len(label_rows) < min_rows:
            raise SoftpromptError(
                f"Expected at least {min_rows} rows of each label, half of them to validate on, "
                f"but {short_repr(label)} has {len(label_rows)}. Add rows, or take fewer shots."
            )
        count = len(label_rows) if shots is None else min_rows
        drawn = rng.sample(label_rows, count)
        train += drawn[::2]
        validation += drawn[1::2]
    return Split(train, validation)


def splits(task: Task, data: Data, shots: int = 16) -> list[Split]:
    """Draw five different few-shot splits, since the score on one can be off by many points.

    The arguments are those of `split`, and the result is what `across` takes.
    """
    rows = read_labelled_rows(data, task)
    return [split(task, rows, shots, seed) for seed in SEEDS]


def across(given: Iterable[Split], score: Callable[[list[Row], list[Row]], float]) -> Spread:
    """Run an experiment on each of several splits, and summarise its scores.

    Args:
        given: Pairs of training and validation rows, such as those from `splits`.
        score: A function of `(train, validation)` that returns one number.

    Returns:
        A named tuple of the `mean`, the standard `deviation` and all the `scores`.
    """
    scores = []
    for train, validation in given:
        result = score(train, validation)
        if not hasattr(result, "__float__"):
            raise SoftpromptError(
                f"Expected one number from score, but found {short_repr(result)}."
            )
        scores.append(float(result))
    if not scores:
        raise SoftpromptError("There are no splits to score. Make some with sp.recipes.splits.")
    return Spread(statistics.fmean(scores), statistics.pstdev(scores), scores)
