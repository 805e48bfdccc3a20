"""Rows from whatever the user holds. To read another format, add its reader to `READERS`."""

import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from softprompt.data.arrow import read_hub_dataset, read_parquet, read_saved_dataset
from softprompt.data.conll import looks_like_conll, read_conll
from softprompt.data.data_file import DataFile, format_suffix, option_hint
from softprompt.data.json_files import read_json, read_json_lines
from softprompt.data.objects import read_object
from softprompt.data.records import Unlabelled
from softprompt.data.sheets import read_workbook
from softprompt.data.tables import read_table
from softprompt.errors import SoftpromptError, SoftpromptWarning, first_line, short_repr
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, find_cell, normalize_label


class DataFrame(Protocol):
    """What is used of a pandas DataFrame, so that pandas need not be imported."""

    def to_dict(self, orient: str) -> list[dict[str, object]]: ...


type Data = (
    str | os.PathLike[str] | DataFile | Iterable[Row] | Mapping[str, Sequence[object]] | DataFrame
)
"""A file's path, a `DataFile`, a list of rows, a `Dataset`, a dict of columns or a DataFrame."""

type Reader = Callable[[DataFile, Sequence[str]], Iterator[Row]]
"""Takes a file and the columns that are wanted of it, and yields rows with their locations."""

READERS: dict[str, Reader] = {
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_table,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".conll": read_conll,
    ".conllu": read_conll,
    ".bio": read_conll,
    ".iob": read_conll,
    ".iob2": read_conll,
}
_HUB_NAME = re.compile(r"([\w-]+/)?[\w-][\w.-]*")


def takes_names_from_a_row(file: DataFile) -> bool:
    """Whether the columns' names come from a table's row, which might be data and no header."""
    is_table = READERS.get(format_suffix(file)) in (read_table, read_workbook)
    return is_table and not file.columns


def read_rows(data: Data, wanted: Sequence[str] = ()) -> list[Row]:
    """Return all of the rows. The arguments are those of `stream_rows`."""
    return list(stream_rows(data, wanted))


def stream_rows(data: Data, wanted: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows one at a time.

    Args:
        data: A file's path, a `DataFile`, or an object that holds rows.
        wanted: Columns that the caller will need. They tell a table's header from a title.
    """
    if isinstance(data, str | os.PathLike):
        data = DataFile(data)
    if isinstance(data, DataFile):
        return _read_file(data, wanted)
    return read_object(data)


def read_labelled_rows(data: Data, task: Task) -> list[Row]:
    """Return the rows to train or score `task` on: all but those marked as unlabelled."""
    return list(stream_labelled_rows(data, task))


def stream_labelled_rows(data: Data, task: Task) -> Iterator[Row]:
    """Yield the rows of `read_labelled_rows` one at a time."""
    markers = data.unlabelled if isinstance(data, DataFile) else ()
    rows = drop_unlabelled(stream_rows(data, task.needs), task.target, markers)
    return map(task.answers.as_labelled, rows)


def drop_unlabelled(
    rows: Iterable[Row], target: str, markers: Sequence[str | int] = ()
) -> Iterator[Row]:
    """Yield the rows that have an answer, and then warn of how many had none.

    A row has none if its `target` is a `ClassLabel` of -1, or one of the user's `markers`.
    """
    normalized_markers = {normalize_label(marker) for marker in markers}
    dropped = 0
    for row in rows:
        if _is_unlabelled(row, target, normalized_markers):
            dropped += 1
        else:
            yield row
    if dropped:
        noun = "row" if dropped == 1 else "rows"
        warnings.warn(
            f"Left out {dropped:,} unlabelled {noun}, with no answer in {target!r}.",
            SoftpromptWarning,
            stacklevel=2,
        )


def _is_unlabelled(row: Row, target: str, markers: set[str]) -> bool:
    value = find_cell(row, target)
    if isinstance(value, Unlabelled):
        return True
    if not markers:
        return False
    return normalize_label("" if value is None else value) in markers


def _read_file(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    try:
        yield from _choose_reader(file)(file, wanted)
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise SoftpromptError(f"Can't read {_short_path(file)}: {reason}.") from error
    except (EOFError, zlib.error) as error:
        raise SoftpromptError(f"{file} is a damaged gzip file: {first_line(error)}.") from error
    except UnicodeError:
        raise SoftpromptError(
            f"{file} is not {file.encoding or 'UTF-8'} text. Save it as UTF-8, or name its "
            f"encoding, as in {option_hint('encoding', 'cp1252')}. Excel on Windows writes cp1252 "
            "for a Western European CSV, and utf-16 for Unicode Text."
        ) from None


def _choose_reader(file: DataFile) -> Reader:
    path = Path(file.path)
    if path.name and path.is_dir():
        return read_saved_dataset
    suffix = format_suffix(file)
    if suffix in (".txt", ".tsv") and looks_like_conll(file):  # As CoNLL-2003's files are named.
        return read_conll
    if suffix in READERS:
        return READERS[suffix]
    advice = "Save it as one of those."
    if not path.exists():
        advice = "There is no such file. In Python, a text itself goes in a list."
        if _HUB_NAME.fullmatch(path.as_posix()):
            # Only a split says that a name is meant, so a stray text is never sent to the Hub.
            if file.split:
                return read_hub_dataset
            advice += f" For a data set on the Hub, add {option_hint('split', 'train')}."
    raise SoftpromptError(
        f"Expected a {', '.join(READERS)} file or a data set's folder, but found "
        f"{short_repr(str(file))}. {advice}"
    )


def _short_path(file: DataFile) -> str:
    """The path for a message. It may be a long text that was passed in place of a list."""
    path = str(file)
    return path if len(path) <= 250 else short_repr(path)
