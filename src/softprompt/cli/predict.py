"""`softprompt predict`: stream a file through the model, a window of rows at a time."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from softprompt.cli import options
from softprompt.cli.common import decoding, open_prompts
from softprompt.cli.console import is_main
from softprompt.data.records import row_locations
from softprompt.data.results import Results
from softprompt.data.sources import stream_rows
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.files import hub
from softprompt.files.atomic import atomic_write, check_output
from softprompt.files.prompt_file import PromptFile
from softprompt.model import PromptModel
from softprompt.tasks import Label
from softprompt.tasks.rows import Row, find_column, get_cell, map_rows, normalize_name
from softprompt.training.distributed import distributed_map, join_processes, run_on_main

WINDOW = 1024


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    several = f"{options.PROMPT}; repeat it for several tasks, and a `task` column names each row's"
    add("--prompt", required=True, action="append", metavar="FILE", help=several)
    add(
        "--output",
        type=options.file_path,
        metavar="FILE",
        help=".jsonl, .csv or .tsv (default: JSON Lines, printed)",
    )
    add("--probabilities", action="store_true", help="add each label's probability")
    options.add_inference_options(command)


def run(arguments: Namespace) -> None:
    sources = list(dict.fromkeys(arguments.prompt))
    paths, output = [*map(hub.locate, sources)], arguments.output
    processes, results = join_processes(), Results(output)
    if output:
        run_on_main(processes, partial(check_output, output, [arguments.data, *paths]))
    files, stems = [*map(PromptFile.read, paths)], [Path(source).stem for source in sources]
    names = _names(files, stems)
    # A row may name its task as it was saved, or by its file.
    spellings = dict(zip([*map(normalize_name, stems + names), *names], names * 3, strict=True))

    rows = stream_rows(arguments.data, [column for file in files for column in file.task.columns])
    size = WINDOW * processes.num_processes
    window = list(islice(rows, size))
    if not window:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    model = open_prompts(dict(zip(names, files, strict=True)), arguments)
    labels = [label for file in files for label in file.task.labels] if results.separator else []
    with (
        atomic_write(output) if output and is_main() else nullcontext(sys.stdout.buffer) as out,
        tqdm(unit=" rows", delay=2, disable=not is_main()) as bar,
    ):
        while window:
            tasks = names * len(window)
            if len(names) > 1:
                tasks = map_rows(lambda row: _task(row, spellings), window, row_locations(window))
            pairs = list(zip(window, tasks, strict=True))
            answers = distributed_map(
                processes, pairs, partial(_answers, model, arguments=arguments)
            )
            if is_main():
                out.write(results.encode([*map(partial(_joined, labels), window, answers)]))
                out.flush()
            bar.update(len(window))
            window = list(islice(rows, size))


def _names(files: list[PromptFile], stems: list[str]) -> list[str]:
    for names in ([file.name for file in files], stems):
        if len(set(names)) == len(names):
            return names
    raise SoftpromptError(
        f"Two prompt files have one name, among {format_list(stems)}. Rename one."
    )


def _joined(labels: list[Label], row: Row, answer: dict[str, Any]) -> dict[str, Any]:
    """The row and its answer. In a table, each of `labels` has a column for its probability."""
    if labels and "probabilities" in answer and answer["probabilities"].keys() <= {*labels}:
        probs = answer.pop("probabilities")
        answer |= {f"probability of {label}": probs.get(label) for label in labels}
    cells = {"input": row} if isinstance(row, str) else dict(row)
    for name in answer:
        if name in cells:  # The input may be an earlier run's output.
            spare = name
            while spare in cells:
                spare = f"earlier {spare}"
            cells[spare] = cells.pop(name)
    return cells | answer


def _task(row: Row, spellings: Mapping[str, str]) -> str:
    choices = format_list(dict.fromkeys(spellings.values()))
    if not find_column(row, "task"):
        raise SoftpromptError(f"with several prompts, a `task` column must name one of {choices}.")
    value = get_cell(row, "task")
    if name := spellings.get(str(value)) or spellings.get(normalize_name(value)):
        return name
    raise SoftpromptError(f"expected one of the tasks {choices}, but found {short_repr(value)}.")


def _answers(
    model: PromptModel, pairs: list[tuple[Row, str]], arguments: Namespace
) -> list[dict[str, Any]]:
    answers = model.answer([row for row, _ in pairs], [t for _, t in pairs], **decoding(arguments))
    return (
        answers if arguments.probabilities else [{"prediction": a["prediction"]} for a in answers]
    )
