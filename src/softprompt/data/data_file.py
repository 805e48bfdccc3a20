"""A file of rows, with what its contents can't say about how to read it."""

import codecs
import gzip
import os
import shlex
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TextIO

from softprompt.errors import SoftpromptError, short_repr


@dataclass(frozen=True)
class DataFile:
    """A path with options for reading it. It is accepted wherever data is.

    A plain path is enough for most files. Use this when an error asks for an option, as in
    `DataFile("reviews.tsv", columns=["text", "label"], encoding="cp1252")`.

    Args:
        path: A file, a folder that `datasets` saved, or the name of a data set on the Hub.
        columns: The names of a table's columns, in order, if it has no header. In a CoNLL
            file, `"_"` stands for a column that isn't read.
        encoding: The encoding of a text file, as `open` names it. The default is UTF-8.
        json_key: The key of a JSON object under which the list of rows is.
        sheet: The name of the workbook's sheet that holds the rows.
        split: The split of a `datasets` folder or name. The Hub is asked only if this is given.
        subset: The configuration of a data set that has several, such as `"mrpc"` for GLUE.
        unlabelled: Answers that mark a row as having none, such as `["-1"]`. Training and
            scoring leave such rows out.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    columns: Sequence[str] | None = None
    encoding: str | None = None
    json_key: str | None = None
    sheet: str | None = None
    split: str | None = None
    subset: str | None = None
    unlabelled: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        for name, value in [("columns", self.columns or ()), ("unlabelled", self.unlabelled)]:
            if not isinstance(value, list | tuple):
                raise SoftpromptError(f"{name} must be a list, but is {short_repr(value)}.")

    def __str__(self) -> str:
        return str(self.path)


def format_suffix(file: DataFile) -> str:
    """Return the suffix that names a file's format: `.csv` for both `a.CSV` and `a.csv.gz`."""
    name = Path(file.path).name.lower()
    return Path(name.removesuffix(".gz")).suffix


def open_text(file: DataFile) -> TextIO:
    """Open a text file, which may be gzipped, with its line endings left as they are."""
    encoding = file.encoding or "utf-8"
    opener = gzip.open if Path(file.path).suffix.lower() == ".gz" else open
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"  # The same, less the byte order mark that Windows writes.
        return opener(file.path, "rt", encoding=encoding, newline="")
    except LookupError:
        raise SoftpromptError(
            f"Expected an encoding such as utf-8, cp1252 or utf-16, but found {encoding!r}."
        ) from None


def option_hint(name: str, value: str | list[str]) -> str:
    """Spell a reading option for a message, both for the command line and for Python."""
    words = [value] if isinstance(value, str) else value
    flag = "--" + name.replace("_", "-")
    return f"{shlex.join([flag, *words])} (in Python, sp.DataFile(path, {name}={value!r}))"
