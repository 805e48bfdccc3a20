"""`softprompt train`"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from softprompt.cli import guess, options
from softprompt.cli.common import encoder, open_backbone
from softprompt.cli.console import report, say
from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile, check_prompt_output
from softprompt.model import PromptModel
from softprompt.recipes.transferring import most_similar, start_from
from softprompt.tasks import GenerationOptions, Task
from softprompt.tasks.rows import Row, map_rows
from softprompt.training import Trainer

_OF_THE_METHOD = ("method", "length", "before_bos")
_OF_THE_TASK = ["template", "target", "labels", "generate", "choices", "scale", "instruction"]
_OF_THE_TASK += ["chat", "system", "shots", "nearest", "transfer"]


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder; needed unless --start names one")
    add = command.add_argument
    file, count = (
        partial(add, type=options.file_path, metavar="FILE"),
        partial(add, type=int, metavar="N"),
    )
    file("--data", required=True, help=options.DATA)
    file("--output", required=True, help="the prompt file to write")
    file("--validation", help="held-out rows; they pick the best step")
    options.add_template_option(command)
    options.add_task_options(command)
    options.add_demonstration_options(command)
    add("--method", choices=options.METHODS, help="default: prefix")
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


def run(arguments: Namespace) -> None:
    check_prompt_output(arguments.output, [arguments.data, arguments.validation])
    if not (arguments.model or arguments.start):
        raise SoftpromptError("Name the backbone to train for, with --model.")
    _refuse_beside(arguments, "start", [*_OF_THE_TASK, *_OF_THE_METHOD])
    _refuse_beside(arguments, "transfer", _OF_THE_METHOD)
    if start := arguments.start and PromptFile.read(hub.locate(arguments.start)):
        task, rows = start.task, read_rows(arguments.data, start.task.needs)
    else:
        rows = guess.read(arguments, arguments.data, [arguments.template])
        task = guess.with_shots(arguments, guess.task(arguments, rows, arguments.template), rows)
    validation = arguments.validation and read_rows(arguments.validation, task.needs)
    for data in filter(None, [rows, validation]):  # Now, since loading the model takes long.
        map_rows(task.check_row, data, row_locations(data))

    fresh = encoder(arguments)
    model = open_backbone(start.backbone.name if start else "", arguments.data, arguments)
    name = arguments.output.stem
    if start:
        model.load_task(start, name)
    else:
        source = arguments.transfer and _source(model, task, rows, arguments.transfer)
        model.add_task(name, task, start_from(model, source) if source else fresh)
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


def _refuse_beside(arguments: Namespace, option: str, others: Sequence[str]) -> None:
    given = [name.replace("_", "-") for name in others if getattr(arguments, name)]
    if getattr(arguments, option) and given:
        raise SoftpromptError(f"--{option} already settles --{given[0]}. Leave one of them out.")


def _source(model: PromptModel, task: Task, rows: Sequence[Row], given: str) -> str | Path:
    if not Path(given).is_dir():
        return given
    path, likeness = most_similar(model, task, rows, given)[0]
    say(f"Start:    {path}, the most similar (likeness {likeness:.2f})")
    return path


def _allow_long_answers(model: PromptModel, name: str, rows: Sequence[Row]) -> None:
    """Let the task generate as much as its training answers hold."""
    task, renderer = model.tasks[name], model.bound_task(name).renderer
    if not task.scored:
        longest = max((text for row in rows for text in task.answers.reference(row)), key=len)
        tokens = len(renderer.vocabulary.encode_answers([longest])[0]) * 5 // 4
        if min(tokens, renderer.limit // 2) > GenerationOptions.max_new_tokens:
            task.generation["max_new_tokens"] = min(tokens, renderer.limit // 2)
