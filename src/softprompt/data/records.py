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
    """Return the value as a row. It may be a bare list of chat messages, or spaCy's pair."""
    if is_conversation(value):
        return {"messages": value}
    match value:
        case [str(text), {"entities": spans}]:
            return {"text": text, "entities": spans}
    if not isinstance(value, Mapping | str):
        raise SoftpromptError(
            f"{location}: expected a dict or a string, but found {short_repr(value)}."
        )
    return value


def is_conversation(value: object) -> bool:
    """Whether this is a list that begins with a message, in OpenAI's form or in ShareGPT's."""
    if not (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return False
    return {"role", "content"} <= value[0].keys() or {"from", "value"} <= value[0].keys()


def name_classes(row: Mapping[str, Any], class_names: Mapping[str, Sequence[str]]) -> Row:
    """Return the row with names in place of the numbers in each column of `ClassLabel`s."""
    named = dict(row)
    for column, names in class_names.items():
        cell = row.get(column)
        if isinstance(cell, list):
            named[column] = [_name_class(number, names) for number in cell]
        elif cell == -1:
            named[column] = Unlabelled(cell)
        elif cell is not None:
            named[column] = _name_class(cell, names)
    return named


def _name_class(number: object, names: Sequence[str]) -> object:
    if not (isinstance(number, int) and 0 <= number < len(names)):
        return number
    name = ClassName(names[number])
    name.number = number
    return name


def is_blank(row: Row) -> bool:
    """Whether this is what a table's empty row becomes in JSON or Parquet.

    A row of one null is not blank, since it may be a missing text.
    """
    if isinstance(row, str) or len(row) < 2:
        return False
    return all(value is None for value in row.values())
