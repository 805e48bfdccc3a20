"""Read CSV and TSV as people save them. Every cell stays the text that it was."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from softprompt.errors import SoftpromptError, listing
from softprompt.files.records import located
from softprompt.tasks.rows import Row, fold

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 50


def read_table(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """`wanted` are columns that the header should have; they tell it from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    separator, header_line = _find_header(path, {fold(name) for name in wanted})
    # Many TSV files never quote, so a quotation mark in them is text.
    quoted = separator != "\t" or _parses_quoted(path, separator)
    lines = (entry for entry in _lines(path, separator, quoted) if entry[0] >= header_line)
    header = [name.strip() for name in next(lines, (0, []))[1]]
    if twice := [name for name, n in Counter(map(fold, header)).items() if name and n > 1]:
        raise SoftpromptError(f"{path} has two columns named {listing(twice)}. Rename one.")
    width = _width(header)
    for number, cells in lines:
        place = f"{path}, line {number}"
        if _width(cells) > len(header) or len(cells) < width:
            raise SoftpromptError(
                f"{place}: expected a cell for each of {listing(header[:width])}, but found "
                f"{len(cells)}. Put quotation marks around text that holds {separator!r}."
            )
        if any(cell.strip() for cell in cells[width:]):
            raise SoftpromptError(
                f"{place}: a cell lies past the last named column. Name its column."
            )
        yield located(
            ((name, cell) for name, cell in zip(header, cells, strict=False) if name), place
        )


def _lines(
    path: Path, separator: str, quoted: bool, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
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
                if _width(cells):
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


def _width(cells: list[str]) -> int:
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _find_header(path: Path, wanted: set[str]) -> tuple[str, int]:
    """The separator and line that give the most wanted columns, or else the most regular table."""
    candidates = []
    for separator in sorted(
        SEPARATORS, key=lambda s: (s == "\t") != (path.suffix.lower() == ".tsv")
    ):
        sample = list(islice(_lines(path, separator, separator != "\t", strict=False), SAMPLE_ROWS))
        if not sample:
            return separator, 0
        [(usual, count)] = Counter(len(cells) for _, cells in sample).most_common(1)
        for number, cells in sample:
            names = {fold(cell.strip('"')) for cell in cells} - {""}
            tabular = len(cells) == usual and len(names) > 1
            rank = (len(wanted & names), tabular * count, -number)
            candidates.append((rank, separator, number))
    return max(candidates, key=lambda candidate: candidate[0])[1:]
