"""Read a row's cells, whatever the case and spacing of its columns' names."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from softprompt.errors import SoftpromptError, format_list, short_repr

Row = Mapping[str, Any] | str
"""A dict of cells or, for a template with one field, that field's text."""
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
# With its sign and two digits, as spreadsheets and NumPy write it. A code such as `2e4` isn't one.
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?e\+0\d")
_ABSENT = object()


def map_rows[Item, Result](
    read: Callable[[Item], Result], rows: Iterable[Item], row_locations: Iterable[str]
) -> list[Result]:
    """Call `read` on every row, and say in an error which row it was."""
    results = []
    for row, location in zip(rows, row_locations, strict=True):
        try:
            results.append(read(row))
        except SoftpromptError as error:
            raise SoftpromptError(f"{location}: {error}") from None
    return results


def normalize_name(name: object) -> str:
    """A name without the differences of case, spacing and Unicode form that people's typing has."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def normalize_label(name: object) -> str:
    """Like `normalize_name`, and with `1` for a spreadsheet's `1.0`, `1.00` or `1E+00`."""
    text = normalize_name(name)
    if _SCIENTIFIC.fullmatch(text):
        text = str(float(text))
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    return whole_number[1] if whole_number else text


def find_column(row: Row, column: str) -> str | None:
    """The row's spelling of a column's name; None if it has no such column, or several."""
    if isinstance(row, str):
        return None
    if column in row:
        return column
    matches = [name for name in row if normalize_name(name) == normalize_name(column)]
    return matches[0] if len(matches) == 1 else None


def find_cell(row: object, column: str, default: object = None) -> object:
    """The row's value in a column, or `default`.

    Unless a column has that very name, `fields.body` is the key `body` of the dict in `fields`.
    """
    if not isinstance(row, Mapping):
        return default
    name = find_column(row, column)
    if name is not None:
        return row[name]
    outer, _, inner = column.partition(".")
    name = find_column(row, outer) if inner else None
    return default if name is None else find_cell(row[name], inner, default)


def get_cell(row: Row, column: str) -> Any:
    """The row's value in a column, which it must have."""
    if isinstance(row, dict) and column in row:  # Nearly every call, so it is kept quick.
        return as_python(row[column])
    value = find_cell(row, column, _ABSENT)
    if value is _ABSENT:
        found = "a single string" if isinstance(row, str) else format_list(row)
        raise SoftpromptError(
            f"expected the column {short_repr(column)}, but found {found}. "
            "Rename the column, or change the task's template or target."
        )
    return as_python(value)


def as_python(value: object) -> Any:
    """A tensor, an array or a NumPy scalar as Python's number, string or list."""
    if not hasattr(value, "tolist") or isinstance(value, np.datetime64):
        return value
    if isinstance(value, np.floating):
        return float(str(value))  # Widened directly, a float32's 0.1 would be 0.10000000149.
    if isinstance(value, np.ndarray) and value.ndim == 1:
        is_short_float = value.dtype in (np.float16, np.float32)
        if is_short_float or value.dtype.kind == "M":  # "M" is a date.
            return [as_python(item) for item in value]
    return value.tolist()


def is_blank_cell(cell: object) -> bool:
    """Whether a cell holds nothing: only white space, None, or a data frame's NaN."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_text(value: object, column: str) -> str:
    """A cell that holds text or a number, as text."""
    if not isinstance(value, str):
        value = as_python(value)
        if not isinstance(value, Real) or math.isnan(value):
            message = f"expected text in {column!r}, but found {short_repr(value)}."
            if isinstance(value, Mapping) and value:
                message += f" Name one of its keys, as in '{column}.{next(iter(value))}'."
            raise SoftpromptError(message)
    return as_unicode(str(value), column)


def as_unicode(text: str, name: str) -> str:
    """Return `text` if it can be encoded, as a tokenizer and a file both need."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SoftpromptError(
            f"expected Unicode text in {name!r}, but found half of a character (a lone surrogate)."
        ) from None
    return text
