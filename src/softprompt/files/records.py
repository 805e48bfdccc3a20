"""Rows that remember where they came from."""

from collections.abc import Sequence
from typing import Any


class Record(dict[str, Any]):
    place: str
    """How an error names this row, such as `train.csv, line 7`."""


class Text(str):
    """A row that is a single string."""

    place: str


def located(row: Any, place: str) -> Record | Text:
    located = Text(row) if isinstance(row, str) else Record(row)
    located.place = place
    return located


def places(rows: Sequence[Any], first: int = 1) -> list[str]:
    return [
        row.place if isinstance(row, Record | Text) else f"Row {n}"
        for n, row in enumerate(rows, first)
    ]
