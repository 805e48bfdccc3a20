"""Rows that remember where they came from, and cells that remember their `ClassLabel`."""

from collections.abc import Mapping, Sequence
from typing import Any

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.rows import Row


class Record(dict[str, Any]):
    """A row of a file."""

    location: str
    """How an error names this row, such as `train.csv, line 7`."""


class TextRecord(str):
    """A row of a file that is a single string."""

    location: str


class ClassName(str):
    """The name of a `datasets.ClassLabel` value, which keeps its number."""

    number: int


class Unlabelled(int):
    """The -1 with which a `datasets.ClassLabel` marks a row that has no label."""


def with_location(row: Row, location: str) -> Record | TextRecord:
    """Return a copy of the row that errors will name by `location`."""
    record = TextRecord(row) if isinstance(row, str) else Record(row)
    record.location = location
    return record


def row_locations(rows: Sequence[object], first: int = 1) -> list[str]:
    """Return how an error names each row: by its file and line, or else by its number."""
    return [
        row.location if isinstance(row, Record | TextRecord) else f"Row {number}"
        for number, row in enumerate(rows, first)
    ]


def require_row(value: object, location: str) -> Row:
    """Return the value, if it is something that a row can be."""
    if not isinstance(value, Mapping | str):
        raise SoftpromptError(
            f"{location}: expected a dict or a string, but found {short_repr(value)}."
        )
    return value


def name_classes(row: Mapping[str, Any], class_names: Mapping[str, Sequence[str]]) -> Row:
    """Return the row with the number in each `ClassLabel` column replaced by its name."""
    named = dict(row)
    for column, names in class_names.items():
        number = row.get(column)
        if not isinstance(number, int):
            continue
        if number == -1:
            named[column] = Unlabelled(number)
        elif 0 <= number < len(names):
            name = ClassName(names[number])
            name.number = number
            named[column] = name
    return named


def is_blank(row: Row) -> bool:
    """Whether this is what a table's empty row becomes in JSON or Parquet.

    A row of one null is not blank, since it may be a missing text.
    """
    if isinstance(row, str) or len(row) < 2:
        return False
    return all(value is None for value in row.values())
