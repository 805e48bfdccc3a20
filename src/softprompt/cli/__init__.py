"""The command line. Each command lives in a module of its name, imported only when it runs."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from softprompt import __version__
from softprompt.cli.console import say
from softprompt.errors import SoftpromptError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            import_module(f"softprompt.cli.{arguments.command}").run(arguments)
            sys.stdout.flush()
    except SoftpromptError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "softprompt", description="Teach a frozen language model a task by learning only a prompt."
    )
    parser.add_argument("--version", action="version", version=f"softprompt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: str, **how: object) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
        backbone = sub.add_argument_group("backbone")
        backbone.add_argument("--model", metavar="NAME", help=model, **how)  # type: ignore[arg-type]
        backbone.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
        backbone.add_argument("--device", help="cpu, cuda, ... (default: a GPU if there is one)")
        return sub

    data = "a CSV, TSV, JSON, JSON Lines or Parquet file"
    train = command(
        "train", "learn a prompt from a data file", "a Hub name or folder", required=True
    )
    add = train.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=data)
    add("--output", type=Path, required=True, metavar="FILE", help="the prompt file to write")
    add("--validation", type=Path, metavar="FILE", help="held-out rows; they pick the best step")
    add(
        "--template",
        metavar="TEXT",
        help=r"text with {column} fields; \n is a new line (default: built from the columns)",
    )
    add(
        "--target", metavar="COLUMN", help="the answers (default: label, target or the last column)"
    )
    answers = train.add_mutually_exclusive_group().add_argument
    answers("--labels", nargs="+", metavar="NAME[=WORD]", help="default: found in the data")
    answers("--generate", action="store_true", help="treat the answers as free text, not labels")
    add("--chat", action="store_true", help="use the model's chat template")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add(
        "--method",
        choices=["prefix", "prompt", "p-tuning"],
        default="prefix",
        help="default: prefix",
    )
    add(
        "--length", type=int, metavar="N", help="learned tokens (default: 10 for a prefix, else 20)"
    )
    add("--steps", type=int, metavar="N", help="default: three passes, from 100 to 1,000 steps")
    add("--batch-size", type=int, default=16, metavar="N", help="over all processes (default: 16)")
    add("--learning-rate", type=float, metavar="RATE", help="default: the method's own")
    add("--seed", type=int, default=0, metavar="N")
    add(
        "--metric", metavar="NAME", help="picks the best step (default: accuracy, or loss for text)"
    )
    add("--gradient-checkpointing", action="store_true", help="trade time for memory")
    add("--checkpoint-seconds", type=float, default=30, metavar="N", help="default: %(default)s")
    add("--log-with", metavar="TRACKER", help="such as tensorboard, which writes to ./runs")

    named = "default: the one that the prompt file names"
    predict = command("predict", "answer each row of a file, as JSON Lines", named)
    predict.add_argument(
        "--prompt", type=Path, required=True, action="append", metavar="FILE",
        help="repeat it for several tasks; a `task` column then names each row's",
    )  # fmt: skip
    predict.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    predict.add_argument(
        "--probabilities", action="store_true", help="add each label's probability"
    )
    evaluate = command("evaluate", "score a prompt on rows that hold their answers", named)
    evaluate.add_argument("--prompt", type=Path, required=True, metavar="FILE")
    for sub in (predict, evaluate):
        sub.add_argument("--data", type=Path, required=True, metavar="FILE", help=data)
        sub.add_argument("--num-beams", type=int, metavar="N", help="default: the task's own")
        sub.add_argument("--max-new-tokens", type=int, metavar="N", help="default: the task's own")

    demo = command(
        "demo",
        "train two prompts on bundled data",
        "default: %(default)s",
        default="google/flan-t5-small",
    )
    demo.add_argument("--steps", type=int, default=80, metavar="N", help="default: %(default)s")
    demo.add_argument("--output", type=Path, metavar="FOLDER", help="keep the prompt files here")
    return parser
