"""Rows that remember where they came from."""

from collections.abc import Sequence
from typing import Any


class Record(dict[str, Any]):
    location: str
    """How an error names this row, such as `train.csv, line 7`."""


class Text(str):
    """A row that is a single string."""

    location: str


def with_location(row: Any, place: str) -> Record | Text:
    with_location = Text(row) if isinstance(row, str) else Record(row)
    with_location.location = place
    return with_location


def row_locations(rows: Sequence[Any], first: int = 1) -> list[str]:
    return [
        row.location if isinstance(row, Record | Text) else f"Row {n}"
        for n, row in enumerate(rows, first)
    ]
