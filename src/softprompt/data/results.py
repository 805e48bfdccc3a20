"""Write predictions as JSON Lines, or as a table in which no text can become a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from softprompt.errors import SoftpromptError

PREDICTION_COLUMN = "prediction"
"""The column that `predict` adds. For several tasks it adds a `prediction of NAME` for each."""

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_UNWRITABLE_SUFFIXES = (".parquet", ".xlsx", ".xlsm", ".xls", ".safetensors", ".gz", ".zip")
# What a spreadsheet takes for the start of a formula, with the full-width forms of + - = @.
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def json_line(value: object) -> bytes:
    """A value as one line of UTF-8 JSON. What JSON has no type for, such as a date, is text."""
    return _to_bytes(_to_json(value) + "\n")


def table_separator(path: Path | None) -> str | None:
    """The separator that an output's suffix asks for, or None for JSON Lines."""
    suffix = path.suffix.lower() if path else ""
    if suffix in _UNWRITABLE_SUFFIXES:
        raise SoftpromptError(f"Expected a .jsonl, .csv or .tsv output, but found {path}.")
    return _SEPARATORS.get(suffix)


def is_prediction_table(columns: Sequence[str]) -> bool:
    """Whether these are the columns of a table that `predict` wrote."""
    per_task = [name for name in columns if name.startswith(f"{PREDICTION_COLUMN} of ")]
    return PREDICTION_COLUMN in columns or len(per_task) > 1


def table_header(columns: Sequence[str], separator: str) -> bytes:
    """A table's first line."""
    byte_order_mark = "\ufeff".encode()  # Without it, Excel misreads UTF-8.
    return byte_order_mark + table_lines([{name: name for name in columns}], columns, separator)


def table_lines(
    rows: Iterable[Mapping[str, object]], columns: Sequence[str], separator: str
) -> bytes:
    """Rows as lines of a table. A row that lacks a column has an empty cell there."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    for row in rows:
        writer.writerow([encode_cell(row.get(name)) for name in columns])
    return _to_bytes(text.getvalue())


def encode_cell(value: object) -> str:
    """A value as a table's cell, from which `decode_cell` gets back any text, list or dict.

    A list or dict is JSON with a space inside its outer brackets, which tells it from a text that
    holds JSON. A text that could be taken for one of those, or for a formula, gets a leading `'`.
    """
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return _to_spaced_json(value)
    text = str(value)
    return "'" + text if _needs_apostrophe(text) else text


def decode_cell(cell: str) -> object:
    """The text, list or dict that `encode_cell` made this cell of."""
    if cell.startswith("'") and _needs_apostrophe(cell):
        return cell[1:]
    if _is_spaced_json(cell):
        return json.loads(cell)
    return cell


def _needs_apostrophe(text: str) -> bool:
    # A text that already begins like an escaped one gets another mark, so that none is lost.
    bare = text.lstrip("'")
    is_formula = bool(_FORMULA.match(bare)) and not _NUMBER.fullmatch(bare)
    return is_formula or _is_spaced_json(bare)


def _is_spaced_json(text: str) -> bool:
    if not text.startswith(("[ ", "{ ")):
        return False
    try:
        return text == _to_spaced_json(json.loads(text))
    except (ValueError, RecursionError):
        return False


def _to_spaced_json(value: object) -> str:
    text = _to_json(value)
    return f"{text[0]} {text[1:-1]} {text[-1]}"


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON input may hold a lone surrogate.
