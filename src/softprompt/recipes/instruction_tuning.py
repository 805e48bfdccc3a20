"""Instruction tuning (FLAN; Wei and others, 2022): many data sets as one task in plain words."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from softprompt.data.records import row_locations
from softprompt.data.sources import stream_rows
from softprompt.errors import SoftpromptError, error_context, format_list, require_count, short_repr
from softprompt.tasks import Task
from softprompt.tasks.rows import Row
from softprompt.tasks.template import Mask, Soft, escape

INSTRUCTED = Task("{input}")
"""The task of a mixture's rows."""
_BOTH = "reading comprehension with commonsense"
RELATED = [
    {"entailment", "paraphrase"},
    {_BOTH, "reading comprehension"},
    {_BOTH, "commonsense"},
]
"""Clusters so alike that holding one out holds the other out too."""


@dataclass(frozen=True)
class Source:
    """A data set, its cluster of like data sets, and a task for each way of asking about it."""

    name: str
    cluster: str
    tasks: Sequence[Task]
    data: Any

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, Sequence) or {*map(type, self.tasks)} != {Task}:
            raise SoftpromptError(
                f"Expected a list of tasks for {self.name!r}, but found {short_repr(self.tasks)}."
            )


def with_options(task: Task) -> Task:
    """The task with its labels or choices listed after the input, as in a mixture."""
    if any(isinstance(piece, Mask | Soft) for piece in task.pieces):
        raise SoftpromptError(
            f"An instruction ends where its answer begins, so {short_repr(task.template)} can have no "
            "{mask} or {soft}."
        )
    if isinstance(task.choices, str):
        raise SoftpromptError("To list a row's options, give choices= a column for each.")
    options = [escape(words[0]) for words in task.verbalizer.values()]
    options += ["{" + column + "}" for column in task.choices or ()]
    listed = "".join(f"\n- {option}" for option in options)
    return task.replace(template=f"{task.template}\nOPTIONS:{listed}\nANSWER:") if listed else task


def hold_out(sources: Sequence[Source], cluster: str) -> tuple[list[Source], list[Source]]:
    """The sources that may be trained on, and those of the cluster."""
    if not (held := [source for source in sources if source.cluster == cluster]):
        clusters = dict.fromkeys(source.cluster for source in sources)
        raise SoftpromptError(
            f"No source is in {short_repr(cluster)}, only in {format_list(clusters)}."
        )
    barred = {cluster}.union(*(pair for pair in RELATED if cluster in pair))
    return [source for source in sources if source.cluster not in barred], held


def mixture(
    sources: Sequence[Source], size: int, *, most: int = 30_000, cap: int = 3000, seed: int = 0
) -> list[dict[str, Any]]:
    """`size` rows for the task `sp.recipes.INSTRUCTED`, each asked in one of its source's ways.

    A source gives up to `most` different rows, and is drawn in proportion to its size, which
    counts only up to `cap`.
    """
    if not sources or not all(isinstance(source, Source) for source in sources):
        raise SoftpromptError(
            f"A mixture needs a list of at least one source, but found {short_repr(sources)}."
        )
    rng = random.Random(seed)
    pools = [_sample(source, require_count("most", most), rng) for source in sources]
    weights = [min(len(pool), require_count("cap", cap)) for pool in pools]
    streams = [_lessons(*pair, rng) for pair in zip(sources, pools, strict=True)]
    return [*map(next, rng.choices(streams, weights, k=require_count("size", size)))]


def _sample(source: Source, most: int, rng: random.Random) -> list[Row]:
    """A fair sample in one reading, since the data may be large and sorted."""
    kept: list[Row] = []
    for seen, row in enumerate(stream_rows(source.data, source.tasks[0].needs)):
        if seen < most:
            kept.append(row)
        elif (place := rng.randint(0, seen)) < most:
            kept[place] = row
    if not kept:
        raise SoftpromptError(f"The source {source.name!r} has no rows.")
    return kept


def _lessons(source: Source, rows: list[Row], rng: random.Random) -> Iterator[dict[str, Any]]:
    tasks, where = [*map(with_options, source.tasks)], row_locations(rows)

    while True:
        for index in rng.sample(range(len(rows)), len(rows)):
            row, task = rows[index], rng.choice(tasks)
            with error_context(f"{source.name}: {where[index]}"):
                lesson = {"input": task.spell(row), "target": task.answers.answer_text(row)}
            yield {**lesson, "source": source.name}
