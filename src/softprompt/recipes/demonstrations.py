"""Choose a task's demonstrations, and their order."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, permutations, zip_longest

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows, read_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import has_one_label, require_one_label, temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.template import Field

MAX_ORDERS = 10_000


def draw(task: Task, data: Data, count: int, *, balanced: bool = True, seed: int = 0) -> Task:
    """Make a few-shot task by drawing its demonstrations at random.

    Args:
        task: The task to copy.
        data: Rows that hold their answers.
        count: The number of demonstrations.
        balanced: Take as nearly as possible the same number of each label, if rows have one each.
        seed: Fixes the draw.

    Returns:
        A copy of the task with those rows as its demonstrations.
    """
    _require_task(task)
    require_count("count", count, 0)
    rows = read_labelled_rows(data, task)
    if count > len(rows):
        raise SoftpromptError(f"Can't draw {count} demonstrations from {len(rows)} rows.")
    label_ids = read_label_ids(task, rows) if balanced and has_one_label(task) else [0] * len(rows)
    indices = _balanced_indices(label_ids, count, seed)
    return task.replace(demonstrations=[rows[index] for index in indices])


def reorder(task: Task, count: int, seed: int = 0) -> list[Task]:
    """Make copies of a task that show its demonstrations in different orders.

    Args:
        task: A task with demonstrations.
        count: How many orders to make. There are fewer if that many don't exist.
        seed: Fixes the orders.

    Returns:
        A task for each order, starting with the original order.
    """
    require_count("orders", count, 1, MAX_ORDERS)
    size = len(task.demonstrations)
    original = tuple(range(size))
    # Twenty demonstrations already have more orders than can be asked for.
    if math.factorial(min(size, 20)) <= count:
        orders = dict.fromkeys(permutations(original))
    else:
        rng = random.Random(seed)
        orders = {original: None}
        while len(orders) < count:
            orders[tuple(rng.sample(original, size))] = None
    tasks = []
    for order in orders:
        demonstrations = [task.demonstrations[index] for index in order]
        tasks.append(task.replace(demonstrations=demonstrations))
    return tasks


def order_by_entropy(
    model: PromptModel, task: Task, probes: Data | None = None, *, orders: int = 24, seed: int = 0
) -> list[Task]:
    """Rank orders of a task's demonstrations, with no labelled data (GlobalE; Lu and others, 2022).

    A good order spreads its predictions evenly over the labels.

    Args:
        model: The model that answers.
        task: A task with labels and at least two fixed demonstrations.
        probes: Inputs on which to measure that spread. They need no labels. If there are none,
            the model, which must then be a decoder, makes up an input from each order.
        orders: How many orders to try.
        seed: Fixes the orders and the made-up inputs.

    Returns:
        A copy of the task for each order, with the best first.
    """
    _require_task(task)
    fixed = len(task.demonstrations) >= 2 and not task.nearest and not task.draws
    if not has_one_label(task) or task.regression or not fixed:
        raise SoftpromptError(
            "Ordering needs a task with labels, one for each row, and several fixed demonstrations."
        )
    candidates = reorder(task, orders, seed)
    if probes is None:
        probes = _generate_probes(model, candidates, seed)
    rows = read_rows(probes, task.columns)
    if not rows:
        raise SoftpromptError("There are no inputs to judge the orders on. Pass some as probes=.")

    def entropy(candidate: Task) -> float:
        with temporary_task(model, candidate.replace(threshold=None)) as name:
            label_counts = Counter(model.predict(rows, name))
        # Sorted, so that equal spreads round alike and keep their order.
        probs = sorted(count / len(rows) for count in label_counts.values())
        return -sum(prob * math.log(prob) for prob in probs)

    return sorted(candidates, key=entropy, reverse=True)


def read_label_ids(task: Task, rows: Sequence[Row]) -> list[int]:
    """Return the index in `task.labels` of each row's label."""
    assert task.scored is not None
    return map_rows(task.scored.gold, rows, row_locations(rows))


def balanced_sample(task: Task, data: Data, max_rows: int) -> tuple[list[Row], list[int]]:
    """Return up to `max_rows` rows, but at least one of every label, and their label ids."""
    require_one_label(task, "The search")
    rows = read_labelled_rows(data, task)
    label_ids = read_label_ids(task, rows)
    present = set(label_ids)
    absent = [label for index, label in enumerate(task.labels) if index not in present]
    if absent:
        raise SoftpromptError(f"Expected rows of every label, but none has {format_list(absent)}.")
    count = min(max(max_rows, len(task.labels)), len(rows))
    indices = _balanced_indices(label_ids, count, seed=0)
    return [rows[index] for index in indices], [label_ids[index] for index in indices]


def interleave[T](lists: Iterable[Sequence[T]]) -> list[T]:
    """Return the first item of every list, then the second of every list, and so on."""
    items = chain.from_iterable(zip_longest(*lists))
    return [item for item in items if item is not None]


def _require_task(task: object) -> None:
    if not isinstance(task, Task):
        raise SoftpromptError(
            f"Expected a Task, such as model.tasks[name], not {short_repr(task)}."
        )


def _balanced_indices(label_ids: list[int], count: int, seed: int) -> list[int]:
    """Choose `count` rows, in a random order, as evenly over the labels as they allow."""
    rng = random.Random(seed)
    indices_by_label = defaultdict(list)
    for index in rng.sample(range(len(label_ids)), len(label_ids)):
        indices_by_label[label_ids[index]].append(index)
    chosen = interleave(indices_by_label.values())[:count]
    return rng.sample(chosen, count)


def _generate_probes(model: PromptModel, candidates: list[Task], seed: int) -> list[str]:
    """Let the model continue each order's demonstrations with the input of one more."""
    task = candidates[0]
    if model.kind != "decoder" or len(task.columns) > 1:
        raise SoftpromptError(
            "Only a decoder can make up inputs, and for only one field. Pass some as probes=."
        )
    field_index = task.pieces.index(Field(task.columns[0]))
    texts_before = [piece for piece in task.pieces[:field_index] if isinstance(piece, str)]
    opening = "".join(texts_before).rstrip(" ")
    contexts = [candidate.spell() + task.separator + opening for candidate in candidates]

    # The input ends with its line, or where the template's next words begin.
    stop_strings = ["\n"]
    pieces_after = task.pieces[field_index + 1 :]
    if pieces_after and isinstance(pieces_after[0], str):
        stop_strings.append(pieces_after[0])
    with temporary_task(model, Task("{context}")) as name:
        texts = model.generate(
            contexts,
            name,
            temperature=2.0,
            top_k=20,
            no_repeat_ngram_size=3,
            max_new_tokens=32,
            stop_strings=stop_strings,
            seed=seed,
        )
    return [text.strip() for text in texts if text.strip()]
