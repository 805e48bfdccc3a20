"""Go on training a prompt on data that has further labels."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.errors import SoftpromptError, SoftpromptWarning, format_list
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import PromptSource, read_prompt
from softprompt.recipes.transfer import start_from
from softprompt.tasks import Label, Task
from softprompt.tasks.answers import parse_labels
from softprompt.tasks.rows import Row, map_rows, normalize_label


def add_labels(
    model: PromptModel,
    source: PromptSource,
    data: Data,
    name: str | None = None,
    *,
    labels: Iterable[Label] | Mapping[Label, str | Sequence[str]] | None = None,
) -> str:
    """Make a learned task ready to train further, with the labels that some data adds to it.

    The prompt and the earlier labels keep what they learned. Train the task on the same data next,
    as in `sp.Trainer(model, name).fit(data)`.

    Args:
        model: The model that gains the task.
        source: The name of a loaded task, the path of a prompt file, or a Hub id.
        data: Rows of the new labels, and of the earlier ones too, so that those aren't forgotten.
        name: The task's name. By default it keeps its own, and a loaded `source` is replaced.
        labels: The further labels, or a dict from each to its words. By default they are read from
            the data's answers. Give them for spans, and where each label has a 0/1 column.

    Returns:
        The task's name.
    """
    file = read_prompt(model, source)
    rows = read_labelled_rows(data, file.task)
    task = with_further_labels(file.task, rows, labels)
    _check_earlier_labels(task, file.task.labels, rows)
    name = file.name if name is None else name
    model.add_task(name, task, start_from(model, source), replace=name == source)
    return name


def with_further_labels(
    task: Task,
    rows: Sequence[Row],
    labels: Iterable[Label] | Mapping[Label, str | Sequence[str]] | None = None,
) -> Task:
    """Return the task with `labels`, or else the rows' unknown labels, after its own."""
    if not task.labels or task.regression:
        raise SoftpromptError("This task has no set of labels to add to. Use start_from instead.")
    if labels is None:
        labels = _find_new_labels(task, rows)
    new_words = parse_labels(labels, at_least=0)
    further = {label: words for label, words in new_words.items() if label not in task.verbalizer}
    return task.replace(labels=task.verbalizer | further)


def _find_new_labels(task: Task, rows: Sequence[Row]) -> dict[Label, str]:
    """Each label with its words, in which an underscore is read as a space."""
    if task.scored is None:
        return {}
    by_normalized_name: dict[str, Label] = {}
    for labels in map_rows(task.scored.unknown_labels, rows, row_locations(rows)):
        for label in labels:
            by_normalized_name.setdefault(normalize_label(label), label)
    return {label: str(label).replace("_", " ") for label in by_normalized_name.values()}


def _check_earlier_labels(task: Task, earlier: Sequence[Label], rows: Sequence[Row]) -> None:
    """Training teaches that a label with no rows never applies."""
    present: set[Label] = set()
    for reference in map_rows(task.answers.reference, rows, row_locations(rows)):
        present.update(task.answers.labelled_parts(reference).values())
    missing = [label for label in earlier if label not in present]
    problem = f"The data has no rows of {format_list(missing)}, which training would unlearn."
    advice = "Add some of the rows that the prompt was trained on."
    if len(missing) == len(earlier):
        raise SoftpromptError(f"{problem} {advice}")
    if missing:
        warnings.warn(f"{problem} {advice}", SoftpromptWarning, stacklevel=3)
