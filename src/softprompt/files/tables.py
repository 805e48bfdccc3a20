"""Read CSV and TSV as people save them. Every cell stays the text that it was."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from softprompt.errors import SoftpromptError, listing
from softprompt.files.records import located
from softprompt.tasks.rows import Row, fold

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 50
LONGEST_NAME = 1000
Line = tuple[int, list[str]]
"""The number and cells of a row that isn't blank."""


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
        separator = max(headers, key=lambda own: headers[own][0])
        # Many TSV files never quote, so a quotation mark in them is text.
        quoted = separator != "\t" or _parses_quoted(path, separator)
        lines = _lines(path, separator, quoted)
        yield from under_header(path, "line", lines, headers[separator][1], separator)


def best_header(sample: Sequence[Line], wanted: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """The rank and number of the line with the most wanted columns, or else the usual width."""
    [(usual, count)] = Counter(len(cells) for _, cells in sample).most_common(1)
    sought, ranked = {*map(fold, wanted)}, []
    for number, cells in sample:
        names = {fold(cell.strip('"')) for cell in cells if len(cell) <= LONGEST_NAME} - {""}
        tabular = len(cells) == usual and len(names) > 1
        ranked.append(((len(sought & names), tabular * count, -number), number))
    return max(ranked)


def under_header(
    path: Path, unit: str, lines: Iterator[Line], first: int, separator: str | None = None
) -> Iterator[Row]:
    """The rows below line `first`. Where no `separator` parts the cells, the last may be absent."""
    lines = (line for line in lines if line[0] >= first)
    header = [name.strip() for name in next(lines, (0, []))[1]]
    if twice := [name for name, n in Counter(map(fold, header)).items() if name and n > 1]:
        raise SoftpromptError(f"{path} has two columns named {listing(twice)}. Rename one.")
    width = filled(header)
    for number, cells in lines:
        place = f"{path}, {unit} {number}"
        if separator and (filled(cells) > len(header) or len(cells) < width):
            raise SoftpromptError(
                f"{place}: expected a cell for each of {listing(header[:width])}, but found "
                f"{len(cells)}. Put quotation marks around text that holds {separator!r}."
            )
        if filled(cells) > width:
            raise SoftpromptError(
                f"{place}: a cell lies past the last named column. Name its column."
            )
        yield located((pair for pair in zip_longest(header, cells, fillvalue="") if pair[0]), place)


def _lines(path: Path, separator: str, quoted: bool, strict: bool = True) -> Iterator[Line]:
    """The rows that aren't blank, each with its first line's number."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(
            file,
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        number = 1
        try:
            for cells in reader:
                if filled(cells):
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            raise SoftpromptError(
                f"{path}, line {number}: a quotation mark is out of place ({error}). "
                "Quote the whole cell, and double any marks inside it."
            ) from None


def _parses_quoted(path: Path, separator: str) -> bool:
    with suppress(SoftpromptError):
        cells = (cell for _, row in _lines(path, separator, quoted=True) for cell in row)
        # A stray mark that another closes lines later would swallow the rows between.
        return not any(separator in cell and "\n" in cell for cell in cells)
    return False


def filled(cells: list[str]) -> int:
    """How many cells there are, up to the last that isn't empty."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
