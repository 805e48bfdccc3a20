"""Read a row's cells, whatever the case and spacing of its columns' names."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

from softprompt.errors import SoftpromptError, brief, listing

T = TypeVar("T")
Row = Mapping[str, Any] | str
_WHOLE = re.compile(r"^(-?\d+)\.0$")


def each(read: Callable[[Any], T], rows: Iterable[Any], places: Iterable[str]) -> list[T]:
    """Read every row, and say in an error which row it was."""
    results = []
    for row, place in zip(rows, places, strict=True):
        try:
            results.append(read(row))
        except SoftpromptError as error:
            raise SoftpromptError(f"{place}: {error}") from None
    return results


def fold(name: object) -> str:
    """A column or label's name without the case, spaces and Unicode forms that people vary."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def fold_label(name: object) -> str:
    """Likewise, and without the `.0` that data frames and spreadsheets add or drop."""
    return _WHOLE.sub(r"\1", fold(name))


def find_column(row: Row, column: str) -> str | None:
    if isinstance(row, str):
        return None
    if column in row:
        return column
    matches = [name for name in row if fold(name) == fold(column)]
    return matches[0] if len(matches) == 1 else None


def cell(row: Row, column: str) -> Any:
    name = find_column(row, column)
    if name is None or isinstance(row, str):
        found = "a single string" if isinstance(row, str) else listing(row)
        raise SoftpromptError(
            f"expected the column {brief(column)}, but found {found}. "
            "Rename the column, or change the task's template or target."
        )
    return row[name]


def as_text(value: object, column: str) -> str:
    if not (isinstance(value, str) or (isinstance(value, Real) and not math.isnan(value))):
        raise SoftpromptError(f"expected text in {column!r}, but found {brief(value)}.")
    return as_unicode(str(value), column)


def as_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SoftpromptError(
            f"expected Unicode text in {name!r}, but found half of a character (a lone surrogate)."
        ) from None
    return text
