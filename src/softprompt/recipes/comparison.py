"""Compare prompts on the same rows, to see how much the wording matters and what training buys."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from tqdm.auto import tqdm

from softprompt import metrics
from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.files import charts
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import draw, reorder
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, map_rows

TaskOrName = Task | str
GroupScores = Mapping[str, Sequence[float]]


def variants(
    task: Task, pool: Data, shots: int, sets: int = 5, orders: int = 1, seed: int = 0
) -> list[Task]:
    """Make copies of a task with different demonstrations, for `compare` to score.

    Args:
        task: The task to copy.
        pool: The labelled rows to draw demonstrations from.
        shots: The number of demonstrations in each copy. With 0, the task is returned alone.
        sets: How many sets of demonstrations to draw.
        orders: How many orders of each set to make, if it has that many.
        seed: Fixes the draws and the orders.

    Returns:
        A task for each order of each set.
    """
    if not shots:
        return [task]
    require_count("sets", sets)
    rows = read_labelled_rows(pool, task)
    tasks = []
    for index in range(sets):
        few_shot_task = draw(task, rows, shots, seed=seed + index)
        tasks += reorder(few_shot_task, orders, seed)
    return tasks


def compare(
    model: PromptModel,
    data: Data,
    groups: Mapping[str, Sequence[TaskOrName] | TaskOrName],
    progress: bool = False,
) -> dict[str, list[float]]:
    """Score several prompts on the same rows, by their first metric, such as accuracy.

    Args:
        model: The model that answers. Its tasks are left as they were.
        data: Rows that hold their answers.
        groups: For each title, one prompt or a list of them. A prompt is a `Task`, which is run
            as a hard prompt, or the name of one of the model's tasks.
        progress: Show a progress bar.

    Returns:
        For each title, the scores of its prompts, in their order.
    """
    if not isinstance(groups, Mapping):
        raise SoftpromptError(
            f"Expected {{title: tasks or names}}, but found {short_repr(groups)}."
        )
    members: list[TaskOrName] = []
    group_sizes = {}
    for title, group in groups.items():
        group_members = [group] if isinstance(group, Task | str) else group
        members += group_members
        group_sizes[title] = len(group_members)
    if not members:
        raise SoftpromptError("There are no prompts to compare. Put a task or a name in a group.")

    tasks = [member if isinstance(member, Task) else model.get_task(member) for member in members]
    metric_names = {metric_of(task).__name__ for task in tasks}
    if len(metric_names) > 1:
        raise SoftpromptError(
            f"Scores of {format_list(sorted(metric_names))} can't be compared. Give every task "
            "one kind of answer, such as labels, a scale or text."
        )
    rows = read_labelled_rows(data, tasks[0])
    if not rows:
        raise SoftpromptError("There are no rows to compare on.")

    scores: dict[int, float] = {}
    for indices in tqdm(_group_by_input(members), unit="prompt", disable=not progress):
        batch = [members[index] for index in indices]
        scores.update(zip(indices, _score_together(model, rows, batch), strict=True))
    ordered_scores = (scores[index] for index in range(len(members)))
    return {title: list(islice(ordered_scores, size)) for title, size in group_sizes.items()}


def metric_of(task: Task) -> metrics.MetricFunction:
    """Return the metric that `compare` uses for a task."""
    return metrics.choose(task, None)[0]


def _group_by_input(members: Sequence[TaskOrName]) -> list[list[int]]:
    """A hard prompt and its calibrated form read the same inputs, so one batch serves both."""
    indices = defaultdict(list)
    for index, member in enumerate(members):
        key = member if isinstance(member, str) else member.replace(calibrate=False).to_dict()
        indices[repr(key)].append(index)
    return list(indices.values())


def _score_together(model: PromptModel, rows: list[Row], members: list[TaskOrName]) -> list[float]:
    with ExitStack() as stack:
        names = []
        for member in members:
            if isinstance(member, Task):
                names.append(stack.enter_context(temporary_task(model, member)))
            else:
                names.append(member)
        task = model.get_task(names[0])
        references = map_rows(task.answers.reference, rows, row_locations(rows))
        row_tasks = [name for name in names for _ in rows]
        predictions = model.predict(rows * len(names), row_tasks)
    metric = metric_of(task)
    starts = range(0, len(predictions), len(rows))
    scores = []
    for start in starts:
        measured = metrics.measure([metric], predictions[start : start + len(rows)], references)
        scores.append(next(iter(measured.values())))
    return scores


def table(scores: GroupScores) -> str:
    """Format the result of `compare` as a table, with a line for each group."""
    lines = [f"{'mean':>6}{'spread':>8}{'worst':>7}{'best':>7}{'runs':>6}  prompt"]
    for title, values in scores.items():
        mean = statistics.fmean(values)
        deviation = statistics.pstdev(values)
        lines.append(
            f"{mean:6.3f}{deviation:8.3f}{min(values):7.3f}{max(values):7.3f}{len(values):6}"
            f"  {title}"
        )
    return "\n".join(lines)


def box_plot(scores: GroupScores, path: Path, metric: str) -> None:
    """Save the result of `compare` as a chart, with a box for each group."""
    figure = charts.figure(9, 1.2 + 0.35 * len(scores))
    axes = figure.subplots()
    axes.boxplot(list(scores.values()), orientation="horizontal", showfliers=False, widths=0.6)
    for position, values in enumerate(scores.values(), 1):
        axes.plot(values, [position] * len(values), "o", color="C0", alpha=0.5, markersize=4)
    axes.set_yticks(range(1, len(scores) + 1), [charts.label(title, 70) for title in scores])
    axes.invert_yaxis()
    axes.set_xlabel(metric)
    charts.save(figure, path)
