"""How much the wording matters, and what training buys."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from softprompt import metrics
from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.files import charts
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import draw, reorder
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, map_rows

Scores = Mapping[str, Sequence[float]]


def variants(
    task: Task, pool: Any, shots: int, sets: int = 5, orders: int = 1, seed: int = 0
) -> list[Task]:
    """The task with several draws of demonstrations from the pool, each in several orders."""
    if not shots:
        return [task]
    rows = read_rows(pool, task.needs)
    drawn = (draw(task, rows, shots, seed=seed + n) for n in range(require_count("sets", sets)))
    return [ordered for own in drawn for ordered in reorder(own, orders, seed)]


def compare(
    model: PromptModel,
    data: Any,
    groups: Mapping[str, Sequence[Task | str] | Task | str],
    progress: bool = False,
) -> dict[str, list[float]]:
    """Score each group's hard prompts, or names of loaded tasks, by the first of their metrics."""
    if not isinstance(groups, Mapping):
        raise SoftpromptError(
            f"Expected {{title: tasks or names}}, but found {short_repr(groups)}."
        )
    listed = {title: [g] if isinstance(g, Task | str) else g for title, g in groups.items()}
    members = [member for group in listed.values() for member in group]
    tasks = [model.bound_task(m).task if isinstance(m, str) else m for m in members]
    if len(used := {metric_of(task).__name__ for task in tasks}) > 1:
        raise SoftpromptError(
            f"Scores of {format_list(sorted(used))} can't be compared. Give every task one kind of "
            "answer: labels, choices, a scale or text."
        )
    rows = read_rows(data, [column for task in tasks for column in task.needs])
    if not rows:
        raise SoftpromptError("There are no rows to compare on.")
    # A hard prompt and its calibrated form read the same inputs, so one batch serves both.
    batches: dict[str, dict[int, Task | str]] = {}
    for index, member in enumerate(members):
        key = member if isinstance(member, str) else member.replace(calibrate=False).to_dict()
        batches.setdefault(repr(key), {})[index] = member
    scores: dict[int, float] = {}
    for batch in tqdm(batches.values(), unit="prompt", disable=not progress):
        scores.update(zip(batch, _scores(model, rows, [*batch.values()]), strict=True))
    in_order = map(scores.__getitem__, count())
    return {title: list(islice(in_order, len(group))) for title, group in listed.items()}


def metric_of(task: Task) -> Callable[..., float]:
    return metrics.choose(task, None)[0]


def _scores(model: PromptModel, rows: list[Row], members: list[Task | str]) -> list[float]:
    with ExitStack() as stack:
        names = [
            m if isinstance(m, str) else stack.enter_context(temporary_task(model, m))
            for m in members
        ]
        task = model.tasks[names[0]]
        references = map_rows(task.answers.reference, rows, row_locations(rows))
        answers = iter(model.predict(rows * len(names), [name for name in names for _ in rows]))
    return [float(metric_of(task)(list(islice(answers, len(rows))), references)) for _ in names]


def table(scores: Scores) -> str:
    lines = [f"{'mean':>6}{'spread':>8}{'worst':>7}{'best':>7}{'runs':>6}  prompt"]
    for title, own in scores.items():
        figures = f"{statistics.fmean(own):6.3f}{statistics.pstdev(own):8.3f}"
        lines.append(f"{figures}{min(own):7.3f}{max(own):7.3f}{len(own):6}  {title}")
    return "\n".join(lines)


def box_plot(scores: Scores, path: Path, metric: str) -> None:
    figure = charts.figure(9, 1.2 + 0.35 * len(scores))
    axes = figure.subplots()
    axes.boxplot(list(scores.values()), orientation="horizontal", showfliers=False, widths=0.6)
    for place, own in enumerate(scores.values(), 1):
        axes.plot(own, [place] * len(own), "o", color="C0", alpha=0.5, markersize=4)
    axes.set_yticks(range(1, len(scores) + 1), [charts.label(title, 70) for title in scores])
    axes.invert_yaxis()
    axes.set_xlabel(metric)
    charts.save(figure, path)
