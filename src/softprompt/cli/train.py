"""`softprompt train`"""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from softprompt.cli import guess
from softprompt.cli.common import open_backbone
from softprompt.cli.console import report, say
from softprompt.encoders import PrefixTuning, PromptEncoder, PromptTuning, PTuning
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.atomic import check_output
from softprompt.files.data import read_rows
from softprompt.files.prompt_file import PromptFile
from softprompt.files.records import places
from softprompt.model import PromptModel
from softprompt.tasks import Generation
from softprompt.tasks.rows import Row, each
from softprompt.tasks.template import Field, parse
from softprompt.training import Trainer

METHODS: dict[str, Any] = {"prefix": PrefixTuning, "prompt": PromptTuning, "p-tuning": PTuning}


def run(arguments: Namespace) -> None:
    check_output(arguments.output, [arguments.data, arguments.validation])
    if not (arguments.model or arguments.start):
        raise SoftpromptError("Name the backbone to train for, with --model.")
    start = arguments.start and _start(arguments)
    template = start.task.template if start else arguments.template or ""
    shown = [piece.column for piece in parse(template) if isinstance(piece, Field)]
    target = start.task.target if start else arguments.target
    rows = read_rows(arguments.data, [*(shown or ["text"]), target or "label"])
    if not rows:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    task = (
        start.task
        if start
        else guess.with_shots(arguments, guess.task(arguments, rows, template), rows)
    )
    validation = arguments.validation and read_rows(
        arguments.validation, [*task.columns, task.target]
    )
    for data in filter(None, [rows, validation]):
        each(lambda row: (task.fields(row), task.answers.reference(row)), data, places(data))

    encoder = None if start else _encoder(arguments)
    model = open_backbone(start.backbone.name if start else "", arguments.data, arguments)
    name = arguments.output.stem
    if start:
        model.load_task(arguments.start, name)
    else:
        model.add_task(name, task, encoder)
        _allow_long_answers(model, name, rows)
    say(f"Method:   {model.encoder(name).method}, {model.encoder(name).length} tokens")
    history = Trainer(
        model,
        name,
        arguments.steps,
        arguments.batch_size,
        arguments.seed,
        arguments.output,
        learning_rate=arguments.learning_rate,
        metrics=arguments.metric,
        gradient_checkpointing=arguments.gradient_checkpointing,
        checkpoint_seconds=arguments.checkpoint_seconds,
        log_with=arguments.log_with,
    ).fit(rows, validation)
    result = {"task": name, "output": str(arguments.output), "steps": len(history.steps)}
    if best := history.best.get(name):
        result["best"] = {
            key: value for key, value in best.items() if key not in ("task", "seconds")
        }
    report(result)


def _start(arguments: Namespace) -> PromptFile:
    fixed = ["template", "target", "labels", "generate", "chat", "system"]
    fixed += [
        "choices",
        "scale",
        "instruction",
        "shots",
        "nearest",
        "method",
        "length",
        "before_bos",
    ]
    if given := ["--" + name.replace("_", "-") for name in fixed if getattr(arguments, name)]:
        raise SoftpromptError(f"--start brings its own task and method. Leave out {given[0]}.")
    return PromptFile.read(hub.locate(arguments.start))


def _encoder(arguments: Namespace) -> PromptEncoder:
    method = METHODS[arguments.method or "prefix"]
    options = {"length": arguments.length, "seed": arguments.seed}
    if arguments.before_bos:
        if "before_bos" not in inspect.signature(method).parameters:
            raise SoftpromptError("--before-bos goes with --method prompt or p-tuning.")
        options["before_bos"] = True
    return method(**options)


def _allow_long_answers(model: PromptModel, name: str, rows: Sequence[Row]) -> None:
    """Let the task generate as much as its training answers hold."""
    task, renderer = model.tasks[name], model.binding(name).renderer
    if not task.scored:
        longest = max((text for row in rows for text in task.answers.reference(row)), key=len)
        tokens = len(renderer.vocabulary.encode_answers([longest])[0]) * 5 // 4
        if min(tokens, renderer.limit // 2) > Generation.max_new_tokens:
            task.generation["max_new_tokens"] = min(tokens, renderer.limit // 2)
