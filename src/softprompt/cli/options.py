"""Options that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from softprompt.data.data_file import DataFile

DATA = "a CSV, TSV, JSON, JSON Lines, Parquet or Excel file"
PROMPT = "a prompt file or a Hub id"
TEMPLATE = r"text with {column} fields; \n is a new line"
METHODS = ["prefix", "prompt", "p-tuning"]
NAMED = "default: the one that the prompt names"


def typed_text(text: str) -> str:
    return text.replace(r"\n", "\n")


def file_path(text: str) -> Path:
    if text.endswith("/"):
        raise ArgumentTypeError(f"expected a file, but {text} names a folder")
    return Path(text)


def add_backbone_options(command: ArgumentParser, model: str = NAMED, **how: Any) -> None:
    add = command.add_argument_group("backbone").add_argument
    add("--model", metavar="NAME", help=model, **how)
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--device", help="cpu, cuda, ... (default: a GPU if there is one)")


def add_template_option(command: ArgumentParser) -> None:
    usual = "default: built from the columns"
    command.add_argument(
        "--template", type=typed_text, metavar="TEXT", help=f"{TEMPLATE} ({usual})"
    )


def add_task_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--target", metavar="COLUMN", help="the answers (default: label, target or the last)")
    answers = command.add_mutually_exclusive_group().add_argument
    answers("--labels", nargs="+", metavar="NAME[=WORD]", help="default: found in the data")
    answers("--generate", action="store_true", help="treat the answers as free text, not labels")
    answers("--choices", nargs="+", metavar="COLUMN", help="where each row has its own options")
    answers("--scale", nargs=2, metavar="NUMBER=WORD", help="predict a number between these")
    add(
        "--instruction",
        type=typed_text,
        metavar="TEXT",
        help="comes before any demonstrations and the template",
    )
    add("--chat", action="store_true", help="use the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--seed", type=int, default=0, metavar="N")


def add_demonstration_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--shots", type=int, default=0, metavar="N", help="show N rows of the data before each row")
    add("--nearest", action="store_true", help="show the N most like it; this saves all the rows")


def add_inference_options(command: ArgumentParser) -> None:
    add_backbone_options(command)
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=DATA)
    add_data_options(command)
    add("--num-beams", type=int, metavar="N", help="default: the task's own")
    add("--max-new-tokens", type=int, metavar="N", help="default: the task's own")


def add_data_options(command: ArgumentParser) -> None:
    """Add the options that say how to read the command's data files."""
    add = command.add_argument_group("reading data").add_argument
    add("--columns", nargs="+", metavar="NAME", help="name the columns of a table with no header")
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--json-key", metavar="KEY", help="where a JSON object holds its list of rows")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--split", metavar="NAME", help="the split of a `datasets` folder or Hub name")
    add("--subset", metavar="NAME", help="the configuration of a data set that has several")
    add(
        "--unlabelled",
        nargs="+",
        default=[],
        metavar="VALUE",
        help="rows with these answers are left out of training and scoring",
    )


def data_file(arguments: Namespace, path: Path | None = None) -> DataFile:
    """Return `--data`, or another of the command's files, with the options for reading it."""
    return DataFile(
        path or arguments.data,
        columns=arguments.columns,
        encoding=arguments.encoding,
        json_key=arguments.json_key,
        sheet=arguments.sheet,
        split=arguments.split,
        subset=arguments.subset,
        unlabelled=arguments.unlabelled,
    )
