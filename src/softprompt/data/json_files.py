"""Read JSON and JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from softprompt.data.data_file import DataFile, open_text, option_hint
from softprompt.data.objects import rows_from_columns
from softprompt.data.records import is_blank, is_conversation, require_row, with_location
from softprompt.data.squad import is_squad_article, read_squad_articles
from softprompt.errors import SoftpromptError, error_context, format_list, short_repr
from softprompt.tasks.rows import Row, find_column

_MAX_KEY_DEPTH = 4


def read_json_lines(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the row on each line that isn't blank."""
    with open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            location = f"{file}, line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(location, error) from None
            row = require_row(value, location)
            if not is_blank(row):
                yield with_location(row, location)


def read_json(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a JSON list, or of the list or columns that a JSON object holds."""
    with open_text(file) as stream:
        text = stream.read().strip()
    try:
        document, end = json.JSONDecoder().raw_decode(text or "[]")
    except (ValueError, RecursionError) as error:
        raise _invalid(str(file), error) from None
    if end < len(text):
        # `datasets` and pandas write JSON Lines under this suffix too.
        yield from read_json_lines(file, wanted)
        return
    if isinstance(document, dict):
        with error_context(str(file)):
            document = _rows_in_object(document, file.json_key, wanted)
    elif not isinstance(document, list):
        document = [document]
    if any(map(is_squad_article, document)):
        yield from read_squad_articles(file, document)
        return
    for number, value in enumerate(document, 1):
        location = f"{file}, row {number}"
        row = require_row(value, location)
        if not is_blank(row):
            yield with_location(row, location)


def _rows_in_object(document: dict[str, Any], key: str | None, wanted: Sequence[str]) -> list[Any]:
    lists = _lists_by_key(document)
    if key is not None:
        if key not in lists:
            raise SoftpromptError(
                f"expected a list under the key {short_repr(key)}, but the keys that hold lists "
                f"are {format_list(lists)}."
            )
        return lists[key]

    columns = [find_column(document, column) for column in wanted]
    if any(column is not None and isinstance(document[column], str) for column in columns):
        return [document]  # JSON Lines, with a single line.
    if any(is_conversation(document.get(key)) for key in ("messages", "conversations")):
        return [document]

    pandas_rows = _pandas_rows(document)
    if pandas_rows is not None:
        return pandas_rows

    row_keys = [name for name, values in lists.items() if values and isinstance(values[0], dict)]
    if len(row_keys) > 1:
        raise SoftpromptError(
            f"the rows could be under any of the keys {format_list(row_keys)}. Name one, as in "
            f"{option_hint('json_key', row_keys[0])}."
        )
    if row_keys:
        return lists[row_keys[0]]

    if not document:
        return []
    if {"columns", "data"} <= document.keys() or all(
        isinstance(value, dict) for value in document.values()
    ):
        raise SoftpromptError(
            f"expected a list of rows, but found an object with the keys {format_list(document)}. "
            "Save a list of rows, as pandas does with orient='records'."
        )
    if all(isinstance(value, list) for value in document.values()):
        return rows_from_columns(document)
    return [document]


def _pandas_rows(document: dict[str, Any]) -> list[Any] | None:
    """The rows of what `DataFrame.to_json` writes, or None if that isn't plainly what this is."""
    match document:
        case {"schema": {"fields": list()}, "data": list(rows)}:  # orient="table"
            return rows
        case {"columns": list(names), "data": list(lines)}:  # orient="split"
            if all(isinstance(line, list) and len(line) == len(names) for line in lines):
                return [dict(zip(map(str, names), line, strict=True)) for line in lines]
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return None

    def are_row_numbers(keys: Iterable[str]) -> bool:
        return all(key.isdecimal() for key in keys)

    first, *others = document.values()
    if are_row_numbers(document) and not are_row_numbers(first):  # orient="index"
        return [first, *others]
    names_columns = not are_row_numbers(document) and are_row_numbers(first)
    if names_columns and all(other.keys() == first.keys() for other in others):  # The default.
        return [{name: cells[index] for name, cells in document.items()} for index in first]
    return None


def _lists_by_key(document: dict[str, Any], depth: int = 1) -> dict[str, list[Any]]:
    """Each list in the object. The key of one in an inner object is dotted: `result.items`."""
    lists = {}
    for key, value in document.items():
        if isinstance(value, list):
            lists[key] = value
        elif isinstance(value, dict) and depth < _MAX_KEY_DEPTH:
            for inner_key, values in _lists_by_key(value, depth + 1).items():
                lists[f"{key}.{inner_key}"] = values
    return lists


def _invalid(location: str, error: Exception) -> SoftpromptError:
    return SoftpromptError(
        f"{location}: not valid JSON ({error}). Expected one object on each line or, in a .json "
        "file, a list of objects."
    )
