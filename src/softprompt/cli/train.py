"""`softprompt train`"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from softprompt.cli import guess
from softprompt.cli.common import check_output
from softprompt.cli.console import report, say
from softprompt.encoders import PrefixTuning, PromptTuning, PTuning
from softprompt.errors import SoftpromptError, listing
from softprompt.files.data import read_rows
from softprompt.files.records import places
from softprompt.metrics import reference
from softprompt.model import PromptModel
from softprompt.tasks import Generation, Task
from softprompt.tasks.renderer import each
from softprompt.tasks.task import Row
from softprompt.tasks.template import Field, Soft, parse
from softprompt.training import Trainer

METHODS: dict[str, Any] = {"prefix": PrefixTuning, "prompt": PromptTuning, "p-tuning": PTuning}


def run(arguments: Namespace) -> None:
    check_output(arguments.output, [arguments.data, arguments.validation])
    template = arguments.template and arguments.template.replace(r"\n", "\n")
    pieces = parse(template or "")
    shown = [piece.column for piece in pieces if isinstance(piece, Field)]
    rows = read_rows(arguments.data, [*(shown or ["text"]), arguments.target or "label"])
    if not rows:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    task = _task(arguments, rows, template, shown)
    validation = arguments.validation and read_rows(
        arguments.validation, [*task.columns, task.target]
    )
    for data in filter(None, [rows, validation]):
        each(lambda row: (task.fields(row), reference(task, row)), data, places(data))

    counts = [piece.count for piece in pieces if isinstance(piece, Soft)]
    length = sum(filter(None, counts)) if counts and all(counts) else None
    length = length if arguments.length is None else arguments.length
    encoder = METHODS[arguments.method](*([] if length is None else [length]), seed=arguments.seed)
    say(f"Method:   {encoder.method}, {encoder.length} tokens")

    model = PromptModel.from_pretrained(arguments.model, arguments.dtype, arguments.device)
    name = arguments.output.stem
    model.add_task(name, task, encoder)
    _allow_long_answers(model, name, rows)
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


def _task(
    arguments: Namespace, rows: Sequence[Row], template: str | None, shown: list[str]
) -> Task:
    target = arguments.target or guess.target(rows, shown)
    if arguments.labels:
        labels: Any = {}
        given = arguments.labels if len(arguments.labels) > 1 else arguments.labels[0].split(",")
        for name, _, word in (label.partition("=") for label in given):
            labels.setdefault(name, []).append(word or guess.words(name))
    else:
        labels = None if arguments.generate else guess.labels(rows, target)
    chat = arguments.chat or arguments.system is not None
    template = template or guess.template(rows, target, labels is not None)
    task = Task(template, labels, target, chat=chat, system=arguments.system)
    say(f"Template: {template!r}" + ", in the model's chat template" * chat)
    answers = f"one of {len(task.labels)} labels: {listing(task.labels)}" if labels else "free text"
    say(f"Answer:   the column {target!r}, as {answers}")
    return task


def _allow_long_answers(model: PromptModel, name: str, rows: Sequence[Row]) -> None:
    """Let the task generate as much as its training answers hold."""
    task, renderer = model.tasks[name], model.binding(name).renderer
    if not task.labels:
        longest = max((text for row in rows for text in task.references(row)), key=len)
        tokens = len(renderer.vocabulary.encode_answers([longest])[0]) * 5 // 4
        if min(tokens, renderer.limit // 2) > Generation.max_new_tokens:
            task.generation["max_new_tokens"] = min(tokens, renderer.limit // 2)
