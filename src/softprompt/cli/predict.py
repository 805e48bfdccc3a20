"""`softprompt predict`: stream a file through the model, a chunk of rows at a time.

The data is read twice. The first reading checks every row and needs no model. The second answers
the rows, which are printed as they come, or kept in a progress file until the output is whole.
"""

import hashlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from softprompt import __version__
from softprompt.cli import options
from softprompt.cli.common import decoding, open_prompts, suggest_int8, with_answering_options
from softprompt.cli.console import is_main, say
from softprompt.data import results
from softprompt.data.records import row_locations
from softprompt.data.results import PREDICTION_COLUMN, json_line
from softprompt.data.sources import stream_rows
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.files import hub
from softprompt.files.atomic import atomic_write, check_output, lock_output
from softprompt.files.progress import ProgressFile
from softprompt.files.prompt_file import PromptFile
from softprompt.tasks.rows import Row, find_column, get_cell, map_rows, normalize_name

if TYPE_CHECKING:
    from softprompt.model import PromptModel
    from softprompt.training.distributed import Processes

CHUNK_SIZE = 1024
"""The rows that each process answers at once, and so the most that an interruption costs it."""

OutputRow = dict[str, Any]


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--prompt",
        required=True,
        action="append",
        metavar="FILE",
        help=f"{options.PROMPT}; repeat it to ask each row all, or the one that its `task` names",
    )
    add(
        "--output",
        type=options.file_path,
        metavar="FILE",
        help=".jsonl, .csv or .tsv; an interrupted run resumes (default: JSON Lines, printed)",
    )
    add("--probabilities", action="store_true", help="add each label's probability")
    options.add_inference_options(command)


def run(arguments: Namespace) -> None:
    from softprompt.training.distributed import join_processes, run_on_main

    # Joining comes first, so that the others learn of it if this process can't read its files.
    processes = join_processes(arguments.device)
    job = PredictionJob(arguments)
    output = arguments.output
    if output is None:
        for rows in job.answer(processes, job.check_data(processes)):
            if is_main():
                sys.stdout.buffer.write(b"".join(map(json_line, rows)))
                sys.stdout.buffer.flush()
        return
    with ExitStack() as held:
        run_on_main(processes, partial(check_output, output, job.input_paths))
        run_on_main(processes, lambda: held.enter_context(lock_output(output)))
        _predict_to_file(job, processes, output)


def _predict_to_file(job: "PredictionJob", processes: "Processes", output: Path) -> None:
    from softprompt.training.distributed import run_on_main

    digests = job.check_data(processes)
    # Every process gets a copy, to learn where to start. Only the main one touches the file.
    progress = run_on_main(processes, partial(ProgressFile, output, digests))
    if progress.num_chunks < len(digests):
        if progress.num_chunks:
            say(f"Resuming after the {progress.num_chunks * CHUNK_SIZE:,} rows in {progress.path}.")
        try:
            for rows in job.answer(processes, digests, skip=progress.num_chunks):
                run_on_main(processes, partial(progress.append, rows))
        except (KeyboardInterrupt, SoftpromptError):
            if progress.num_chunks:
                say(f"The answers so far are in {progress.path}. Run the command again to resume.")
            raise
    if is_main():
        _write_output(progress, output, job.separator)
        progress.path.unlink()


def _write_output(progress: ProgressFile, output: Path, separator: str | None) -> None:
    with atomic_write(output) as file:
        if separator is None:
            for rows in progress.chunks():
                file.write(b"".join(map(json_line, rows)))
            return
        columns = _all_columns(progress.chunks())
        file.write(results.table_header(columns, separator))
        for rows in progress.chunks():
            file.write(results.table_lines(rows, columns, separator))


def _all_columns(chunks: Iterable[list[OutputRow]]) -> list[str]:
    """Every column that any row has, in the order in which they first appear."""
    columns: dict[str, None] = {}
    for rows in chunks:
        for row in rows:
            columns |= dict.fromkeys(row)
    return list(columns)


