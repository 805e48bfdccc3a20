"""Choose demonstrations, and their order."""

import math
import random
from collections import Counter
from itertools import permutations, zip_longest
from typing import Any

from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.template import Field


def draw(task: Task, data: Any, count: int, *, balanced: bool = True, seed: int = 0) -> Task:
    """The task with `count` random rows as demonstrations; by default, evenly of the labels."""
    rows = read_rows(data, _checked(task).needs)
    if require_count("count", count, 0) > len(rows):
        raise SoftpromptError(f"Can't draw {count} demonstrations from {len(rows)} rows.")
    golds = [0] * len(rows)
    if balanced and task.labels and task.scored:
        golds = map_rows(task.scored.gold, rows, row_locations(rows))
    return task.replace(demonstrations=[rows[n] for n in _evenly(golds, count, seed)])


def _checked(task: Task) -> Task:
    if not isinstance(task, Task):
        raise SoftpromptError(
            f"Expected a Task, such as model.tasks[name], not {short_repr(task)}."
        )
    return task


def labelled_sample(task: Task, data: Any, most: int) -> tuple[list[Row], list[int]]:
    """Up to `most` rows, with some of every label, and the number of each one's label."""
    if not task.labels or task.scored is None:
        raise SoftpromptError("The search is for tasks with labels. Give the task labels=.")
    rows = read_rows(data, task.needs)
    golds = map_rows(task.scored.gold, rows, row_locations(rows))
    if absent := [task.labels[n] for n in sorted({*range(len(task.labels))} - {*golds})]:
        raise SoftpromptError(f"Expected rows of every label, but none has {format_list(absent)}.")
    kept = _evenly(golds, min(max(most, len(task.labels)), len(rows)), 0)
    return [rows[n] for n in kept], [golds[n] for n in kept]


def _evenly(golds: list[int], count: int, seed: int) -> list[int]:
    """Places in `golds`, in a random order, with as many of each value as there can be."""
    rng = random.Random(seed)
    classes: dict[int, list[int]] = {}
    for index in rng.sample(range(len(golds)), len(golds)):
        classes.setdefault(golds[index], []).append(index)
    in_turn = [n for turn in zip_longest(*classes.values()) for n in turn if n is not None]
    return rng.sample(in_turn[:count], count)


def reorder(task: Task, count: int, seed: int = 0) -> list[Task]:
    """The task in up to `count` different orders of its demonstrations, its own first."""
    own, rng = tuple(range(len(task.demonstrations))), random.Random(seed)
    fewer = math.factorial(min(len(own), 20)) <= require_count("orders", count, most=10_000)
    orders = dict.fromkeys(permutations(own) if fewer else [own])
    while not fewer and len(orders) < count:
        orders[tuple(rng.sample(own, len(own)))] = None
    return [task.replace(demonstrations=[task.demonstrations[n] for n in o]) for o in orders]


def order_by_entropy(
    model: PromptModel, task: Task, probes: Any = None, *, orders: int = 24, seed: int = 0
) -> list[Task]:
    """Orders of the demonstrations, best first (GlobalE; Lu and others, 2022).

    A good order spreads its predictions evenly over the labels. That is measured on `probes`,
    which need no labels. With none, the model makes up an input from each order.
    """
    varies = _checked(task).nearest or task.draws
    if not task.labels or task.regression or varies or len(task.demonstrations) < 2:
        raise SoftpromptError("Ordering needs a task with labels and several fixed demonstrations.")
    candidates = reorder(task, orders, seed)
    rows = _invent(model, candidates, seed) if probes is None else read_rows(probes, task.columns)
    if not rows:
        raise SoftpromptError("There are no inputs to judge the orders on. Pass some as probes=.")

    def entropy(candidate: Task) -> float:
        with temporary_task(model, candidate) as name:
            counts = Counter(model.predict(rows, name)).values()
        return -sum(n / len(rows) * math.log(n / len(rows)) for n in sorted(counts))

    return sorted(candidates, key=entropy, reverse=True)


def _invent(model: PromptModel, candidates: list[Task], seed: int) -> list[Any]:
    task = candidates[0]
    if model.runner.kind != "decoder" or len(task.columns) > 1:
        raise SoftpromptError(
            "Only a decoder can make up inputs, and for only one field. Pass some as probes=."
        )
    at = task.pieces.index(Field(task.columns[0]))
    opening = "".join(piece for piece in task.pieces[:at] if isinstance(piece, str)).rstrip(" ")
    after = [piece for piece in task.pieces[at + 1 : at + 2] if isinstance(piece, str)]
    contexts = [own.spell() + task.separator + opening for own in candidates]
    options = {"temperature": 2.0, "top_k": 20, "no_repeat_ngram_size": 3, "max_new_tokens": 32}
    with temporary_task(model, Task("{context}")) as name:
        texts = model.generate(contexts, name, stop_strings=["\n", *after], seed=seed, **options)
    return [text for text in texts if text]
