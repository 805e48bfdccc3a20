"""Rows from whatever the user holds: lists, data sets, data frames and files."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from softprompt.data.data_file import DataFile
from softprompt.data.records import with_location
from softprompt.data.sheets import read_workbook
from softprompt.data.tables import read_table
from softprompt.errors import SoftpromptError, first_line, format_list, short_repr
from softprompt.tasks import Task
from softprompt.tasks.rows import Row


class DataFrame(Protocol):
    """What is used of a pandas DataFrame, so that pandas need not be imported."""

    def to_dict(self, orient: str) -> list[dict[str, object]]: ...


Data: TypeAlias = (
    str | os.PathLike[str] | DataFile | Iterable[Row] | Mapping[str, Sequence[object]] | DataFrame
)
"""A file's path, a `DataFile`, a list of rows, a `Dataset`, a dict of columns or a DataFrame."""


def read_labelled_rows(data: Data, task: Task) -> list[Row]:
    return list(stream_labelled_rows(data, task))


def stream_labelled_rows(data: Data, task: Task) -> Iterator[Row]:
    return stream_rows(data, task.needs)


class ClassName(str):
    """The name of a `datasets.ClassLabel` value, which keeps its number."""

    number: int


def read_rows(data: Any, wanted: Sequence[str] = ()) -> list[Row]:
    return list(stream_rows(data, wanted))


def stream_rows(data: Any, wanted: Sequence[str] = ()) -> Iterator[Row]:
    """Rows one at a time. `wanted` columns help to find a table's header."""
    if isinstance(data, DataFile):
        data = data.path
    if isinstance(data, str | os.PathLike):
        yield from _file(Path(data), wanted)
        return
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        if twice := [*data.columns[data.columns.duplicated()]]:
            raise SoftpromptError(
                f"The data has two columns named {format_list(twice)}. Rename one."
            )
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        found = (
            f"a dict with the keys {format_list(data)}"
            if isinstance(data, Mapping)
            else short_repr(data)
        )
        advice = " Put one row in a list, pass a dict of columns to DataFrame, or choose a split."
        raise SoftpromptError(
            "Expected a list of rows, a Dataset, a DataFrame or a file's path, but found "
            f"{found}.{advice if isinstance(data, Mapping) else ''}"
        )
    features = getattr(data, "features", None)
    features = features if isinstance(features, Mapping) else {}  # A lone column has none.
    classes = {name: kind.names for name, kind in features.items() if hasattr(kind, "int2str")}
    for number, row in enumerate(data, 1):
        _check_row(row, f"Row {number}")
        yield _name_classes(row, classes) if classes else row


def _check_row(row: object, place: str) -> None:
    if not isinstance(row, Mapping | str):
        raise SoftpromptError(f"{place}: expected a dict or a string, but found {short_repr(row)}.")


def _name_classes(row: Mapping[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    named = dict(row)
    for column, names in classes.items():
        if row.get(column) is not None and 0 <= (number := int(row[column])) < len(names):
            named[column] = ClassName(names[number])
            named[column].number = number
    return named


def _file(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".parquet": _parquet}
    suffix = path.suffix.lower()
    try:
        if suffix in (".csv", ".tsv"):
            yield from read_table(path, wanted)
        elif suffix in (".xlsx", ".xlsm"):
            yield from read_workbook(path, wanted)
        elif suffix in readers:
            yield from (row for row in readers[suffix](path) if not _is_blank(row))
        else:
            raise SoftpromptError(
                f"Expected a .csv, .tsv, .json, .jsonl, .parquet or .xlsx file, but found "
                f"{short_repr(str(path))}. Save it as one of those. A text itself goes in a list."
            )
    except OSError as error:
        raise SoftpromptError(
            f"Can't read {path}: {error.strerror or first_line(error)}."
        ) from error
    except UnicodeDecodeError:
        raise SoftpromptError(
            f"{path} is not UTF-8 text. Save it with the UTF-8 encoding."
        ) from None


def _is_blank(row: Row) -> bool:
    """What a table's empty row becomes in JSON or Parquet. A lone null may be a missing text."""
    return (
        not isinstance(row, str) and len(row) > 1 and all(value is None for value in row.values())
    )


def _json_lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                place = f"{path}, line {number}"
                yield _located(_parse(line, place), place)


def _json(path: Path) -> Iterator[Row]:
    text = path.read_text(encoding="utf-8-sig")
    if not text.lstrip().startswith("["):
        # `datasets` and pandas write JSON Lines under this suffix too.
        yield from _json_lines(path)
        return
    for number, row in enumerate(_parse(text, str(path)), 1):
        yield _located(row, f"{path}, row {number}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SoftpromptError(
            f"{place}: not valid JSON ({error}). Expected one object on each line or, in a .json "
            "file, a list of objects."
        ) from None


def _located(row: Any, place: str) -> Row:
    _check_row(row, place)
    if isinstance(row, dict) and row and all(isinstance(v, dict | list) for v in row.values()):
        raise SoftpromptError(
            f"{place}: expected a row, but {format_list(row)} each hold a whole column or table. "
            "Save a list of rows, as pandas does with orient='records'."
        )
    return with_location(row, place)


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # Slow to import, and rarely needed.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            # `datasets` stores a `ClassLabel` as its number, and the names in the file's notes.
            notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = notes.get("info", {}).get("features", {}).items()
            classes = {n: f["names"] for n, f in features if "_type" in f and "names" in f}
            for number, row in enumerate(rows, 1):
                yield with_location(_name_classes(row, classes), f"{path}, row {number}")
    except (pyarrow.ArrowException, ValueError) as error:
        raise SoftpromptError(f"{path} is not a Parquet file: {first_line(error)}") from error
