"""What the kinds of answer that are found in the row's own text have in common."""

from collections.abc import Mapping

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.answers.base import Answers
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.rows import Row, as_python, get_cell, is_blank_cell


class Extracted(Answers):
    """An answer that is read off the tokens of one column.

    Args:
        target: The column that holds the answer.
        extract: The column that holds the text.
    """

    needs_label_vectors = True
    extract: str

    def __init__(self, target: str, extract: str) -> None:
        super().__init__(target)
        self.extract = extract

    def answer_text(self, row: Row) -> str:
        return self.show(self.reference(row), row)

    def demonstration_cells(self, row: Row) -> dict[str, object]:
        raise SoftpromptError(
            "a task with extract= learns from its rows. Leave demonstrations out."
        )

    def text_cell(self, row: Row) -> object:
        """The row's cell in the column that is extracted from."""
        return row if isinstance(row, str) else get_cell(row, self.extract)

    def text(self, row: Row) -> str:
        """The text that offsets index."""
        return self.field_text(self.text_cell(row), self.extract)


def read_items(cell: object) -> list[object]:
    """A cell's list. A blank has no items, and `datasets` may store dicts as a dict of lists."""
    cell = parse_nested(cell)
    if is_blank_cell(cell):
        return []
    if isinstance(cell, list | tuple):
        return [as_python(item) for item in cell]
    if not isinstance(cell, Mapping):
        return [cell]
    columns = {name: as_python(values) for name, values in cell.items()}
    if not all(isinstance(values, list | tuple) for values in columns.values()):
        return [cell]
    if len(set(map(len, columns.values()))) > 1:
        raise SoftpromptError(f"expected lists of one length, but found {short_repr(cell)}.")
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, values, strict=True)) for values in rows]


def read_offset(value: object, name: str) -> int:
    """A number of characters, which a table may have saved as `9.0`."""
    value = as_python(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise SoftpromptError(f"expected a whole number as {name}, but found {short_repr(value)}.")
    return value
