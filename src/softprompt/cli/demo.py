"""`softprompt demo`: from one file of tickets to intents, tags and entities on one backbone."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from softprompt.cli import options
from softprompt.cli.common import build_encoder, open_model
from softprompt.cli.console import say, show
from softprompt.cli.templates import as_words
from softprompt.errors import SoftpromptError
from softprompt.files.atomic import atomic_write
from softprompt.tasks import Task
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from softprompt.model import PromptModel

TICKETS = Path(__file__).parent.parent / "demo_data" / "tickets.jsonl"
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = [
    *("account", "billing", "cancel", "change_order"),
    *("defect", "delivery", "product_question", "refund"),
]
TAGS = ["angry", "attachment", "follow_up", "leaving", "urgent"]
ENTITIES = ["amount", "city", "date", "order", "product"]
METRICS = {"intent": "accuracy", "tags": "micro_f1", "entities": "f1"}
NEW_TICKETS = [
    "The toaster from order #70214 gives off smoke. I've attached a video.",
    "I need my parcel in Vienna by Thursday, it's urgent! Where is it?",
    "This is the second time you've overcharged me by $35. What a disgrace.",
]


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "default: %(default)s", default=BACKBONE)
    add = command.add_argument
    add("--steps", type=int, default=150, metavar="N", help="for each task (default: %(default)s)")
    add("--output", type=Path, metavar="FOLDER", help="keep the prompt files here")
    add(
        "--save-data",
        type=options.file_path,
        metavar="FILE",
        help="only copy the demo's tickets to this .jsonl file",
    )


def run(arguments: Namespace) -> None:
    if arguments.save_data:
        _save_data(arguments.save_data)
        return
    from softprompt.training import Trainer, hold_out

    say(f"Loading {arguments.model}. A language model wrote and labelled the demo's tickets.")
    model = open_model(arguments)
    for name, task in _tasks().items():
        model.add_task(name, task, build_encoder(arguments, model))
    # Without their locations, or the report would print the package's path beside each error.
    rows = [json.loads(line) for line in TICKETS.read_bytes().splitlines()]
    train_rows, test_rows = hold_out(rows, model.tasks["intent"], 0.2)
    before = _scores(model, test_rows)

    say(f"Training on {len(train_rows)} tickets. The other {len(test_rows)} are only scored.")
    with TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        trainer = Trainer(model, list(METRICS), arguments.steps, output=folder)
        trainer.fit(dict.fromkeys(METRICS, train_rows))
        paths = {name: folder / f"{name}.safetensors" for name in METRICS}
        for path in paths.values():  # So that the scores below are those of the files.
            model.load_task(path, replace=True)
        kilobytes = {name: path.stat().st_size / 1000 for name, path in paths.items()}
    after = _scores(model, test_rows)

    show(f"The report on intents:\n\n{model.report(test_rows, 'intent')}\n")
    print(f"{'task':10}{'held out':10}{'before':>7}{'after':>7}{'prompt file':>13}")
    for name, metric in METRICS.items():
        print(
            f"{name:10}{metric:10}{before[name]:7.0%}{after[name]:7.0%}{kilobytes[name]:10.0f} KB"
        )

    print("\nNew tickets, with all three tasks in one batch:")
    for text, answers in zip(NEW_TICKETS, model.predict_all(NEW_TICKETS), strict=True):
        entities = {span["text"]: span["label"] for span in answers["entities"]}
        print(f"  {text}\n    -> {answers['intent']}, tags {answers['tags']}, entities {entities}")


def _tasks() -> dict[str, Task]:
    return {
        "intent": Task("{text}", _with_words(INTENTS), "intent"),
        "tags": Task("{text}", _with_words(TAGS), "tags", multi_label=True),
        "entities": Task("{text}", ENTITIES, "entities", extract="text"),
    }


def _with_words(labels: Sequence[str]) -> dict[str, str]:
    return {label: as_words(label) for label in labels}


def _scores(model: "PromptModel", rows: Sequence[Row]) -> dict[str, float]:
    return {name: model.evaluate(rows, name)[metric] for name, metric in METRICS.items()}


def _save_data(path: Path) -> None:
    if path.suffix.lower() != TICKETS.suffix:
        raise SoftpromptError(f"The tickets are JSON Lines. Name a .jsonl file, not {path}.")
    content = TICKETS.read_bytes()
    if path.exists() and path.read_bytes() != content:
        raise SoftpromptError(f"{path} already holds something else. Name another file.")
    with atomic_write(path) as file:
        file.write(content)
    say(f"Wrote {path}. A language model wrote and labelled these tickets.")
