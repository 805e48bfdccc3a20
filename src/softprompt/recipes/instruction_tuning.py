"""Instruction tuning (FLAN; Wei and others, 2022): many data sets as one task in plain words."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, stream_labelled_rows
from softprompt.errors import SoftpromptError, error_context, format_list, require_count, short_repr
from softprompt.tasks import Task
from softprompt.tasks.rows import Row
from softprompt.tasks.template import Mask, Soft, escape

INSTRUCTED = Task("{input}")
"""The task of a mixture's rows."""

RELATED_CLUSTERS = [
    {"entailment", "paraphrase"},
    {"reading comprehension with commonsense", "reading comprehension"},
    {"reading comprehension with commonsense", "commonsense"},
]
"""Clusters so alike that holding one out holds the other out too."""


@dataclass(frozen=True)
class Source:
    """One data set of a mixture.

    Attributes:
        name: What the data set is called, in errors and in each row's `"source"`.
        cluster: The name of a group of similar data sets, which `hold_out` keeps together.
        tasks: A task for each way of asking about a row.
        data: Rows that hold their answers.
    """

    name: str
    cluster: str
    tasks: Sequence[Task]
    data: Data

    def __post_init__(self) -> None:
        tasks = self.tasks if isinstance(self.tasks, Sequence) else []
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise SoftpromptError(
                f"Expected a list of tasks for {self.name!r}, but found {short_repr(self.tasks)}."
            )


def with_options(task: Task) -> Task:
    """Return a copy of the task that lists its labels or choices after the input.

    A mixture asks in this way, so use it for any task that you give an instruction-tuned prompt.
    Its choices are scored by their whole probability, as with `normalize=False`. A task that
    generates text is returned as it is.
    """
    if any(isinstance(piece, Mask | Soft) for piece in task.pieces):
        raise SoftpromptError(
            f"An instruction ends where its answer begins, so {short_repr(task.template)} can "
            "have no {mask} or {soft}."
        )
    if isinstance(task.choices, str):
        raise SoftpromptError("To list a row's options, give choices= a column for each.")
    options = [escape(words[0]) for words in task.verbalizer.values()]
    options += ["{" + column + "}" for column in task.choices or ()]
    if not options:
        return task
    bullets = "".join(f"\n- {option}" for option in options)
    listed = task.replace(template=f"{task.template}\nOPTIONS:{bullets}\nANSWER:")
    if task.choices:
        # Once a listed option has begun, the rest of it is copied at almost no cost. So a mean
        # over its tokens would favour the longest option, whatever the question.
        return listed.replace(normalize=False)
    return listed


def hold_out(sources: Sequence[Source], cluster: str) -> tuple[list[Source], list[Source]]:
    """Set one cluster aside, to measure how a model does on a kind of task that it never saw.

    Args:
        sources: All the data sets.
        cluster: The name of the cluster to set aside.

    Returns:
        The sources to train on, and those of the cluster. Neither list has the clusters that FLAN
        counts as too close to it, as `"paraphrase"` is to `"entailment"`.
    """
    held_out = [source for source in sources if source.cluster == cluster]
    if not held_out:
        clusters = dict.fromkeys(source.cluster for source in sources)
        raise SoftpromptError(
            f"No source is in {short_repr(cluster)}, only in {format_list(clusters)}."
        )
    excluded = {cluster}
    for related in RELATED_CLUSTERS:
        if cluster in related:
            excluded |= related
    trainable = [source for source in sources if source.cluster not in excluded]
    return trainable, held_out


def mixture(
    sources: Sequence[Source], size: int, *, most: int = 30_000, cap: int = 3000, seed: int = 0
) -> list[dict[str, str]]:
    """Mix data sets into training rows for the task `sp.recipes.INSTRUCTED`.

    Each row is asked in one of its source's ways, with its options listed.

    Args:
        sources: The data sets. Each is drawn from in proportion to its size.
        size: The number of rows to make.
        most: The most different rows to take from one source.
        cap: A source counts as no larger than this, so that a huge one can't crowd out the rest.
        seed: Fixes the draws.

    Returns:
        Rows with an `"input"`, a `"target"` and the name of their `"source"`.
    """
    if not sources or not all(isinstance(source, Source) for source in sources):
        raise SoftpromptError(
            f"A mixture needs a list of at least one source, but found {short_repr(sources)}."
        )
    require_count("size", size)
    require_count("most", most)
    require_count("cap", cap)
    rng = random.Random(seed)
    streams = []
    weights = []
    for source in sources:
        rows = _reservoir_sample(source, most, rng)
        streams.append(_instruction_rows(source, rows, rng))
        weights.append(min(len(rows), cap))
    return [next(stream) for stream in rng.choices(streams, weights, k=size)]


def _reservoir_sample(source: Source, max_rows: int, rng: random.Random) -> list[Row]:
    """Take a uniform sample in one pass, since the data may be large and sorted."""
    sample: list[Row] = []
    for index, row in enumerate(stream_labelled_rows(source.data, source.tasks[0])):
        if index < max_rows:
            sample.append(row)
            continue
        slot = rng.randint(0, index)
        if slot < max_rows:
            sample[slot] = row
    if not sample:
        raise SoftpromptError(f"The source {source.name!r} has no rows.")
    return sample


def _instruction_rows(
    source: Source, rows: list[Row], rng: random.Random
) -> Iterator[dict[str, str]]:
    """Yield the rows as instructions without end, shuffled anew for each epoch."""
    tasks = [with_options(task) for task in source.tasks]
    locations = row_locations(rows)
    while True:
        for index in rng.sample(range(len(rows)), len(rows)):
            task = rng.choice(tasks)
            with error_context(f"{source.name}: {locations[index]}"):
                instruction = task.spell(rows[index])
                answer = task.answers.answer_text(rows[index])
            yield {"input": instruction, "target": answer, "source": source.name}
