"""Rows that remember where they came from."""

from collections.abc import Sequence
from typing import Any


class Record(dict[str, Any]):
    place: str
    """How an error names this row, such as `train.csv, line 7`."""


def record(values: Any, place: str) -> Record:
    row = Record(values)
    row.place = place
    return row


def places(rows: Sequence[Any], first: int = 1) -> list[str]:
    return [
        row.place if isinstance(row, Record) else f"Row {n}" for n, row in enumerate(rows, first)
    ]
