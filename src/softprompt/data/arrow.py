"""Read what `datasets` writes: Parquet files, saved folders and data sets on the Hub."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.data.data_file import DataFile, option_hint
from softprompt.data.objects import read_object
from softprompt.data.records import is_blank, name_classes, with_location
from softprompt.errors import SoftpromptError, first_line, format_list
from softprompt.tasks.rows import Row

if TYPE_CHECKING:  # Both are slow to import, so each reader imports what it needs.
    import datasets
    import pyarrow

_BATCH_ROWS = 1024


def read_parquet(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a Parquet file."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file.path) as parquet:
            class_names = _class_names(parquet.schema_arrow)
            number = 0
            for batch in parquet.iter_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    number += 1
                    if not is_blank(row):
                        yield with_location(name_classes(row, class_names), f"{file}, row {number}")
    except (pyarrow.ArrowException, ValueError) as error:
        raise SoftpromptError(f"{file} is not a Parquet file: {first_line(error)}") from error


def _class_names(schema: "pyarrow.Schema") -> dict[str, Sequence[str]]:
    """`datasets` stores a `ClassLabel` as its number, and the names in the file's metadata."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    class_names = {}
    for column, feature in features.items():
        # A list's feature is written as `{"feature": item}` or, by older releases, as `[item]`.
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if "_type" in item and "names" in item:
            class_names[column] = item["names"]
    return class_names


def read_saved_dataset(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a folder that `save_to_disk` wrote."""
    import datasets

    try:
        dataset = datasets.load_from_disk(str(Path(file.path).resolve()))
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise SoftpromptError(
            f"{file} is a folder, but not a whole one from the save_to_disk of `datasets`. "
            "Name a file in it."
        ) from error
    if isinstance(dataset, Mapping):
        dataset = dataset[_choose_split(file, list(dataset))]
    return _dataset_rows(file, dataset)


def _choose_split(file: DataFile, splits: list[str]) -> str:
    if file.split is None and len(splits) == 1:
        return splits[0]
    if file.split is None or file.split not in splits:
        raise SoftpromptError(
            f"{file} has the splits {format_list(splits)}. Name one of them, as in "
            f"{option_hint('split', next(iter(splits), 'train'))}."
        )
    return file.split


def read_hub_dataset(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of one split of a data set on the Hugging Face Hub."""
    import datasets

    name = Path(file.path).as_posix()
    try:
        dataset = datasets.load_dataset(name, file.subset, split=file.split)
    except Exception as error:  # The network, the Hub and the data set's parser each have theirs.
        reason = " ".join(str(error).split()[:60])
        raise SoftpromptError(
            f"{name} is not a file, and can't be loaded as a data set from the Hub: {reason} "
            "(--split names a split, and --subset a configuration.)"
        ) from error
    return _dataset_rows(file, dataset)


def _dataset_rows(file: DataFile, dataset: "datasets.Dataset") -> Iterator[Row]:
    # A saved format, such as torch's, may hide columns.
    for number, row in enumerate(read_object(dataset.with_format(None)), 1):
        yield with_location(row, f"{file}, row {number}")
