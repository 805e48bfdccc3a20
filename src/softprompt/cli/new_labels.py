"""Find the labels that the data of `train --start` adds to the saved task's."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from softprompt.cli.answer_kinds import MISSING_VALUES, collect_labels, leave_out
from softprompt.cli.columns import Column, collect_columns, with_names
from softprompt.cli.doubts import Reading, doubt
from softprompt.cli.guess import given_labels
from softprompt.cli.nested_kinds import extraction_kind
from softprompt.data.records import row_locations
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row, map_rows, normalize_label, normalize_name


def find_new_labels(
    arguments: Namespace, task: Task, rows: Sequence[Row]
) -> dict[Label, Sequence[str]]:
    """Return the new labels with their words: those in `--labels`, or else those in the rows."""
    if not task.labels or task.regression:
        if arguments.labels:
            raise SoftpromptError(
                "The task of --start has no set of labels for --labels to add to."
            )
        return {}
    labels: Mapping[Label, Sequence[str]]
    if arguments.labels:
        labels = given_labels(arguments.labels)
    elif task.extract:
        labels = _span_labels(task, task.extract, rows)
    else:
        labels = _unknown_labels(task, rows)
    known = set(map(normalize_label, task.labels))
    return {label: words for label, words in labels.items() if normalize_label(label) not in known}


def _span_labels(task: Task, source: str, rows: Sequence[Row]) -> Mapping[Label, Sequence[str]]:
    columns = collect_columns(rows)
    answers = with_names(columns, [task.target])
    if not answers:  # The task's own check of the rows says so.
        return {}
    return extraction_kind(answers[0], source, columns, row_locations(rows)).labels or {}


def _unknown_labels(task: Task, rows: Sequence[Row]) -> Mapping[Label, Sequence[str]]:
    """The rows' labels that the task lacks, unless one of them may be a slip."""
    if task.scored is None:
        return {}
    row_names = row_locations(rows)
    by_row = map_rows(task.scored.unknown_labels, rows, row_names)
    values, locations = [], []
    for labels, location in zip(by_row, row_names, strict=True):
        values += labels
        locations += [location] * len(labels)
    column = Column(task.target, list(values))
    new_labels = collect_labels(column, locations).labels or {}

    for value, location in zip(values, locations, strict=True):
        key = normalize_name(value)
        if column.counts[key] == 1 or normalize_label(key) in MISSING_VALUES:
            readings = [Reading(["--labels", *map(str, new_labels)], "add these labels")]
            if not task.multi_label:
                readings.append(leave_out([str(value)]))
            raise doubt(
                f"{location}: {value!r} is not among {format_list(task.labels)}, and could be a "
                "new label or a slip.",
                readings,
            )
    return new_labels
