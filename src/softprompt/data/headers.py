"""Find a table's header under any title, and name each row's cells by it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple

from softprompt.data.data_file import DataFile, format_suffix, option_hint
from softprompt.data.records import with_location
from softprompt.data.results import decode_cell, is_prediction_table
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.rows import Row, normalize_name

SAMPLE_LINES = 500
"""How many of a table's first lines are looked at to find its header."""
DEFAULT_COLUMNS = ("text", "label")
_MAX_TITLE_LINES = 20
_MAX_NAME_LENGTH = 1000
_MAX_NAME_WORDS = 5
_TOTAL = re.compile(r"(grand )?totals?:?|sum:", re.IGNORECASE)
_FIGURE = re.compile(r"[-+$£€]?[\d.,' ]*%?")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class Line(NamedTuple):
    """A table's row that isn't blank."""

    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        """How many cells there are, up to the last that isn't empty."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


class Header(NamedTuple):
    """Where a table's rows begin, and what its columns are called."""

    number: int
    """The header's line, or 0 if the names are the user's and every line is a row."""
    names: list[str]
    doubt: str = ""
    """Why this may not be the header after all. Reading stops with it."""


def find_header(file: DataFile, sample: Sequence[Line], wanted: Sequence[str]) -> Header:
    """Return the line that names the wanted columns, or else the first as wide as the table."""
    expected = file.columns or wanted or DEFAULT_COLUMNS
    for index, line in enumerate(sample[:_MAX_TITLE_LINES]):
        if count_named(line.cells, expected) == len(set(map(normalize_name, expected))):
            return Header(line.number, line.cells, _doubt_about_title(sample[:index], line))
    if file.columns:
        return Header(0, list(file.columns))

    [(table_width, _)] = Counter(line.width for line in sample).most_common(1)
    index = next(index for index, line in enumerate(sample) if line.width >= table_width)
    header, rows = sample[index], sample[index + 1 :]
    if count_named(header.cells, wanted):
        return Header(header.number, header.cells)
    doubt = _doubt_about_header(header, rows, wanted)
    if not doubt and len(wanted) == 1 and format_suffix(file) == ".txt":
        doubt = (
            f"doesn't name the column {wanted[0]!r}. If each line is one text, add "
            f"{option_hint('columns', list(wanted))}."
        )
    return Header(header.number, header.cells, doubt)


def count_named(cells: Sequence[str], columns: Sequence[str]) -> int:
    """Return how many of the columns these cells name."""
    names = {normalize_name(cell.strip('"')) for cell in cells if len(cell) <= _MAX_NAME_LENGTH}
    return len(names & set(map(normalize_name, columns)))


def _doubt_about_title(above: Sequence[Line], header: Line) -> str:
    """Lines above a header are skipped if they are narrower, or are few and set apart."""
    as_wide = [line for line in above if line.width >= header.width]
    if not as_wide:
        return ""
    is_set_apart = as_wide[-1].number < header.number - 1
    if is_set_apart and len(as_wide) <= 3:
        return ""
    return (
        "looks like the header, but the lines above it look like rows. Remove them or, if "
        f"{format_list(as_wide[0].cells)} is the header, name the columns as it does."
    )


def _doubt_about_header(header: Line, rows: Sequence[Line], wanted: Sequence[str]) -> str:
    """A line with no name that we know may be a title, or the first row of a headerless table."""
    sign = _sign_of_data(header, rows)
    if sign:
        columns = option_hint("columns", _example_names(header, wanted))
        otherwise = "name the answer's column with --target"
        if wanted:
            otherwise = f"it lacks {format_list(wanted)}"
        return (
            f"looks like a row and not a header, since {sign}. If the table has no header, name "
            f"its columns in order, as in {columns}. If this is its header, {otherwise}."
        )
    if len(rows) >= 2:
        is_set_apart = header.number + 1 < rows[0].number == rows[1].number - 1
        if is_set_apart and not _sign_of_data(rows[0], rows[1:]):
            return "could be a title or the header. Remove it, or else the blank row under it."
    return ""


