"""Read a row's cells, whatever the case and spacing of its columns' names."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

from softprompt.errors import SoftpromptError, format_list, short_repr

T = TypeVar("T")
Row = Mapping[str, Any] | str
_WHOLE = re.compile(r"^(-?\d+)\.0$")


def map_rows(
    read: Callable[[Any], T], rows: Iterable[Any], row_locations: Iterable[str]
) -> list[T]:
    """Read every row, and say in an error which row it was."""
    results = []
    for row, place in zip(rows, row_locations, strict=True):
        try:
            results.append(read(row))
        except SoftpromptError as error:
            raise SoftpromptError(f"{place}: {error}") from None
    return results


def normalize_name(name: object) -> str:
    """A column or label's name without the case, spaces and Unicode forms that people vary."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def normalize_label(name: object) -> str:
    """Likewise, and without the `.0` that data frames and spreadsheets add or drop."""
    return _WHOLE.sub(r"\1", normalize_name(name))


def find_column(row: Row, column: str) -> str | None:
    if isinstance(row, str):
        return None
    if column in row:
        return column
    matches = [name for name in row if normalize_name(name) == normalize_name(column)]
    return matches[0] if len(matches) == 1 else None


def get_cell(row: Row, column: str) -> Any:
    name = find_column(row, column)
    if name is None or isinstance(row, str):
        found = "a single string" if isinstance(row, str) else format_list(row)
        raise SoftpromptError(
            f"expected the column {short_repr(column)}, but found {found}. "
            "Rename the column, or change the task's template or target."
        )
    return row[name]


def as_text(value: object, column: str) -> str:
    if not (isinstance(value, str) or (isinstance(value, Real) and not math.isnan(value))):
        raise SoftpromptError(f"expected text in {column!r}, but found {short_repr(value)}.")
    return as_unicode(str(value), column)


def as_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SoftpromptError(
            f"expected Unicode text in {name!r}, but found half of a character (a lone surrogate)."
        ) from None
    return text
