"""`softprompt train`: learn a prompt from a data file."""

import os
import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from softprompt.cli import guess, options
from softprompt.cli.common import (
    build_encoder,
    open_backbone,
    open_model,
    suggest_int8,
    with_answering_options,
)
from softprompt.cli.console import is_main, report, say
from softprompt.cli.new_labels import find_new_labels
from softprompt.data.sources import read_labelled_rows
from softprompt.errors import SoftpromptError, SoftpromptWarning, format_list
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile, check_prompt_output
from softprompt.tasks import GenerationOptions, Task
from softprompt.tasks.answers import Text
from softprompt.tasks.rows import Row, normalize_name

if TYPE_CHECKING:
    from softprompt.model import PromptModel

_MAX_SHARED = 0.05
"""The share of validation rows that may repeat a training row, as some do in any data."""
_METHOD_OPTIONS = ("method", "length", "before_bos", "read_once", "label_vectors")
# With `--start`, `--labels` is allowed, and names the labels to add.
_TASK_OPTIONS = (
    *("template", "target", "instruction"),
    *(option for option in options.KIND_OPTIONS if option != "labels"),
    *("chat", "system", "chat_option", "max_length", "shots", "nearest"),
)


class _Prepared(NamedTuple):
    """A model that has the task, and the checked rows to train and validate it on."""

    model: "PromptModel"
    rows: list[Row]
    validation: list[Row] | None


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder; needed unless --start names one")
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=options.DATA)
    options.add_prompt_output_option(command)
    options.add_validation_options(command, "held-out rows; they pick the best step")
    add(
        "--hold-out",
        type=options.share,
        metavar="SHARE",
        help="validate on this share of --data; 0 for none "
        "(default: 0.2, but 0 with few rows or --start)",
    )
    options.add_data_options(command)
    options.add_template_option(command)
    options.add_task_options(command)
    options.add_demonstration_options(command)
    add("--method", choices=options.METHODS, help="default: prefix, if the backbone can take one")
    add("--length", type=int, metavar="N", help="learned tokens (default: set by the method)")
    add(
        "--before-bos",
        action="store_true",
        default=None,
        help="put learned embeddings where PEFT has them",
    )
    add(
        "--read-once",
        action="store_true",
        default=None,
        help="let the prefix act only after the text, so that tasks and epochs share its reading",
    )
    add(
        "--label-vectors",
        action=BooleanOptionalAction,
        help="learn a vector for each label, in place of its words (default: where it is needed)",
    )
    add("--start", metavar="FILE", help="train this prompt further, and add any new labels to it")
    add("--transfer", metavar="PATH", help="start from this prompt, or a folder's most similar")
    add("--steps", type=int, metavar="N", help="default: a few epochs, from 100 to 1,000 steps")
    add("--batch-size", type=int, default=16, metavar="N", help="over all processes (default: 16)")
    add("--learning-rate", type=float, metavar="RATE", help="default: set by the method")
    add("--metric", metavar="NAME", help="picks the best step (default: the task's first, or loss)")
    add("--balanced", action="store_true", help="train on rare labels as often as on common ones")
    add("--bits", type=int, choices=[4, 8, 32], help="of each number in the file (default: 8)")
    add("--gradient-checkpointing", action="store_true", help="trade time for memory")
    add("--checkpoint-seconds", type=float, default=30, metavar="N", help="default: %(default)s")
    add("--log-with", metavar="TRACKER", help="such as tensorboard, which writes to ./runs")


def run(arguments: Namespace) -> None:
    if "RANK" in os.environ:
        from softprompt.training.distributed import join_processes

        # Joining comes first, so that the others learn of it if this process can't read its files.
        join_processes(arguments.device)
    _check_options(arguments)
    name = arguments.output.stem
    prepare = _prepare_saved_task if arguments.start else _prepare_new_task
    model, rows, validation = prepare(arguments, name)
    say(f"Method:   {model.encoder(name).method}, {model.encoder(name).length} tokens")
    if validation:
        _warn_of_shared_rows(model.tasks[name], rows, validation)
    rows_to_train_on = arguments.steps * arguments.batch_size if arguments.steps else len(rows)
    suggest_int8(model, arguments, rows_to_train_on)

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
        balanced=arguments.balanced,
        bits=arguments.bits or Trainer.bits,
    )
    history = trainer.fit(rows, validation or _share_to_hold_out(arguments))
    if arguments.start and arguments.hold_out:
        say("If the earlier run trained on some of the held-out rows, that score is too high.")
    result = {"task": name, "output": str(arguments.output), "steps": len(history.steps)}
    best = history.best.get(name)
    if best:
        result["best"] = {key: best[key] for key in best if key not in ("task", "seconds")}
    report(result)


