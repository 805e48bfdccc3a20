"""Options that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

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
    add("--num-beams", type=int, metavar="N", help="default: the task's own")
    add("--max-new-tokens", type=int, metavar="N", help="default: the task's own")
