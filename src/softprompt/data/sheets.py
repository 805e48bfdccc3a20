"""Read an Excel workbook as its cells are shown, so that it gives what its CSV would."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.data.data_file import DataFile, option_hint
from softprompt.data.headers import (
    DEFAULT_COLUMNS,
    SAMPLE_LINES,
    Header,
    Line,
    count_named,
    find_header,
    rows_under_header,
)
from softprompt.errors import SoftpromptError, first_line, format_list
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell

_ZERO_PADDED_FORMAT = re.compile(r"0+(\.0+)?")


def read_workbook(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of the named sheet, or of the one whose header has the most wanted columns."""
    with ExitStack() as stack:
        book = _open(file, stack, formula_results=False)
        headers = {}
        for title in _candidate_sheets(file, book):
            sample = list(islice(_lines(file, book, title, stack), SAMPLE_LINES))
            if sample:
                headers[title] = find_header(file, sample, wanted)
        if headers:
            title = _choose_sheet(file, headers, wanted)
            yield from rows_under_header(file, _lines(file, book, title, stack), headers[title])


def _candidate_sheets(file: DataFile, book: "Workbook") -> list[str]:
    if file.sheet is None:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    titles = [sheet.title for sheet in book.worksheets]
    if file.sheet not in titles:
        raise SoftpromptError(f"{file} has no sheet {file.sheet!r}, only {format_list(titles)}.")
    return [file.sheet]


def _choose_sheet(file: DataFile, headers: dict[str, Header], wanted: Sequence[str]) -> str:
    expected = wanted or DEFAULT_COLUMNS
    counts = {title: count_named(header.names, expected) for title, header in headers.items()}
    best = [title for title, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise SoftpromptError(
            f"{file} has several sheets that could be the data: {format_list(best)}. "
            f"Name one, as in {option_hint('sheet', best[0])}."
        )
    return best[0]


def _open(file: DataFile, stack: ExitStack, formula_results: bool) -> "Workbook":
    import openpyxl  # Slow to import, and rarely needed.

    stream = stack.enter_context(Path(file.path).open("rb"))  # noqa: SIM115
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles, which don't matter here.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=formula_results)
    except Exception as error:  # A damaged archive can fail in any of its parsers.
        raise _damaged(file, error) from error
    stack.enter_context(closing(book))
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state them wrongly, and rows would be lost.
    return book


def _numbered_rows(
    file: DataFile, book: "Workbook", title: str
) -> Iterator[tuple[int, Sequence["ReadOnlyCell"]]]:
    try:
        yield from enumerate(book[title].rows, 1)
    except Exception as error:
        raise _damaged(file, error) from error


def _lines(file: DataFile, book: "Workbook", title: str, stack: ExitStack) -> Iterator[Line]:
    """A sheet's rows that aren't blank, with each formula's saved result in its place."""
    result_rows = None
    for number, cells in _numbered_rows(file, book, title):
        if any(cell.data_type == "f" for cell in cells):
            # openpyxl gives formulas or their results, never both, so the file is opened again.
            if result_rows is None:
                result_rows = _numbered_rows(file, _open(file, stack, formula_results=True), title)
            results = next(row for row_number, row in result_rows if row_number == number)
            _check_results(file, cells, results)
            cells = results
        line = Line(number, [_displayed_text(cell) for cell in cells])
        if line.width:
            yield Line(number, line.cells[: line.width])


def _check_results(
    file: DataFile, cells: Sequence["ReadOnlyCell"], results: Sequence["ReadOnlyCell"]
) -> None:
    for cell, result in zip(cells, results, strict=True):
        if cell.data_type == "f" and result.value is None and result.data_type == "n":
            raise SoftpromptError(
                f"{file}, cell {cell.coordinate}: a formula has no saved result. "
                "Open the file in a spreadsheet and save it again."
            )


def _displayed_text(cell: "ReadOnlyCell") -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    # A spreadsheet may hold 007 or 1.0 as a number, with the zeros in its format.
    if isinstance(value, int | float) and _ZERO_PADDED_FORMAT.fullmatch(cell.number_format):
        width = len(cell.number_format)
        decimals = len(cell.number_format.partition(".")[2])
        text = f"{value:0{width}.{decimals}f}"
        return text if float(text) == value else str(value)
    return str(value).replace("_x000D_", "\r")  # Excel's escape for a carriage return.


def _damaged(file: DataFile, error: Exception) -> SoftpromptError:
    return SoftpromptError(
        f"{file} is damaged, locked by a password or not an Excel workbook ({first_line(error)}). "
        "Save it again as .xlsx or .csv."
    )
