"""Write rows as JSON Lines, or as a table in which no text can become a formula."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from softprompt.errors import SoftpromptError, format_list

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")
Rows = Sequence[Mapping[str, Any]]


def json_line(values: Any) -> bytes:
    return (_json(values) + "\n").encode(errors="backslashreplace")


class Results:
    """Turns one file's rows into bytes, a window at a time. The path's suffix picks the form."""

    def __init__(self, path: Path | None) -> None:
        suffix = path.suffix.lower() if path else ""
        if suffix in (".parquet", ".xlsx", ".xls", ".safetensors"):
            raise SoftpromptError(f"Expected a .jsonl, .csv or .tsv output, but found {path}.")
        self.separator = _SEPARATORS.get(suffix)
        self._columns: dict[str, None] = {}

    def encode(self, rows: Rows) -> bytes:
        if self.separator is None:
            return b"".join(map(json_line, rows))
        text, columns = io.StringIO(), dict.fromkeys(name for row in rows for name in row)
        writer = csv.writer(text, delimiter=self.separator)
        if not self._columns:
            self._columns = columns
            text.write("\ufeff")  # Without it, Excel misreads UTF-8.
            writer.writerow(map(_cell, columns))
        if late := columns.keys() - self._columns.keys():
            raise SoftpromptError(
                f"Later rows have {format_list(sorted(late))}, which the table's header lacks. "
                "Give every row the same columns, or name a .jsonl output."
            )
        writer.writerows([_cell(row.get(name)) for name in self._columns] for row in rows)
        return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    text = _json(value) if isinstance(value, list | dict) else "" if value is None else str(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
