"""Rows from Python objects: lists, dicts of columns, data sets and data frames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from softprompt.data.records import name_classes, require_row
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.rows import Row, as_python


def read_object(data: object) -> Iterator[Row]:
    """Yield the rows of anything but a file, with plain Python values in their cells."""
    if hasattr(data, "iloc"):
        data = _pandas_rows(data)
    elif isinstance(data, Mapping):
        data = rows_from_columns(data)
    if not isinstance(data, Iterable):
        raise SoftpromptError(
            "Expected a list of rows, a Dataset, a DataFrame or a file's path, but found "
            f"{short_repr(data)}."
        )
    class_names = _class_names(data)
    for number, value in enumerate(data, 1):
        row = require_row(value, f"Row {number}")
        if isinstance(row, str):
            yield row
        elif class_names:
            yield name_classes(_without_arrays(row), class_names)
        else:
            yield _without_arrays(row)


def rows_from_columns(columns: Mapping[str, Any]) -> list[Row]:
    """Turn a dict of columns, such as `Dataset.map(batched=True)` hands over, into rows."""
    lists = {name: as_python(columns[name]) for name in columns}
    if not all(isinstance(column, list | tuple) for column in lists.values()):
        raise SoftpromptError(
            f"Expected rows, but found a dict with the keys {format_list(columns)} that doesn't "
            "hold a list under each. Put one row in a list, or choose a split."
        )
    lengths = {name: len(column) for name, column in lists.items()}
    if len(set(lengths.values())) > 1:
        raise SoftpromptError(
            f"Expected columns of one length, but found the lengths {short_repr(lengths)}. "
            "If this dict is one row, put it in a list."
        )
    return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]


def _pandas_rows(frame: Any) -> list[Row]:
    """The rows of a DataFrame, or the texts of a Series."""
    # pandas reads a blank cell as NaN, where the same file read by path gives an empty text.
    frame = frame.astype(object).where(frame.notna(), "")
    if not hasattr(frame, "columns"):
        return frame.tolist()
    repeated = list(frame.columns[frame.columns.duplicated()])
    if repeated:
        raise SoftpromptError(
            f"The data has two columns named {format_list(repeated)}. Rename one."
        )
    return frame.to_dict("records")


def _class_names(data: object) -> dict[str, Sequence[str]]:
    """The classes of each column that holds a `ClassLabel` of `datasets`, or a list of them."""
    features = getattr(data, "features", None)
    if not isinstance(features, Mapping):
        return {}
    class_names = {}
    for column, feature in features.items():
        item = getattr(feature, "feature", feature)
        if item is not None and hasattr(item, "int2str"):
            class_names[column] = item.names
    return class_names


def _without_arrays(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """The row, with any tensor or NumPy value as the number or list that it holds."""
    if not any(hasattr(value, "tolist") for value in row.values()):
        return row
    return {column: as_python(value) for column, value in row.items()}
