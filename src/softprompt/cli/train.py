"""`softprompt train`"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from softprompt.cli import guess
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
