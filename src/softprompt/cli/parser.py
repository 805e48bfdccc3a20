"""Every command's options."""

from argparse import ArgumentParser, ArgumentTypeError
from functools import partial
from pathlib import Path
from typing import Any

from softprompt import __version__

DATA = "a CSV, TSV, JSON, JSON Lines, Parquet or Excel file"
PROMPT = "a prompt file or a Hub id"
TEMPLATE = r"text with {column} fields; \n is a new line"
METHODS = ["prefix", "prompt", "p-tuning"]
NAMED = "default: the one that the prompt names"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "softprompt", description="Teach a frozen language model a task by learning only a prompt."
    )
    parser.add_argument("--version", action="version", version=f"softprompt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, run, purpose, options in (
        ("train", "train:run", "learn a prompt from a data file", _train),
        ("write", "write:run", "save a hard prompt, with nothing learned", _write),
        ("compare", "compare:run", "score wordings, demonstrations and prompts", _compare),
        ("search", "search:run", "find a template and label words for a few rows", _search),
        ("predict", "predict:run", "answer each row of a file", _predict),
        ("evaluate", "evaluate:run", "score a prompt on rows that hold their answers", _evaluate),
        ("inspect", "inspect:run", "show what prompt files hold", _inspect),
        ("serve", "serve:run", "serve a folder of prompts over HTTP", _serve),
        ("export", "share:export", "write a prompt as a PEFT folder or a .npy array", _export),
        ("import", "share:import_", "make a prompt file of a PEFT folder or a .npy array", _import),
        ("push", "push:run", "put a prompt and its card on the Hugging Face Hub", _push),
        ("demo", "demo:run", "train two prompts on bundled data", _demo),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        options(command)
    return parser


def _text(text: str) -> str:
    return text.replace(r"\n", "\n")


def _file(text: str) -> Path:
    if text.endswith("/"):
        raise ArgumentTypeError(f"expected a file, but {text} names a folder")
    return Path(text)


def _backbone(command: ArgumentParser, model: str = NAMED, **how: Any) -> None:
    add = command.add_argument_group("backbone").add_argument
    add("--model", metavar="NAME", help=model, **how)
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--device", help="cpu, cuda, ... (default: a GPU if there is one)")


def _template(command: ArgumentParser) -> None:
    usual = "default: built from the columns"
    command.add_argument("--template", type=_text, metavar="TEXT", help=f"{TEMPLATE} ({usual})")


def _task(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--target", metavar="COLUMN", help="the answers (default: label, target or the last)")
    answers = command.add_mutually_exclusive_group().add_argument
    answers("--labels", nargs="+", metavar="NAME[=WORD]", help="default: found in the data")
    answers("--generate", action="store_true", help="treat the answers as free text, not labels")
    answers("--choices", nargs="+", metavar="COLUMN", help="where each row has its own options")
    answers("--scale", nargs=2, metavar="NUMBER=WORD", help="predict a number between these")
    add(
        "--instruction",
        type=_text,
        metavar="TEXT",
        help="comes before any demonstrations and the template",
    )
    add("--chat", action="store_true", help="use the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--seed", type=int, default=0, metavar="N")


def _shots(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--shots", type=int, default=0, metavar="N", help="show N rows of the data before each row")
    add("--nearest", action="store_true", help="show the N most like it; this saves all the rows")


def _write(command: ArgumentParser) -> None:
    _backbone(command, "a Hub name or folder", required=True)
    add = command.add_argument
    add("--data", type=Path, metavar="FILE", help=f"for labels and demonstrations: {DATA}")
    add("--output", type=_file, required=True, metavar="FILE", help="the prompt file to write")
    _template(command)
    _task(command)
    _shots(command)
    add("--order", action="store_true", help="order the demonstrations by entropy")
    add("--calibrate", action="store_true", help="divide out the bias towards some labels")


def _compare(command: ArgumentParser) -> None:
    _backbone(command, "a Hub name or folder (default: the one that a --prompt names)")
    add = command.add_argument
    count, repeated = partial(add, type=int, metavar="N"), partial(add, action="append", default=[])
    add("--data", type=Path, required=True, metavar="FILE", help=f"the rows to score: {DATA}")
    repeated("--template", type=_text, metavar="TEXT", help=f"{TEMPLATE}; repeat it for several")
    repeated("--prompt", metavar="FILE", help=f"{PROMPT} to show beside them; repeat it")
    _task(command)
    add("--pool", type=Path, metavar="FILE", help="other rows, to draw demonstrations from")
    count("--shots", nargs="+", help="numbers of demonstrations (default: 0; with a pool, 0 4)")
    count("--sets", default=5, help="draws of demonstrations (default: 5)")
    count("--orders", default=2, help="orders of each draw (default: 2)")
    add("--calibrate", action="store_true", help="also score each with calibration")
    add("--plot", type=Path, metavar="IMAGE", help="draw a box plot")
    add("--json", action="store_true", help="print every score, in place of the table")


def _train(command: ArgumentParser) -> None:
    _backbone(command, "a Hub name or folder; needed unless --start names one")
    add = command.add_argument
    file, count = partial(add, type=_file, metavar="FILE"), partial(add, type=int, metavar="N")
    file("--data", required=True, help=DATA)
    file("--output", required=True, help="the prompt file to write")
    file("--validation", help="held-out rows; they pick the best step")
    _template(command)
    _task(command)
    _shots(command)
    add("--method", choices=METHODS, help="default: prefix")
    count("--length", help="learned tokens (default: the method's own)")
    add("--before-bos", action="store_true", help="put learned embeddings where PEFT has them")
    add("--start", metavar="FILE", help="train this prompt further, with its own task")
    add("--transfer", metavar="PATH", help="start from this prompt, or a folder's most similar")
    count("--steps", help="default: three passes, from 100 to 1,000 steps")
    count("--batch-size", default=16, help="over all processes (default: 16)")
    add("--learning-rate", type=float, metavar="RATE", help="default: the method's own")
    add("--metric", metavar="NAME", help="picks the best step (default: accuracy; for text, loss)")
    add("--gradient-checkpointing", action="store_true", help="trade time for memory")
    add("--checkpoint-seconds", type=float, default=30, metavar="N", help="default: %(default)s")
    add("--log-with", metavar="TRACKER", help="such as tensorboard, which writes to ./runs")


def _search(command: ArgumentParser) -> None:
    _backbone(command, "a Hub name or folder", required=True)
    add = command.add_argument
    file, count = partial(add, type=_file, metavar="FILE"), partial(add, type=int, metavar="N")
    file("--data", required=True, help=f"labelled rows: {DATA}")
    file("--output", required=True, help="the prompt file to write")
    file("--validation", help="rows that judge the candidates (default: half of the data)")
    _template(command)
    _task(command)
    count("--templates", default=4, help="how many generated ones to try (default: 4)")
    count("--words", default=4, help="how many sets of label words to try (default: 4)")
    count("--draws", help="also try similar demonstrations, averaged over N draws")
    add("--generator", metavar="NAME", help="the T5 that writes templates (default: t5-base)")
    add("--method", choices=[*METHODS, "none"], help="what each candidate learns (default: prefix)")
    count("--length", help="learned tokens (default: the method's own)")
    add("--tune", type=Path, metavar="FOLDER", help="tune the backbone instead, and save it here")
    count("--steps", help="for each candidate (default: 40)")
    command.set_defaults(before_bos=False)


def _answering(command: ArgumentParser) -> None:
    _backbone(command)
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=DATA)
    add("--num-beams", type=int, metavar="N", help="default: the task's own")
    add("--max-new-tokens", type=int, metavar="N", help="default: the task's own")


def _predict(command: ArgumentParser) -> None:
    add = command.add_argument
    several = f"{PROMPT}; repeat it for several tasks, and a `task` column names each row's"
    add("--prompt", required=True, action="append", metavar="FILE", help=several)
    add(
        "--output",
        type=_file,
        metavar="FILE",
        help=".jsonl, .csv or .tsv (default: JSON Lines, printed)",
    )
    add("--probabilities", action="store_true", help="add each label's probability")
    _answering(command)


def _evaluate(command: ArgumentParser) -> None:
    command.add_argument("--prompt", required=True, metavar="FILE", help=PROMPT)
    _answering(command)


def _inspect(command: ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help=PROMPT)
    add("--json", action="store_true", help="print a JSON line for each file")
    add("--words", action="store_true", help="show each embedding's nearest words; loads the model")
    add("--similarity", type=Path, metavar="IMAGE", help="draw how alike the prompts are")
    _backbone(command)


def _serve(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", type=Path, metavar="FOLDER", help="each .safetensors file in it is a task")
    add("--host", default="127.0.0.1", help="default: %(default)s; others need an API key")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 picks a free one")
    add("--api-key", metavar="KEY", help="default: $SOFTPROMPT_API_KEY, which `ps` doesn't show")
    limit = partial(command.add_argument_group("limits").add_argument, type=int, metavar="N")
    limit("--max-body-bytes", help="of a request (default: 1 MiB)")
    limit("--max-rows", help="in a request (default: 256)")
    limit("--max-new-tokens", help="for a row (default: 512)")
    limit("--max-beams", help="default: 8")
    limit("--max-queue", help="rows that are waiting or running (default: 1,024)")
    _backbone(command)


def _export(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help=PROMPT)
    add("--output", type=Path, required=True, metavar="PATH", help="a folder, or a .npy file")
    _backbone(command)


def _import(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help="a PEFT folder or its Hub id, or a .npy file")
    add("--output", type=_file, required=True, metavar="FILE", help="the prompt file to write")
    add(
        "--template",
        type=_text,
        required=True,
        metavar="TEXT",
        help=f"as it was trained: {TEMPLATE}",
    )
    add("--labels", nargs="+", metavar="NAME[=WORD]", help="default: the task generates text")
    add("--target", metavar="COLUMN", help="where `evaluate` will find the answers")
    add("--same-backbone", action="store_true", help="--model is the one that the folder names")
    _backbone(command)


def _push(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help="a prompt file")
    add("repository", metavar="OWNER/NAME")
    add("--public", action="store_true", help="default: a private repository")
    add("--backbone", metavar="NAME", help="the Hub name of a model that came from a folder")


def _demo(command: ArgumentParser) -> None:
    _backbone(command, "default: %(default)s", default="google/flan-t5-small")
    command.add_argument("--steps", type=int, default=80, metavar="N", help="default: %(default)s")
    command.add_argument("--output", type=Path, metavar="FOLDER", help="keep the prompt files here")
