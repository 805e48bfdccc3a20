"""Read an Excel workbook as its cells are shown, so that it gives what its CSV would."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from softprompt.data.headers import SAMPLE_ROWS, Line, best_header, filled, under_header
from softprompt.errors import SoftpromptError, first_line, format_list
from softprompt.tasks.rows import Row


def read_workbook(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """The rows of the one sheet whose header has the most `wanted` columns."""
    with ExitStack() as stack:
        sheets = _open(path, stack, values=False)
        found = {
            index: best_header(sample, wanted)
            for index, sheet in enumerate(sheets)
            if sheet.sheet_state == "visible"
            and (sample := list(islice(_lines(path, sheets, index, stack), SAMPLE_ROWS)))
        }
        most = max((header.rank[0] for header in found.values()), default=0)
        best = [index for index, header in found.items() if header.rank[0] == most]
        if best[1:]:
            raise SoftpromptError(
                f"{path} has several sheets that could be the data: "
                f"{format_list(sheets[index].title for index in best)}. Hide or remove all but one."
            )
        for index in best:
            yield from under_header(path, "row", _lines(path, sheets, index, stack), found[index])


def _open(path: Path, stack: ExitStack, values: bool) -> list[Any]:
    import openpyxl  # Slow to import, and rarely needed.

    file = stack.enter_context(path.open("rb"))
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles, which don't matter here.
            book = openpyxl.load_workbook(file, read_only=True, data_only=values)
    except Exception as error:  # A damaged archive can fail in any of its parsers.
        raise _damaged(path, error) from error
    for sheet in stack.enter_context(closing(book)).worksheets:
        sheet.reset_dimensions()  # Some writers state them wrongly, and rows would be lost.
    return book.worksheets


def _rows(path: Path, sheet: Any) -> Iterator[tuple[int, Any]]:
    try:
        yield from enumerate(sheet.rows, 1)
    except Exception as error:
        raise _damaged(path, error) from error


def _lines(path: Path, sheets: list[Any], index: int, stack: ExitStack) -> Iterator[Line]:
    results = None
    for number, cells in _rows(path, sheets[index]):
        if formulas := [n for n, cell in enumerate(cells) if cell.data_type == "f"]:
            # openpyxl gives formulas or their results, and never both.
            results = results or _rows(path, _open(path, stack, values=True)[index])
            computed = next(own for at, own in results if at == number)
            for n in formulas:
                if computed[n].value is None and computed[n].data_type == "n":
                    raise SoftpromptError(
                        f"{path}, cell {cells[n].coordinate}: a formula has no saved result. "
                        "Open the file in a spreadsheet and save it again."
                    )
            cells = computed
        if filled(texts := [*map(_shown, cells)]):
            yield number, texts[: filled(texts)]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    # A spreadsheet may hold 007 or 1.0 as a number, with the zeros in its format.
    if isinstance(value, int | float) and re.fullmatch(r"0+(\.0+)?", style := cell.number_format):
        text = f"{value:0{len(style)}.{len(style.partition('.')[2])}f}"
        return text if float(text) == value else str(value)
    return "" if value is None else str(value).replace("_x000D_", "\r")  # Excel's own escape.


def _damaged(path: Path, error: Exception) -> SoftpromptError:
    return SoftpromptError(
        f"{path} is damaged, locked by a password or not an Excel workbook ({first_line(error)}). "
        "Save it again as .xlsx or .csv."
    )