def _sign_of_data(line: Line, below: Sequence[Line]) -> str:
    """Say what makes a line look like data and not like names, if anything does."""
    for index, cell in enumerate(line.cells):
        name = cell.strip()
        if not name:
            continue
        column = [
            row.cells[index].strip()
            for row in below
            if index < len(row.cells) and row.cells != line.cells
        ]
        if name in column:
            return f"{short_repr(name)} comes again in its column"
        if _NUMBER.fullmatch(name) and any(map(_NUMBER.fullmatch, column)):
            return f"{short_repr(name)} is a number, as others in its column are"
        if len(name.split()) > _MAX_NAME_WORDS or name.endswith(("!", "\u3002")):
            return f"{short_repr(name)} reads as a sentence"
    return ""


def _example_names(line: Line, wanted: Sequence[str]) -> list[str]:
    """Names to suggest for a headerless table, whose longest cell is likely its input."""
    input_name, answer_name = wanted if len(wanted) == 2 else DEFAULT_COLUMNS
    if len(wanted) == 1 and wanted[0] != answer_name:
        input_name = wanted[0]
    cells = line.cells[: line.width]
    names = [f"column{number}" for number in range(1, len(cells) + 1)]
    if len(cells) == 2:
        names = [answer_name, answer_name]
    names[cells.index(max(cells, key=len))] = input_name
    return names


def _is_total(line: Line) -> bool:
    """Whether a line has only a word such as `Total`, and then figures."""
    cells = [cell.strip() for cell in line.cells if cell.strip()]
    if len(cells) < 2:
        return False
    return bool(_TOTAL.fullmatch(cells[0])) and all(map(_FIGURE.fullmatch, cells[1:]))


def rows_under_header(
    file: DataFile, lines: Iterable[Line], header: Header, separator: str | None = None
) -> Iterator[Row]:
    """Yield the rows below the header.

    Args:
        file: The table, for messages.
        lines: All of its lines.
        header: What `find_header` found.
        separator: What parts the cells in a text file. A sheet has none, and its rows may
            leave out their last cells.
    """
    unit = "line" if separator else "row"
    names = [name.strip() for name in header.names]
    if header.doubt:
        raise SoftpromptError(
            f"{file}, {unit} {header.number}: {format_list(names)} {header.doubt}"
        )
    counts = Counter(map(normalize_name, names))
    repeated = [name for name, count in counts.items() if name and count > 1]
    if repeated:
        raise SoftpromptError(f"{file} has two columns named {format_list(repeated)}. Rename one.")

    # Only a table that `predict` wrote has escaped cells. In any other, a leading `'` is text.
    is_escaped = is_prediction_table(names)
    if is_escaped:
        names = [str(decode_cell(name)) for name in names]

    width = Line(header.number, names).width
    for line, next_line in pairwise(chain(lines, [None])):
        if line is None or line.number <= header.number:
            continue
        location = f"{file}, {unit} {line.number}"
        if next_line is None and _is_total(line):
            raise SoftpromptError(
                f"{location}: {format_list(line.cells)} looks like a total under the table. "
                "Remove it or, if it is a row like the others, move it up."
            )
        if separator and (line.width > len(names) or len(line.cells) < width):
            advice = f"Put quotation marks around text that holds {separator!r}."
            if len(line.cells) < width:
                advice = (
                    f"Remove {short_repr(separator.join(line.cells))} if it is a note, and put "
                    "quotation marks around text that holds a line break."
                )
            raise SoftpromptError(
                f"{location}: expected a cell for each of {format_list(names[:width])}, but found "
                f"{len(line.cells)}. {advice}"
            )
        if line.width > width:
            raise SoftpromptError(
                f"{location}: a cell lies past the last named column. Name its column."
            )
        if width > 1 and line.cells == header.names:
            raise SoftpromptError(
                f"{location}: the header comes again, as in joined files. Remove it."
            )
        cells = map(decode_cell, line.cells) if is_escaped else line.cells
        row = {}
        for index, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
            if name:
                row[name] = cell
            elif index < width and cell != "":
                # pandas saves its index so, and `predict` must hand it back with the answers.
                row[f"Unnamed: {index}"] = cell
        yield with_location(row, location)
