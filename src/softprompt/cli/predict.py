"""`softprompt predict`: stream a file through the model, a window of rows at a time."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

from tqdm import tqdm

from softprompt.answering import likeliest
from softprompt.cli.common import check_output, decoding, open_prompts
from softprompt.cli.console import is_main, json_line
from softprompt.errors import SoftpromptError, brief, listing
from softprompt.files.atomic import replacing
from softprompt.files.data import stream_rows
from softprompt.files.prompt_file import PromptFile
from softprompt.files.records import places
from softprompt.model import PromptModel
from softprompt.tasks.renderer import each
from softprompt.tasks.task import Row, cell, find_column, fold

WINDOW = 1024


def run(arguments: Namespace) -> None:
    if not is_main():
        return
    paths, output = list(dict.fromkeys(arguments.prompt)), arguments.output
    if output:
        if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".safetensors"):
            raise SoftpromptError(
                f"predict writes JSON Lines, not {output.suffix}. Name a .jsonl file."
            )
        check_output(output, [arguments.data, *paths])
    files = [PromptFile.read(path) for path in paths]
    names = [file.name for file in files]
    stems = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = stems
    if len(set(names)) < len(names):
        raise SoftpromptError(
            f"Two prompt files have one name, among {listing(names)}. Rename one."
        )
    # A row may name its task as it was saved, or by its file.
    spellings = dict(zip([*map(fold, stems + names), *names], names * 3, strict=True))

    rows = stream_rows(arguments.data, [column for file in files for column in file.task.columns])
    window = list(islice(rows, WINDOW))
    if not window:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    model = open_prompts(paths, names, files, arguments)
    with (
        replacing(output) if output else nullcontext(sys.stdout.buffer) as out,
        tqdm(unit=" rows", delay=2) as bar,
    ):
        while window:
            tasks = names * len(window)
            if len(names) > 1:
                tasks = each(lambda row: _task(row, spellings), window, places(window, bar.n + 1))
            for row, answer in zip(window, _answers(model, window, tasks, arguments), strict=True):
                given = {"input": row} if isinstance(row, str) else row
                out.write(json_line({**given, **answer}))
            out.flush()
            bar.update(len(window))
            window = list(islice(rows, WINDOW))


def _task(row: Row, spellings: Mapping[str, str]) -> str:
    choices = listing(dict.fromkeys(spellings.values()))
    if not find_column(row, "task"):
        raise SoftpromptError(f"with several prompts, a `task` column must name one of {choices}.")
    value = cell(row, "task")
    if name := spellings.get(str(value)) or spellings.get(fold(value)):
        return name
    raise SoftpromptError(f"expected one of the tasks {choices}, but found {brief(value)}.")


def _answers(
    model: PromptModel, rows: list[Row], tasks: list[str], arguments: Namespace
) -> list[dict[str, Any]]:
    answers: dict[int, dict[str, Any]] = {}
    labelled = {
        name for name, task in model.tasks.items() if task.labels and arguments.probabilities
    }
    own = [index for index, task in enumerate(tasks) if task in labelled]
    chances = model.predict_proba([rows[i] for i in own], [tasks[i] for i in own])
    for index, row in zip(own, chances, strict=True):
        answers[index] = {"prediction": likeliest(row), "probabilities": row}
    rest = [index for index in range(len(rows)) if index not in answers]
    predictions = model.predict(
        [rows[i] for i in rest], [tasks[i] for i in rest], **decoding(arguments)
    )
    answers |= {i: {"prediction": p} for i, p in zip(rest, predictions, strict=True)}
    return [answers[index] for index in range(len(rows))]
