"""Find a table's header under any title, and name each row's cells by it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from softprompt.data.records import with_location
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks.rows import Row, normalize_name

SAMPLE_ROWS = 50
LONGEST_NAME = 1000
Line = tuple[int, list[str]]
"""The number and cells of a row that isn't blank."""


class Header(NamedTuple):
    rank: tuple[int, int, int]
    """Higher is likelier: by its wanted columns, the rows of its width, and coming early."""
    number: int
    doubt: str
    """Why it may not be the header after all, if there is a reason."""


def best_header(sample: Sequence[Line], wanted: Sequence[str]) -> Header:
    """The line with the most wanted columns, or else the first of the usual width."""
    [(usual, count)] = Counter(len(cells) for _, cells in sample).most_common(1)
    sought, headers = {*map(normalize_name, wanted)}, []
    for index, (number, cells) in enumerate(sample):
        names = {normalize_name(cell.strip('"')) for cell in cells if len(cell) <= LONGEST_NAME} - {
            ""
        }
        found, tabular, doubt = len(sought & names), len(cells) == usual and len(names) > 1, ""
        if _lies_under_rows(sample[: index + 1]):
            if not sought or found < len(sought):
                continue
            doubt = "looks like the header, but the lines above it look like rows. Remove them"
        elif sought and not found and _stands_apart(sample[index:]):
            doubt = "could be a title or the header. Remove it, or else the blank row under it"
        headers.append(Header((found, tabular * count, -number), number, doubt))
    return max(headers)


def _lies_under_rows(lines: Sequence[Line]) -> bool:
    """Whether the lines before the last are too like a table to be skipped as its title."""
    *earlier, (number, cells) = lines
    alike = [at for at, own in earlier if filled(own) >= filled(cells)]
    return len(alike) > 2 or alike == [number - 2, number - 1]


def _stands_apart(lines: Sequence[Line]) -> bool:
    """Whether a blank row parts the first line from what could be another header and its rows."""
    if len(lines) < 3:
        return False
    (first, _), (second, names), (third, _) = lines[:3]
    recurs = any({*names} & {*cells} - {""} for _, cells in lines[2:])  # As labels do.
    return first + 1 < second == third - 1 and not recurs


def under_header(
    path: Path, unit: str, lines: Iterator[Line], best: Header, separator: str | None = None
) -> Iterator[Row]:
    """The rows below the header. Where no `separator` parts the cells, the last may be absent."""
    lines = (line for line in lines if line[0] >= best.number)
    header = [name.strip() for name in next(lines, (0, []))[1]]
    if best.doubt:
        raise SoftpromptError(f"{path}, {unit} {best.number}: {format_list(header)} {best.doubt}.")
    width = filled(header)
    if twice := [
        name for name, n in Counter(map(normalize_name, header)).items() if name and n > 1
    ]:
        raise SoftpromptError(f"{path} has two columns named {format_list(twice)}. Rename one.")
    for number, cells in lines:
        place = f"{path}, {unit} {number}"
        if separator and (filled(cells) > len(header) or len(cells) < width):
            raise SoftpromptError(
                f"{place}: expected a cell for each of {format_list(header[:width])}, but found "
                f"{len(cells)}. Put quotation marks around text that holds {separator!r}."
            )
        if filled(cells) > width:
            raise SoftpromptError(
                f"{place}: a cell lies past the last named column. Name its column."
            )
        if width > 1 and cells == header:
            raise SoftpromptError(
                f"{place}: the header comes again, as in joined files. Remove it."
            )
        yield with_location(
            (pair for pair in zip_longest(header, cells, fillvalue="") if pair[0]), place
        )


def filled(cells: list[str]) -> int:
    """How many cells there are, up to the last that isn't empty."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
