"""Which demonstrations each row is shown."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from softprompt.errors import SoftpromptError
from softprompt.tasks.rows import normalize_name
from softprompt.tasks.task import Task
from softprompt.tasks.truncation import TruncationStats

Fields = Mapping[str, str]
Embed = Callable[[Sequence[str]], np.ndarray]
"""Gives a unit vector for each text: [texts, hidden]."""


class DemonstrationSelector:
    """Picks among a task's demonstrations, whose rendered `texts` it is given in order."""

    def __init__(self, task: Task, texts: Sequence[str], embed: Embed | None) -> None:
        self._task = task
        self._texts = texts
        self._embed = embed
        self._pool = [task.fields(row) for row in task.demonstrations]
        self._gold_labels: list[int] = []
        if task.draws and task.scored:
            self._gold_labels = [task.scored.gold(row) for row in task.demonstrations]

    def choose(
        self, rows: Sequence[Fields], draws: Sequence[int], training: bool, stats: TruncationStats
    ) -> Iterator[Sequence[Sequence[str]]]:
        """For each numbered draw, each row's demonstrations. They depend on those two alone."""
        if not self._task.nearest and not self._task.draws:
            fixed = [self._all_but_duplicates(row) for row in rows]
            return (fixed for _ in draws)
        chosen = []  # [rows][draws][demonstrations]
        for row, vector in zip(rows, self._embed_rows(rows), strict=True):
            ranked = self._rank(row, vector, training, stats)
            if self._task.nearest:
                nearest = [self._texts[index] for index in islice(ranked, self._task.nearest)]
                chosen.append([nearest[::-1]] * len(draws))
            else:
                halves = self._nearer_half_of_each_label(ranked)
                chosen.append([_draw_one_of_each(halves, row, draw) for draw in draws])
        return ([per_draw[index] for per_draw in chosen] for index in range(len(draws)))

    def _all_but_duplicates(self, row: Fields) -> Sequence[str]:
        """The fixed demonstrations, less any that would show the row its own answer."""
        if not self._texts or not self._task.rules.hides_duplicates:
            return self._texts
        hidden = self._indices_by_text.get(self._duplicate_key(row))
        if hidden is None:
            return self._texts
        return [text for index, text in enumerate(self._texts) if index not in hidden]

    def _rank(
        self, row: Fields, vector: np.ndarray, training: bool, stats: TruncationStats
    ) -> Iterator[int]:
        """The indices of the demonstrations that a row may be shown, nearest first."""
        # Shown its own answer, a row would teach only copying, and its score would mean nothing.
        hidden = self._indices_by_text.get(self._duplicate_key(row), set())
        if hidden and not training and not self._task.rules.hides_duplicates:
            stats.shown_own_answer += 1
            hidden = set()
        cosines = self._pool_vectors @ vector  # [pool]
        return (index for index in np.argsort(-cosines, kind="stable") if index not in hidden)

    def _nearer_half_of_each_label(self, ranked: Iterable[int]) -> list[list[str]]:
        by_label: list[list[str]] = [[] for _ in self._task.labels]
        for index in ranked:
            by_label[self._gold_labels[index]].append(self._texts[index])
        return [texts[: math.ceil(len(texts) / 2)] for texts in by_label if texts]

    def _duplicate_key(self, row: Fields) -> tuple[str, ...]:
        if self._task.rules.hides_duplicates:
            return tuple(normalize_name(text) for text in row.values())
        return tuple(row.values())

    @cached_property
    def _indices_by_text(self) -> dict[tuple[str, ...], set[int]]:
        indices: dict[tuple[str, ...], set[int]] = {}
        for index, row in enumerate(self._pool):
            indices.setdefault(self._duplicate_key(row), set()).add(index)
        return indices

    @cached_property
    def _pool_vectors(self) -> np.ndarray:
        return self._embed_rows(self._pool)

    def _embed_rows(self, rows: Sequence[Fields]) -> np.ndarray:
        if self._embed is None:
            raise SoftpromptError("nearest= and draws= need a Renderer that was given embed=.")
        return self._embed([_join(row) for row in rows])


def _draw_one_of_each(groups: list[list[str]], row: Fields, draw: int) -> list[str]:
    rng = random.Random(f"{draw} {_join(row)}")
    return [rng.choice(texts) for texts in groups]


def _join(fields: Fields) -> str:
    return " ".join(fields.values())
