"""Make a task from the command's options, with the rest worked out from the data.

The rule is to go on only where one reading is plausible. Otherwise a doubt is raised, before
any model is loaded. `columns` picks the answer and the inputs, and `answer_kinds` the kind.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from softprompt.cli import options
from softprompt.cli.answer_kinds import AnswerKind, collect_labels, infer_answer_kind
from softprompt.cli.columns import (
    Column,
    as_words,
    build_template,
    choose_inputs,
    choose_target,
    collect_columns,
    without,
)
from softprompt.cli.console import say
from softprompt.data.records import row_locations
from softprompt.data.sources import drop_unlabelled, read_labelled_rows, read_rows
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row, map_rows, normalize_name
from softprompt.tasks.template import Field, parse


def read_examples(
    arguments: Namespace, path: Path, templates: Sequence[str | None]
) -> tuple[list[Row], str]:
    """Return a file's labelled rows, and the name of the column that holds their answers."""
    shown = [column for template in templates for column in _template_columns(template)]
    shown += arguments.choices or []
    wanted = [*shown, arguments.target] if arguments.target else shown
    rows = read_rows(options.data_file(arguments, path), wanted)
    if not rows:
        raise SoftpromptError(f"{path} has no rows.")
    target = arguments.target
    if not target:
        columns = collect_columns(rows)
        _refuse_conversations(without(columns, shown))
        target = choose_target(columns, shown)
    rows = list(drop_unlabelled(rows, target, arguments.unlabelled))
    if not rows:
        raise SoftpromptError(f"{path} has no labelled rows: none has an answer in {target!r}.")
    return rows, target


def infer_task(
    arguments: Namespace, rows: Sequence[Row], target: str | None, template: str | None
) -> Task:
    """Return the task that the options and the rows describe, and print what it is.

    Args:
        arguments: The command's options.
        rows: Labelled rows. There may be none if a template is given.
        target: The answer's column, as `read_examples` gives it.
        template: The user's template, or None to build one from the columns.
    """
    columns = collect_columns(rows)
    answers = _answer_column(rows, columns, target) if rows and target else None
    kind = _answer_kind(arguments, answers, row_locations(rows))
    left_out = []
    if answers is not None and not template:
        others = without(columns, [answers.name, *(arguments.choices or [])])
        inputs = choose_inputs(others, answers)
        template = build_template(inputs, target or answers.name)
        left_out = [column.name for column in without(others, inputs)]

    chat_options = dict(arguments.chat_option)
    task = Task(
        template or "",
        kind.labels,
        target,
        choices=kind.choices,
        regression=kind.regression,
        instruction=arguments.instruction,
        chat=arguments.chat or arguments.system is not None or bool(chat_options),
        system=arguments.system,
        chat_options=chat_options or None,
        max_length=arguments.max_length,
    )
    chat_note = ", in the model's chat template" if task.chat else ""
    say(f"Template: {task.template!r}{chat_note}")
    say(f"Answer:   the column {task.target!r}, as {kind.describe()}")
    if left_out:
        say(f"Left out: {format_list(left_out)}")
    return task


def check_rows(task: Task, rows: Sequence[Row]) -> None:
    """Refuse a row that doesn't fit the task now, since loading a model takes long."""
    map_rows(task.check_row, rows, row_locations(rows))


def read_validation(arguments: Namespace, task: Task) -> list[Row] | None:
    """Return the checked rows of `--validation`, or None if there is no such option."""
    file = options.validation_file(arguments)
    if file is None:
        return None
    rows = read_labelled_rows(file, task)
    if not rows:
        raise SoftpromptError(f"{file} has no labelled rows to validate on.")
    check_rows(task, rows)
    return rows


def add_demonstrations(arguments: Namespace, task: Task, rows: Sequence[Row]) -> Task:
    """Return the task with the demonstrations that `--shots` and `--nearest` ask for."""
    if not arguments.shots:
        if arguments.nearest:
            raise SoftpromptError("--nearest goes with --shots, which says how many to show.")
        return task
    if arguments.nearest:
        return task.replace(demonstrations=rows, nearest=arguments.shots)
    from softprompt.recipes import draw

    return draw(task, rows, arguments.shots, seed=arguments.seed)


def given_labels(words: Sequence[str]) -> dict[Label, list[str]]:
    """Parse `NAME[=WORD]` arguments. A name that is repeated gains a synonym."""
    if len(words) == 1:
        words = words[0].split(",")
    labels: dict[Label, list[str]] = {}
    for label in words:
        name, _, word = label.partition("=")
        labels.setdefault(name, []).append(word or as_words(name))
    return labels


def _template_columns(template: str | None) -> list[str]:
    return [piece.column for piece in parse(template or "") if isinstance(piece, Field)]


def _refuse_conversations(columns: Sequence[Column]) -> None:
    """Refuse a chat file, which has its inputs and its answers in one column of turns."""
    if sum(column.is_scalar and not column.is_metadata for column in columns) >= 2:
        return
    for column in columns:
        turns = next(iter(column.filled), None)
        if not (isinstance(turns, list) and turns and isinstance(turns[0], Mapping)):
            continue
        if "role" in turns[0] or "from" in turns[0]:
            raise SoftpromptError(
                f"{column.name!r} holds conversations, and learning from those isn't supported. "
                "Save each exchange as a row with a 'prompt' and a 'response', and add --chat."
            )


def _answer_column(rows: Sequence[Row], columns: Sequence[Column], target: str) -> Column:
    # A task that generates reads `references` where its target is absent.
    for key in (normalize_name(target), "references"):
        for column in columns:
            if column.key == key:
                return column
    raise SoftpromptError(
        f"{row_locations(rows[:1])[0]}: expected the column {target!r}, but found "
        f"{format_list(column.name for column in columns)}. Name one of them with --target."
    )


def _answer_kind(
    arguments: Namespace, answers: Column | None, locations: Sequence[str]
) -> AnswerKind:
    if arguments.labels:
        return AnswerKind(given_labels(arguments.labels))
    if arguments.scale:
        return AnswerKind(_scale_ends(arguments.scale), regression=True)
    if arguments.choices:
        is_one_column = len(arguments.choices) == 1
        return AnswerKind(choices=arguments.choices[0] if is_one_column else arguments.choices)
    if arguments.classify:
        if answers is None:
            raise SoftpromptError("--classify takes the labels from --data. Give it, or --labels.")
        return collect_labels(answers, locations)
    if arguments.generate or answers is None:
        return AnswerKind()
    return infer_answer_kind(answers, locations)


def _scale_ends(words: Sequence[str]) -> dict[Label, list[str]]:
    try:
        return {float(number): synonyms for number, synonyms in given_labels(words).items()}
    except ValueError:
        raise SoftpromptError(
            "Expected numbers with their words, as in --scale 0=No 5=Yes, "
            f"not {format_list(words)}."
        ) from None
