"""`softprompt demo`: two tasks on one backbone, from data to a mixed batch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from softprompt.cli import options
from softprompt.cli.common import open_model
from softprompt.cli.console import say
from softprompt.data.sources import read_rows
from softprompt.tasks import Task

if TYPE_CHECKING:
    from softprompt.model import PromptModel

DATA = Path(__file__).parent.parent / "demo_data"
TASKS = {
    "tickets": Task("Ticket: {text}\nTeam:", labels=["billing", "shipping", "account", "software"]),
    "commands": Task("Request: {text}\nCommand:", generation={"max_new_tokens": 16}),
}
METRICS = {"tickets": "accuracy", "commands": "exact_match"}
MIXED = [
    ("tickets", "The courier left my parcel out in the rain."),
    ("commands", "Would you mind starting the fan in the attic?"),
    ("tickets", "Why was my card charged twice this month?"),
    ("commands", "No need for the lamp in the garage any more."),
]


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "default: %(default)s", default="google/flan-t5-small")
    command.add_argument("--steps", type=int, default=80, metavar="N", help="default: %(default)s")
    command.add_argument("--output", type=Path, metavar="FOLDER", help="keep the prompt files here")


def run(arguments: Namespace) -> None:
    say(f"Loading {arguments.model}. The demo's data was written by a language model.")
    model = open_model(arguments)
    with TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        lines = [_train_task(model, name, arguments.steps, folder) for name in TASKS]
    print(f"\n{'task':10}{'held out':13}{'before':>7}{'after':>7}{'prompt file':>12}")
    print("\n".join(lines))

    print("\nOne batch, both tasks:")
    names, texts = zip(*MIXED, strict=True)
    for name, text, answer in zip(names, texts, model.predict(texts, names), strict=True):
        print(f"  {name:10}{text:48}-> {answer}")


def _train_task(model: "PromptModel", name: str, steps: int, folder: Path) -> str:
    """Train and save one task's prefix, and return its line of the table."""
    from softprompt.encoders import PrefixTuning
    from softprompt.training import Trainer

    model.add_task(name, TASKS[name])
    before = _score(model, name)

    rows = read_rows(DATA / f"{name}-train.csv")
    say(f"Training a prefix for {name!r} on {len(rows)} rows.")
    path = folder / f"{name}.safetensors"
    model.add_task(name, TASKS[name], PrefixTuning(), replace=True)
    Trainer(model, name, steps, output=path).fit(rows)

    model.load_task(path, replace=True)
    after = _score(model, name)
    kilobytes = path.stat().st_size / 1000
    return f"{name:10}{METRICS[name]:13}{before:7.0%}{after:7.0%}{kilobytes:9.0f} KB"


def _score(model: "PromptModel", name: str) -> float:
    metric = METRICS[name]
    return model.evaluate(DATA / f"{name}-test.csv", name, metric)[metric]
