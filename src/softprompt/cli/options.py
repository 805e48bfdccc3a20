"""Options that several commands take."""

import json
import os
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from softprompt.data.data_file import DataFile
from softprompt.errors import SoftpromptError

DATA = "a CSV, TSV, JSON, JSON Lines, Parquet, Excel or CoNLL file, or a `datasets` folder or name"
PROMPT = "a prompt file or a Hub id"
TEMPLATE = r"text with {column} fields; \n is a new line"
METHODS = ["prefix", "prompt", "p-tuning"]
KIND_OPTIONS = (
    *("labels", "classify", "generate", "choices", "scale"),
    *("multi_label", "label_separator", "extract"),
)


def typed_text(text: str) -> str:
    r"""Parse an option's text, in which `\n` stands for a new line."""
    return text.replace(r"\n", "\n")


def file_path(text: str) -> Path:
    """Parse the path of a file. `Path` alone would drop the closing slash that marks a folder."""
    if text.endswith(("/", os.sep)):
        raise ArgumentTypeError(f"expected a file, but {text} names a folder")
    return Path(text)


def share(text: str) -> float:
    """Parse a number from 0 to 1."""
    value = float(text)
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"expected a number from 0 to 1, such as 0.9, not {text}")
    return value


def chat_option(text: str) -> tuple[str, object]:
    """Parse `NAME=VALUE`. A value that isn't JSON is text."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"expected NAME=VALUE, such as enable_thinking=false, not {text}")
    # As text, Python's spelling `False` would count as true in a template.
    if value in ("True", "False"):
        value = value.lower()
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def add_backbone_options(
    command: ArgumentParser,
    model_help: str = "default: the one that the prompt names",
    *,
    required: bool = False,
    default: str | None = None,
) -> None:
    """Add the options that say which model to load, and how."""
    add = command.add_argument_group("backbone").add_argument
    add("--model", metavar="NAME", help=model_help, required=required, default=default)
    add("--dtype", choices=["float32", "bfloat16", "float16", "int8"])
    add("--device", help="cpu, cuda, ... (default: a GPU if there is one)")


def add_prompt_output_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--output", type=file_path, required=True, metavar="FILE", help="the prompt file to write"
    )


class _OneTemplate(Action):
    """argparse would keep the last of several, though `compare` takes them all."""

    def __call__(
        self,
        parser: ArgumentParser,
        namespace: Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if namespace.template is not None:
            parser.error("expected one --template. To score several, use `softprompt compare`.")
        namespace.template = values


def add_template_option(command: ArgumentParser) -> None:
    command.add_argument(
        "--template",
        action=_OneTemplate,
        type=typed_text,
        metavar="TEXT",
        help=f"{TEMPLATE} (default: built from the columns)",
    )


def add_task_options(command: ArgumentParser) -> None:
    """Add the options that `guess.infer_task` reads, but for the template."""
    add = command.add_argument
    add("--target", metavar="COLUMN", help="the column of answers (default: found in the data)")
    add_kind = command.add_mutually_exclusive_group().add_argument
    add_kind("--labels", nargs="+", metavar="NAME[=WORD]", help="default: found in the data")
    add_kind("--classify", action="store_true", help="treat every different answer as a label")
    add_kind("--generate", action="store_true", help="treat the answers as free text")
    add_kind("--choices", nargs="+", metavar="COLUMN", help="the columns of each row's options")
    add_kind("--scale", nargs=2, metavar="NUMBER=WORD", help="predict a number between these")
    add(
        "--multi-label",
        action="store_true",
        help="a row has any number of labels: as a list, a 0/1 vector, or 0/1 columns in --labels",
    )
    add("--label-separator", metavar="TEXT", help="parts a cell's labels, as ; does in card;fee")
    add("--extract", metavar="COLUMN", help="find the spans, tags or answer in this column")
    add_answering_options(command)
    add(
        "--instruction",
        type=typed_text,
        metavar="TEXT",
        help="comes before any demonstrations and the template",
    )
    add("--chat", action="store_true", help="use the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add(
        "--chat-option",
        type=chat_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the chat template, such as enable_thinking=false; repeat it; implies --chat",
    )
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="cut rows to N tokens (default: the model's limit)",
    )
    add("--seed", type=int, default=0, metavar="N")


def add_answering_options(command: ArgumentParser) -> None:
    """Add the options of a task that may be changed after its prompt is trained."""
    add = command.add_argument
    add(
        "--threshold",
        type=share,
        metavar="P",
        help="give no label below this probability; with several labels, the cut for each",
    )
    add(
        "--long-texts",
        choices=["keep_start", "keep_end", "windows"],
        help="what is read of a text that is too long; spans and answers always use windows",
    )


def given(arguments: Namespace, names: Sequence[str]) -> list[str]:
    """Return those of the named options that the user gave, as they are typed."""
    typed = []
    for name in names:
        value = getattr(arguments, name)
        option = name.replace("_", "-")
        if name == "label_vectors" and value is False:  # The only option with a --no- form.
            typed.append(f"--no-{option}")
        elif value or (name == "hold_out" and value == 0):
            typed.append(f"--{option}")
    return typed


def check_kind_options(arguments: Namespace) -> None:
    """Refuse options that name two kinds of answer. `--labels` goes with any of the later ones."""
    single = given(arguments, ["classify", "generate", "choices", "scale"])
    several = given(arguments, ["multi_label", "label_separator"])
    kinds = single + several[:1] + given(arguments, ["extract"])
    if len(kinds) > 1:
        raise SoftpromptError(f"{kinds[0]} and {kinds[1]} are two kinds of answer. Leave one out.")


def add_demonstration_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--shots", type=int, default=0, metavar="N", help="show N rows of the data before each row")
    add("--nearest", action="store_true", help="show the N most like it; this saves all the rows")


def add_inference_options(command: ArgumentParser) -> None:
    """Add what `predict` and `evaluate` share: the backbone, the data and decoding."""
    add_backbone_options(command)
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=DATA)
    add("--num-beams", type=int, metavar="N", help="default: as the task was saved")
    add("--max-new-tokens", type=int, metavar="N", help="default: as the task was saved")
    add_answering_options(command)
    add_data_options(command)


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
        action="extend",
        default=[],
        metavar="VALUE",
        help="rows with these answers are left out of training and scoring",
    )


def add_validation_options(command: ArgumentParser, purpose: str) -> None:
    add = command.add_argument
    add("--validation", type=Path, metavar="FILE", help=purpose)
    add("--validation-split", metavar="NAME", help="take those rows from this split of a data set")


def data_file(arguments: Namespace, path: Path | None = None) -> DataFile:
    """Return `--data`, or another of the command's files, with the options for reading it."""
    columns = arguments.columns
    if columns and len(columns) == 1:
        columns = columns[0].split(",")
    return DataFile(
        path or arguments.data,
        columns=columns,
        encoding=arguments.encoding,
        json_key=arguments.json_key,
        sheet=arguments.sheet,
        split=arguments.split,
        subset=arguments.subset,
        unlabelled=arguments.unlabelled,
    )


def validation_file(arguments: Namespace) -> DataFile | None:
    """Return the held-out data that the options name, if they name any."""
    if not (arguments.validation or arguments.validation_split):
        return None
    file = data_file(arguments, arguments.validation)
    # Both checks keep the rows that are trained on from passing for held-out ones.
    if arguments.validation_split:
        if Path(file.path).is_file():
            raise SoftpromptError(
                f"--validation-split names a split of a data set, but {file} is a single file. "
                "Give the held-out rows with --validation alone."
            )
        return replace(file, split=arguments.validation_split)
    if file.path == arguments.data and (file.split or file.json_key or file.sheet):
        raise SoftpromptError(
            f"--validation would read the same part of {file} as --data. Name another split with "
            "--validation-split, or save the held-out rows in another file."
        )
    return file
