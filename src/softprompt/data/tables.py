"""Read CSV and TSV as people save them. Every cell stays the text that it was."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from softprompt.data.data_file import DataFile, format_suffix, open_text
from softprompt.data.headers import (
    SAMPLE_LINES,
    Header,
    Line,
    count_named,
    find_header,
    rows_under_header,
)
from softprompt.errors import SoftpromptError
from softprompt.tasks.rows import Row

_MAX_CELL_LENGTH = 2**30


@dataclass(frozen=True)
class Dialect:
    """How a table's lines are split into cells."""

    separator: str
    quoted: bool
    """Whether quotation marks enclose cells. If not, they are text."""
    skip_spaces: bool = False
    """Whether the spaces after a separator belong to it. If not, they are text."""


def read_table(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a table whose cells are parted by commas, tabs, semicolons or bars."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    dialect = _choose_separator(file, wanted)
    if dialect.separator == "\t":
        dialect = replace(dialect, quoted=_is_validly_quoted(file))
    sample = _sample(file, replace(dialect, skip_spaces=True))
    if not sample:
        return
    header = find_header(file, sample, wanted)
    if _has_spaced_separators(file, dialect, header):
        dialect = replace(dialect, skip_spaces=True)
    yield from rows_under_header(file, _lines(file, dialect), header, dialect.separator)


def _choose_separator(file: DataFile, wanted: Sequence[str]) -> Dialect:
    """The separator that gives the most wanted columns, and then the most regular table."""

    def fit(dialect: Dialect) -> tuple[int, int]:
        sample = _sample(file, replace(dialect, skip_spaces=True))
        if not sample:
            return 0, 0
        names = find_header(file, sample, wanted).names
        lengths = Counter(len(line.cells) for line in sample)
        regular_lines = lengths[len(names)]
        # Any separator makes one column, and a few lines of prose hold any separator.
        if not file.columns and (len(names) == 1 or regular_lines < max(lengths.values())):
            regular_lines = 0
        return count_named(names, wanted), regular_lines

    # A tie goes to the first, which is the one that the suffix suggests.
    separators = ",\t;|" if format_suffix(file) == ".csv" else "\t,;|"
    if file.columns and len(file.columns) == 1:
        # Any separator that the file lacks would fit, and join its columns into one.
        separators = separators[0]
    return max((Dialect(separator, quoted=separator != "\t") for separator in separators), key=fit)


def _has_spaced_separators(file: DataFile, dialect: Dialect, header: Header) -> bool:
    """Whether the table was typed as `a, b`, going by its header or else by all of its rows."""
    row_cells = []
    for line in _sample(file, dialect):
        cells = [cell for cell in line.cells[1:] if cell]
        if line.number == header.number and cells and all(cell[0] == " " for cell in cells):
            return True
        if line.number > header.number:
            row_cells += cells
    # More than one space is an indent, as in a column of code.
    return bool(row_cells) and all(cell[0] == " " and cell[1:2] != " " for cell in row_cells)


def _is_validly_quoted(file: DataFile) -> bool:
    """Many TSV files never quote, and a quotation mark in them is text."""
    first_doubtful = None
    try:
        for line in _lines(file, Dialect("\t", quoted=True)):
            if first_doubtful is None and any("\t" in cell and "\n" in cell for cell in line.cells):
                first_doubtful = line.number
    except SoftpromptError:
        return False
    if first_doubtful is not None:
        raise SoftpromptError(
            f"{file}, line {first_doubtful}: quotation marks enclose tabs and line breaks, which "
            "could be one cell or several rows. Remove the marks, or save the data as CSV."
        )
    return True


def _sample(file: DataFile, dialect: Dialect) -> list[Line]:
    """The first lines, read leniently, since the dialect may be the wrong one."""
    return list(islice(_lines(file, dialect, strict=False), SAMPLE_LINES))


def _lines(file: DataFile, dialect: Dialect, strict: bool = True) -> Iterator[Line]:
    """The rows that aren't blank, each with the number of its first line."""
    last_text = ""

    def texts() -> Iterator[str]:
        nonlocal last_text
        for text in stream:
            last_text = text
            yield text

    with open_text(file) as stream:
        reader = csv.reader(
            texts(),
            delimiter=dialect.separator,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            skipinitialspace=dialect.skip_spaces,
            strict=strict,
        )
        number = 1
        try:
            for cells in reader:
                line = Line(number, cells)
                # In a table of one column, `""` is a row with an empty text.
                if line.width or last_text.strip() == '""':
                    yield line
                number = reader.line_num + 1
        except csv.Error as error:
            raise SoftpromptError(
                f"{file}, line {number}: a quotation mark is out of place ({error}). "
                "Quote the whole cell, and double any marks inside it."
            ) from None