def _share_to_hold_out(arguments: Namespace) -> float | Literal["auto"] | None:
    if arguments.hold_out is not None:
        return arguments.hold_out or None
    if not arguments.start:
        return "auto"
    # Rows that the earlier prompt learned would flatter it, and step 0 would then win as the best.
    say(
        "No rows are held out, since the earlier run may have trained on them. For a score, give "
        "rows that it hasn't seen as --validation or, if all of --data is new, add --hold-out 0.2."
    )
    return None


def _warn_of_shared_rows(task: Task, rows: Sequence[Row], validation: Sequence[Row]) -> None:
    """Warn if so many validation rows are also trained on that the score would mislead."""

    def key(row: Row) -> tuple[str, ...]:
        texts = [*task.fields(row).values(), task.answers.reference(row)]
        return tuple(map(normalize_name, texts))

    trained_on = set(map(key, rows))
    shared = sum(key(row) in trained_on for row in validation)
    if shared > _MAX_SHARED * len(validation):
        message = (
            f"{shared:,} of the {len(validation):,} validation rows are also in --data, so the "
            "score will be too high. Remove them, or leave out --validation."
        )
        warnings.warn(message, SoftpromptWarning, stacklevel=2)


def _check_options(arguments: Namespace) -> None:
    if is_main():  # No other process writes, or needs the output's folder.
        check_prompt_output(arguments.output, [arguments.data, arguments.validation])
    if not (arguments.model or arguments.start):
        raise SoftpromptError("Name the backbone to train for, with --model.")
    _refuse_together(arguments, "start", [*_TASK_OPTIONS, "transfer", *_METHOD_OPTIONS])
    _refuse_together(arguments, "transfer", _METHOD_OPTIONS)
    _refuse_together(arguments, "hold_out", ["validation", "validation_split"])
    if arguments.read_once and arguments.method not in (None, "prefix"):
        raise SoftpromptError("--read-once goes with --method prefix.")
    if arguments.before_bos and arguments.method in (None, "prefix"):
        raise SoftpromptError("--before-bos goes with --method prompt or p-tuning.")


def _refuse_together(arguments: Namespace, option: str, others: Sequence[str]) -> None:
    given = options.given(arguments, others)
    settling = options.given(arguments, [option])
    if settling and given:
        raise SoftpromptError(f"{settling[0]} already settles {given[0]}. Leave one of them out.")


def _prepare_saved_task(arguments: Namespace, name: str) -> _Prepared:
    """Load the prompt that `--start` names, with any labels that the data adds to it."""
    [start] = with_answering_options([PromptFile.read(hub.locate(arguments.start))], arguments)
    task = start.task
    rows = read_labelled_rows(options.data_file(arguments), task)
    new_labels = find_new_labels(arguments, task, rows)
    if new_labels:
        task = task.replace(labels={**task.verbalizer, **new_labels})
        say(f"Labels:   {format_list(new_labels)} added to the {len(start.task.labels)} before")
    guess.check_rows(task, rows)
    validation = guess.read_validation(arguments, task)

    model = open_backbone(start.backbone.name, start.path, arguments)
    model.load_task(start, name)
    if new_labels:
        from softprompt.recipes import add_labels

        add_labels(model, name, rows, labels=new_labels)
    return _Prepared(model, rows, validation)


def _prepare_new_task(arguments: Namespace, name: str) -> _Prepared:
    """Work out the task from the data, and give it an untrained or a transferred prompt."""
    rows, target = guess.read_examples(arguments, arguments.data, [arguments.template])
    task = guess.infer_task(arguments, rows, target, arguments.template)
    guess.check_rows(task, rows)
    validation = guess.read_validation(arguments, task)
    task = guess.add_demonstrations(arguments, task, rows)
    model = open_model(arguments)
    task = guess.adapt_template(arguments, task, model)
    if arguments.transfer:
        from softprompt.recipes import most_similar, start_from

        source = arguments.transfer
        if Path(source).is_dir():
            source, similarity = most_similar(model, task, rows, source)[0]
            say(f"Start:    {source}, the most similar (similarity {similarity:.2f})")
        encoder = start_from(model, source)
    else:
        encoder = build_encoder(arguments, model)
    model.add_task(name, task, encoder)
    _allow_long_answers(model, name, rows)
    return _Prepared(model, rows, validation)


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
