"""Read CSV and TSV as people save them. Every cell stays the text that it was."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from softprompt.data.headers import SAMPLE_ROWS, Line, best_header, filled, under_header
from softprompt.errors import SoftpromptError
from softprompt.tasks.rows import Row

SEPARATORS = ",\t;|"


def read_table(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """`wanted` are columns that the header should have; they tell it from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    headers = {
        separator: best_header(sample, wanted)
        for separator in dict.fromkeys(usual + SEPARATORS)
        if (sample := list(islice(_lines(path, separator, separator != "\t", False), SAMPLE_ROWS)))
    }
    if headers:
        separator = max(headers, key=lambda own: headers[own].rank)
        lines = _lines(path, separator, separator != "\t" or _quotes_cells(path))
        yield from under_header(path, "line", lines, headers[separator], separator)


def _lines(path: Path, separator: str, quoted: bool, strict: bool = True) -> Iterator[Line]:
    """The rows that aren't blank, each with its first line's number."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        number, text = 1, ""
        reader = csv.reader(
            (text := line for line in file),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        try:
            for cells in reader:
                if filled(cells) or text.strip() == '""':  # A lone column's empty cell.
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise SoftpromptError(
                f"{path}, line {number}: a quotation mark is out of place ({error}). "
                "Quote the whole cell, and double any marks inside it."
            ) from None


def _quotes_cells(path: Path) -> bool:
    """Many TSV files never quote, and a quotation mark in them is text."""
    try:
        spanning = [
            number
            for number, cells in _lines(path, "\t", quoted=True)
            if any("\t" in cell and "\n" in cell for cell in cells)
        ]
    except SoftpromptError:
        return False
    if spanning:
        raise SoftpromptError(
            f"{path}, line {spanning[0]}: quotation marks enclose tabs and line breaks, which "
            "could be one cell or several rows. Remove the marks, or save the data as CSV."
        )
    return True
