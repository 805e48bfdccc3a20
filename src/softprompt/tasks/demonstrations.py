"""Which demonstrations each row is shown."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence

from softprompt.tasks.neighbours import Neighbours
from softprompt.tasks.task import Task

Fields = Mapping[str, str]


class DemonstrationSelector:
    def __init__(self, task: Task, texts: Sequence[str], embed=None) -> None:
        self._task, self._texts = task, texts
        self._pool = [task.fields(row) for row in task.demonstrations]
        self._neighbours = Neighbours(task.embedder, [*map(_plain, self._pool)], embed)
        scored = task.scored if task.draws else None
        self._golds = [scored.gold(row) for row in task.demonstrations] if scored else []

    def choose(
        self, rows: Sequence[Fields], turns: Sequence[int], teaching: bool
    ) -> Iterator[Sequence[Sequence[str]]]:
        """For each turn, each row's demonstrations. They depend on nothing but the row and turn."""
        if not (self._task.nearest or self._task.draws):
            return ([self._texts] * len(rows) for _ in turns)
        chosen = []
        for row, ranked in zip(rows, self._neighbours.rank([*map(_plain, rows)]), strict=True):
            # Shown itself, a training row would only teach copying.
            others = (n for n in ranked if not (teaching and self._pool[n] == row))
            if count := self._task.nearest:
                nearest = [self._texts[n] for n, _ in zip(others, range(count), strict=False)]
                chosen.append([nearest[::-1]] * len(turns))
            else:
                halves = self._nearer_halves(others)
                probs = (random.Random(f"{turn} {_plain(row)}") for turn in turns)
                chosen.append([[*map(rng.choice, halves)] for rng in probs])
        return ([own[index] for own in chosen] for index in range(len(turns)))

    def _nearer_halves(self, ranked: Iterator[int]) -> list[list[str]]:
        classes: list[list[str]] = [[] for _ in self._task.labels]
        for index in ranked:
            classes[self._golds[index]].append(self._texts[index])
        return [own[: math.ceil(len(own) / 2)] for own in classes if own]


def _plain(fields: Fields) -> str:
    return " ".join(fields.values())
