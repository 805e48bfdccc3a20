"""The examples read `FOLDER/NAME/SPLIT.jsonl`; docs/benchmarks.md lists each set's fields."""

import argparse
import inspect
import json
import random
from pathlib import Path


def read(folder, name, split, max_rows=None):
    """A split's rows or, with `max_rows`, a fixed random sample of them."""
    with (Path(folder) / name / f"{split}.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return rows if max_rows is None else random.Random(0).sample(rows, min(max_rows, len(rows)))


def command(main):
    """Call `main` with its parameters taken from the command line."""
    parser = argparse.ArgumentParser(description=inspect.getmodule(main).__doc__)
    parser.add_argument("folder", help="a folder of data sets")
    for name, option in list(inspect.signature(main).parameters.items())[1:]:
        parser.add_argument(
            f"--{name}",
            type=type(option.default),
            default=option.default,
            help="default: %(default)s",
        )
    main(**vars(parser.parse_args()))
