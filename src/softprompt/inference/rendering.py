"""From rows to requests. Whatever is wrong with a row shows here, before the model runs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from softprompt import engine
from softprompt.bound_task import BoundTask
from softprompt.data.records import row_locations
from softprompt.errors import SoftpromptError, error_context
from softprompt.inference.requests import LabelRequest, Request, TextRequest
from softprompt.tasks import GenerationOptions, TruncationStats
from softprompt.tasks.rows import Row


def prediction_requests(
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[Request]:
    """A request for each row's answer, by the route that its task takes.

    `bound_tasks` has each row's task, `stats` counts the rows that were cut, and `options`
    override the tasks' options for generating.
    """
    GenerationOptions.parse(options)  # A wrong option is refused even if no row generates.
    stats.several_tasks |= len(set(bound_tasks)) > 1
    return map_by_task(rows, bound_tasks, partial(task_requests, stats=stats, options=options))


def task_requests(
    bound_task: BoundTask,
    rows: list[Row],
    locations: list[str],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> Sequence[Request]:
    """Do as `prediction_requests` does for one task's rows, which errors name by `locations`."""
    if bound_task.task.answers.generates:
        return _text_requests(bound_task, rows, locations, stats, options)
    return _label_requests(bound_task, rows, locations, stats)


def all_task_requests(
    rows: Sequence[Row],
    bound_tasks: Mapping[str, BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[Request]:
    """A request for each row and task, with all of a row's before those of the next.

    As neighbours, the tasks that read a row's text alike can share that work.
    """
    if "task" in options:
        raise SoftpromptError("Name the tasks to ask with tasks=, and not with task=.")
    GenerationOptions.parse(options)  # So that no task is blamed for a wrong option.
    stats.several_tasks = len(bound_tasks) > 1
    requests_by_task = []
    for name, bound_task in bound_tasks.items():
        with error_context(f"Can't ask {name!r}"):
            row_tasks = [bound_task] * len(rows)
            requests_by_task.append(prediction_requests(rows, row_tasks, stats, options))
    return list(chain.from_iterable(zip(*requests_by_task, strict=True)))


def label_requests(
    rows: Sequence[Row], bound_tasks: Sequence[BoundTask], stats: TruncationStats
) -> list[LabelRequest]:
    """A request to score each row's candidates. A task that has none is refused."""

    def render(bound_task: BoundTask, rows: list[Row], locations: list[str]) -> list[LabelRequest]:
        if bound_task.task.scored is None:
            raise SoftpromptError(
                f"{locations[0]}: its task has no labels to give a row's probabilities for. "
                "Use predict."
            )
        return _label_requests(bound_task, rows, locations, stats)

    return map_by_task(rows, bound_tasks, render)


def text_requests(
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[TextRequest]:
    """A request to generate from each row, even if its task has labels."""
    GenerationOptions.parse(options)
    return map_by_task(rows, bound_tasks, partial(_text_requests, stats=stats, overrides=options))


def map_by_task[T](
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    render: Callable[[BoundTask, list[Row], list[str]], Sequence[T]],
) -> list[T]:
    """Call `render` once on each task's rows and their locations, and restore the rows' order."""
    indices_of: dict[BoundTask, list[int]] = {}
    for index, bound_task in enumerate(bound_tasks):
        indices_of.setdefault(bound_task, []).append(index)
    locations = row_locations(rows)
    results: dict[int, T] = {}
    for bound_task, indices in indices_of.items():
        task_rows = [rows[index] for index in indices]
        task_locations = [locations[index] for index in indices]
        rendered = render(bound_task, task_rows, task_locations)
        results.update(zip(indices, rendered, strict=True))
    return [results[index] for index in range(len(rows))]


# Without gradients, an encoder makes its prompt with no dropout.
@torch.no_grad()
def _label_requests(
    bound_task: BoundTask, rows: list[Row], locations: list[str], stats: TruncationStats
) -> list[LabelRequest]:
    prompts = bound_task.prompts()
    temperature = bound_task.temperature
    encoded = bound_task.renderer.encode_for_prediction(rows, locations, stats)
    return [LabelRequest(encoded_row, prompts, temperature) for encoded_row in encoded]


@torch.no_grad()
def _text_requests(
    bound_task: BoundTask,
    rows: list[Row],
    locations: list[str],
    stats: TruncationStats,
    overrides: Mapping[str, Any],
) -> list[TextRequest]:
    renderer = bound_task.renderer
    prompt = bound_task.prompt()
    options = renderer.generation(overrides)
    seed = options.seed
    if seed is None:
        seed = int(torch.randint(2**62, ())) if options.do_sample else 0
    requests = []
    times_seen: Counter[int] = Counter()
    for example in renderer.encode_for_generation(rows, locations, stats, options.max_new_tokens):
        # A row's sample depends on its text, and repeating a row gives further samples.
        text_hash = hash(example.tokens)
        times_seen[text_hash] += 1
        generation = engine.GenerationRequest(
            engine.ModelInput(prompt, example),
            options,
            renderer.layout.eos_ids,
            renderer.vocabulary.decode,
            seed=hash((seed, text_hash, times_seen[text_hash])),
            num_forced_tokens=len(bound_task.spec.decoder_start_ids[1:]),
        )
        requests.append(TextRequest(generation, renderer))
    return requests
