"""Few-shot splits, and LM-BFF's protocol of five of them (Gao, Fisch and Chen, 2021)."""

import random
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError, require_count, short_repr
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, map_rows

SEEDS = (13, 21, 42, 87, 100)


class Split(NamedTuple):
    train: list[Row]
    validation: list[Row]


class Spread(NamedTuple):
    mean: float
    deviation: float
    scores: list[float]


def split(task: Task, data: Any, shots: int | None = 16, seed: int = 0) -> Split:
    """`shots` rows of each label to train on, and as many others to validate on.

    With None, each label's rows are halved, however many there are.
    """
    if not task.labels or task.scored is None:
        raise SoftpromptError("A split takes rows of each label, so give the task labels=.")
    rows, rng = read_rows(data, task.needs), random.Random(seed)
    classes: list[list[Row]] = [[] for _ in task.labels]
    for row, gold in zip(rows, map_rows(task.scored.gold, rows, row_locations(rows)), strict=True):
        classes[gold].append(row)
    result, fewest = Split([], []), 2 if shots is None else 2 * require_count("shots", shots)
    for label, own in zip(task.labels, classes, strict=True):
        if len(own) < fewest:
            raise SoftpromptError(
                f"Expected at least {fewest} rows of each label, half of them to validate on, but "
                f"{short_repr(label)} has {len(own)}. Add rows, or take fewer shots."
            )
        drawn = rng.sample(own, fewest if shots else len(own))
        result.train.extend(drawn[::2])
        result.validation.extend(drawn[1::2])
    return result


def splits(task: Task, data: Any, shots: int = 16) -> list[Split]:
    """Five different splits."""
    rows = read_rows(data, task.needs)
    return [split(task, rows, shots, seed) for seed in SEEDS]


def across(given: Iterable[Split], score: Callable[[list[Row], list[Row]], float]) -> Spread:
    """Get a number from `score(train, validation)` for each split. One alone can be far off."""
    scores: list[float] = []
    for own in given:
        if not hasattr(result := score(*own), "__float__"):
            raise SoftpromptError(
                f"Expected one number from score, but found {short_repr(result)}."
            )
        scores.append(float(result))
    return Spread(statistics.fmean(scores), statistics.pstdev(scores), scores)