class PredictionJob:
    """The prompts, data and options of one `predict` command."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.separator = results.table_separator(arguments.output)
        sources = list(dict.fromkeys(arguments.prompt))
        paths = [hub.locate(source) for source in sources]
        self.input_paths = [arguments.data, *paths]

        files = with_answering_options([PromptFile.read(path) for path in paths], arguments)
        stems = [Path(source).stem for source in sources]
        names = _distinct_names(files, stems)
        self.files = dict(zip(names, files, strict=True))
        # A row may name its task as it was saved or by its file. Later entries take precedence.
        self._names_by_spelling: dict[str, str] = {}
        for spellings in (map(normalize_name, stems), map(normalize_name, names), names):
            self._names_by_spelling.update(zip(spellings, names, strict=True))

        # In a table, each of the prompts' labels has a column for its probability.
        tasks = [file.task for file in files if not file.task.extract]
        self._table_labels = dict.fromkeys(label for task in tasks for label in task.labels)
        self._settings_digest = self._digest_settings(paths)

    def check_data(self, processes: "Processes") -> list[str]:
        """Refuse any row that its task can't answer, and return each chunk's digest."""
        from softprompt.training.distributed import all_gather

        if self.arguments.data.is_fifo():
            raise SoftpromptError(
                f"{self.arguments.data} is a pipe, but the rows are read twice, to check them all "
                "before any is answered. Save them to a file."
            )
        digests = []
        for chunk in self._read_chunks():
            map_rows(self._check_row, chunk, row_locations(chunk))
            digests.append(self._digest(chunk))
        if not digests:
            raise SoftpromptError(f"{self.arguments.data} has no rows.")
        # Each machine reads its own files. If they differed, rows would get other rows' answers.
        main_digests, *others = all_gather(processes, digests)
        for index, other_digests in enumerate(others, 1):
            if other_digests != main_digests:
                raise SoftpromptError(
                    f"Process {index} differs from process 0 in its data, prompts or options. "
                    "Give every machine the same command, files and release of softprompt."
                )
        return digests

    def answer(
        self, processes: "Processes", digests: Sequence[str], skip: int = 0
    ) -> Iterator[Sequence[OutputRow]]:
        """Load the model, and yield each chunk after the first `skip`, with its answers."""
        from softprompt.training.distributed import distributed_map

        model = open_prompts(self.files, self.arguments)
        suggest_int8(model, self.arguments, (len(digests) - skip - 1) * CHUNK_SIZE)
        remaining = islice(self._reread_chunks(digests), skip, None)
        with tqdm(initial=skip * CHUNK_SIZE, unit=" rows", delay=2, disable=not is_main()) as bar:
            for chunks in batched(remaining, processes.num_processes):
                rows = [row for chunk in chunks for row in chunk]
                answers = distributed_map(processes, rows, partial(self._answer_rows, model))
                yield from batched(map(self._output_row, rows, answers), CHUNK_SIZE)
                bar.update(len(rows))

    def _read_chunks(self) -> Iterator[Sequence[Row]]:
        columns = [column for file in self.files.values() for column in file.task.columns]
        return batched(stream_rows(options.data_file(self.arguments), columns), CHUNK_SIZE)

    def _reread_chunks(self, digests: Sequence[str]) -> Iterator[Sequence[Row]]:
        for chunk, digest in zip_longest(self._read_chunks(), digests):
            if chunk is None or self._digest(chunk) != digest:
                raise SoftpromptError(
                    f"{self.arguments.data} changed while it was being read. Run the command again."
                )
            yield chunk

    def _digest_settings(self, prompt_paths: Sequence[Path]) -> bytes:
        """A digest of everything but the rows that decides what is written."""
        settings = {
            "release": __version__,
            "names": list(self.files),
            "prompts": [hashlib.sha256(path.read_bytes()).hexdigest() for path in prompt_paths],
            "model": self.arguments.model,
            "dtype": self.arguments.dtype,
            "decoding": decoding(self.arguments),
            "threshold": self.arguments.threshold,
            "long_texts": self.arguments.long_texts,
            "probabilities": self.arguments.probabilities,
            "separator": self.separator,
        }
        return hashlib.sha256(json_line(settings)).digest()

    def _digest(self, chunk: Sequence[Row]) -> str:
        return hashlib.sha256(self._settings_digest + json_line(chunk)).hexdigest()

    def _check_row(self, row: Row) -> None:
        for name in self._task_names(row):
            self.files[name].task.check_input(row)

    def _task_names(self, row: Row) -> list[str]:
        """The task that the row's `task` column names or, if it has none, every task."""
        if len(self.files) == 1 or not find_column(row, "task"):
            return list(self.files)
        value = get_cell(row, "task")
        for spelling in (str(value), normalize_name(value)):
            if spelling in self._names_by_spelling:
                return [self._names_by_spelling[spelling]]
        raise SoftpromptError(
            f"expected one of the tasks {format_list(self.files)}, but found {short_repr(value)}."
        )

    def _answer_rows(self, model: "PromptModel", rows: list[Row]) -> list[OutputRow]:
        """The columns to add to each row. All of the rows' tasks run together."""
        names_by_row = [self._task_names(row) for row in rows]
        asked_rows = [row for row, names in zip(rows, names_by_row, strict=True) for _ in names]
        asked_names = [name for names in names_by_row for name in names]
        answers = model.answer(asked_rows, asked_names, **decoding(self.arguments))
        if not self.arguments.probabilities:
            answers = [{PREDICTION_COLUMN: answer["prediction"]} for answer in answers]

        remaining = iter(answers)
        outputs = []
        for names in names_by_row:
            if len(names) == 1:
                outputs.append(self._columns_of_one(next(remaining)))
            else:
                outputs.append(self._columns_of_all({name: next(remaining) for name in names}))
        return outputs

    def _columns_of_one(self, answer: OutputRow) -> OutputRow:
        probs = answer.get("probabilities")
        if self.separator and probs is not None and probs.keys() <= self._table_labels.keys():
            del answer["probabilities"]
            for label in self._table_labels:
                answer[f"probability of {label}"] = probs.get(label)
        return answer

    def _columns_of_all(self, answers: dict[str, OutputRow]) -> OutputRow:
        """In JSON each field is an object with a key for each task. A table spreads them out."""
        columns: OutputRow = {}
        for name, answer in answers.items():
            if not self.separator:
                for field, value in answer.items():
                    columns.setdefault(field, {})[name] = value
                continue
            columns[f"{PREDICTION_COLUMN} of {name}"] = answer["prediction"]
            probs = answer.get("probabilities", {})
            if probs.keys() <= self._table_labels.keys():
                for label, probability in probs.items():
                    columns[f"probability of {name}: {label}"] = probability
            else:  # Each row has its own options.
                columns[f"probability of {name}"] = probs
        return columns

    def _output_row(self, row: Row, answer: OutputRow) -> OutputRow:
        """The row's cells, and then its answer."""
        cells = {"input": row} if isinstance(row, str) else dict(row)
        for column in answer:
            if column in cells:  # The input may be an earlier run's output.
                free_name = column
                while free_name in cells:
                    free_name = f"earlier {free_name}"
                cells[free_name] = cells.pop(column)
        return cells | answer


def _distinct_names(files: list[PromptFile], stems: list[str]) -> list[str]:
    """The names that the prompts were saved with or, if two are the same, those of their files."""
    saved_names = [file.name for file in files]
    for names in (saved_names, stems):
        if len(set(names)) == len(names):
            return names
    raise SoftpromptError(
        f"Two prompt files have one name, among {format_list(stems)}. Rename one."
    )
