"""`softprompt train`: learn a prompt from a data file."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.cli import guess, options
from softprompt.cli.common import build_encoder, open_backbone, open_model
from softprompt.cli.console import report, say
from softprompt.data.sources import read_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile, check_prompt_output
from softprompt.tasks import GenerationOptions, Task
from softprompt.tasks.answers import Text
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from softprompt.model import PromptModel

_METHOD_OPTIONS = ("method", "length", "before_bos")
_TASK_OPTIONS = (
    *("template", "target", "labels", "classify", "generate", "choices", "scale", "instruction"),
    *("chat", "system", "chat_option", "max_length", "shots", "nearest"),
)


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder; needed unless --start names one")
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=options.DATA)
    options.add_prompt_output_option(command)
    options.add_validation_options(command, "held-out rows; they pick the best step")
    options.add_data_options(command)
    options.add_template_option(command)
    options.add_task_options(command)
    options.add_demonstration_options(command)
    add("--method", choices=options.METHODS, help="default: prefix")
    add("--length", type=int, metavar="N", help="learned tokens (default: set by the method)")
    add("--before-bos", action="store_true", help="put learned embeddings where PEFT has them")
    add("--start", metavar="FILE", help="train this prompt further, with the task that it holds")
    add("--transfer", metavar="PATH", help="start from this prompt, or a folder's most similar")
    add("--steps", type=int, metavar="N", help="default: three epochs, from 100 to 1,000 steps")
    add("--batch-size", type=int, default=16, metavar="N", help="over all processes (default: 16)")
    add("--learning-rate", type=float, metavar="RATE", help="default: set by the method")
    add("--metric", metavar="NAME", help="picks the best step (default: accuracy; for text, loss)")
    add("--gradient-checkpointing", action="store_true", help="trade time for memory")
    add("--checkpoint-seconds", type=float, default=30, metavar="N", help="default: %(default)s")
    add("--log-with", metavar="TRACKER", help="such as tensorboard, which writes to ./runs")


def run(arguments: Namespace) -> None:
    _check_options(arguments)
    start = PromptFile.read(hub.locate(arguments.start)) if arguments.start else None
    if start is not None:
        task = start.task
        rows = read_labelled_rows(options.data_file(arguments), task)
    else:
        rows, target = guess.read_examples(arguments, arguments.data, [arguments.template])
        task = guess.infer_task(arguments, rows, target, arguments.template)
    guess.check_rows(task, rows)
    validation = guess.read_validation(arguments, task)

    name = arguments.output.stem
    if start is not None:
        model = open_backbone(start.backbone.name, start.path, arguments)
        model.load_task(start, name)
    else:
        model = _model_with_new_task(arguments, name, task, rows)
    say(f"Method:   {model.encoder(name).method}, {model.encoder(name).length} tokens")

    from softprompt.training import Trainer

    trainer = Trainer(
        model,
        name,
        steps=arguments.steps,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
        output=arguments.output,
        learning_rate=arguments.learning_rate,
        metrics=arguments.metric,
        gradient_checkpointing=arguments.gradient_checkpointing,
        checkpoint_seconds=arguments.checkpoint_seconds,
        log_with=arguments.log_with,
    )
    history = trainer.fit(rows, validation)
    result = {"task": name, "output": str(arguments.output), "steps": len(history.steps)}
    best = history.best.get(name)
    if best:
        result["best"] = {key: best[key] for key in best if key not in ("task", "seconds")}
    report(result)


def _check_options(arguments: Namespace) -> None:
    check_prompt_output(arguments.output, [arguments.data, arguments.validation])
    if not (arguments.model or arguments.start):
        raise SoftpromptError("Name the backbone to train for, with --model.")
    _refuse_together(arguments, "start", [*_TASK_OPTIONS, "transfer", *_METHOD_OPTIONS])
    _refuse_together(arguments, "transfer", _METHOD_OPTIONS)


def _refuse_together(arguments: Namespace, option: str, others: Sequence[str]) -> None:
    given = [name.replace("_", "-") for name in others if getattr(arguments, name)]
    if getattr(arguments, option) and given:
        raise SoftpromptError(f"--{option} already settles --{given[0]}. Leave one of them out.")


def _model_with_new_task(
    arguments: Namespace, name: str, task: Task, rows: Sequence[Row]
) -> "PromptModel":
    task = guess.add_demonstrations(arguments, task, rows)
    encoder = build_encoder(arguments)
    model = open_model(arguments)
    if arguments.transfer:
        from softprompt.recipes import most_similar, start_from

        source = arguments.transfer
        if Path(source).is_dir():
            source, similarity = most_similar(model, task, rows, source)[0]
            say(f"Start:    {source}, the most similar (similarity {similarity:.2f})")
        encoder = start_from(model, source)
    model.add_task(name, task, encoder)
    _allow_long_answers(model, name, rows)
    return model


def _allow_long_answers(model: "PromptModel", name: str, rows: Sequence[Row]) -> None:
    """Let the task generate a quarter more than its longest training answer."""
    task = model.tasks[name]
    if not isinstance(task.answers, Text):
        return
    renderer = model.bound_task(name).renderer
    longest = max((text for row in rows for text in task.answers.reference(row)), key=len)
    [token_ids] = renderer.vocabulary.encode_answers([longest])
    max_new_tokens = min(len(token_ids) * 5 // 4, renderer.limit // 2)
    if max_new_tokens > GenerationOptions.max_new_tokens:
        task.generation["max_new_tokens"] = max_new_tokens
