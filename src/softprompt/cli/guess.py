"""Make a task from the command's options, with the rest worked out from the data.

The rule is to go on only where one reading is plausible. Otherwise a doubt is raised, before
any model is loaded. `column_roles` picks the answer and the inputs, and `answer_kinds` and
`nested_kinds` the kind of answer.
"""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.cli import options
from softprompt.cli.answer_kinds import AnswerKind, collect_labels, infer_answer_kind
from softprompt.cli.column_roles import (
    choose_conversation,
    choose_inputs,
    choose_target,
    choose_unanswered,
)
from softprompt.cli.columns import Column, collect_columns, column_of, with_names, without
from softprompt.cli.console import say
from softprompt.cli.nested_kinds import (
    collect_label_sets,
    extraction_kind,
    find_source,
    infer_nested_kind,
)
from softprompt.cli.templates import as_words, bare_template, build_template
from softprompt.data.data_file import DataFile
from softprompt.data.records import row_locations
from softprompt.data.sources import (
    drop_unlabelled,
    read_labelled_rows,
    read_rows,
    takes_names_from_a_row,
)
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.template import Field, parse

if TYPE_CHECKING:
    from softprompt.model import PromptModel


def read_examples(
    arguments: Namespace, path: Path, templates: Sequence[str | None]
) -> tuple[list[Row], str | None]:
    """Return a file's labelled rows, and the name of the column that holds their answers.

    There is no such name for conversations, nor where each label has a column of its own.
    """
    shown = [column for template in templates for column in _template_columns(template)]
    shown += arguments.choices or []
    if arguments.extract:
        shown.append(arguments.extract)
    wanted = [*shown, arguments.target] if arguments.target else shown
    file = options.data_file(arguments, path)
    rows = read_rows(file, wanted)
    if not rows:
        raise SoftpromptError(f"{path} has no rows.")
    target = arguments.target or _find_target(arguments, file, collect_columns(rows), shown)
    if target is None:
        return rows, None
    rows = list(drop_unlabelled(rows, target, arguments.unlabelled))
    if not rows:
        raise SoftpromptError(f"{path} has no labelled rows: none has an answer in {target!r}.")
    return rows, target


def infer_task(
    arguments: Namespace, rows: Sequence[Row], target: str | None, template: str | None
) -> Task:
    """Return the task that the options and the rows describe, and print what its answer is.

    Args:
        arguments: The command's options.
        rows: Labelled rows. There may be none if a template is given.
        target: The answer's column, as `read_examples` gives it.
        template: The user's template, or None to build one from the columns.
    """
    columns = collect_columns(rows)
    label_columns = [] if target else _label_columns(arguments, columns)
    if rows and not target and not label_columns:
        return _conversation_task(arguments, columns, template)

    answers = _answer_column(rows, columns, target) if rows and target else None
    answer_columns = label_columns if answers is None else [answers]
    answer_names = [column.name for column in answer_columns]
    others = without(columns, [*answer_names, *(arguments.choices or [])])
    others = [column for column in others if not column.name.startswith(f"{target}.")]
    visible = with_names(others, _template_columns(template)) if template else others
    unanswered = choose_unanswered(visible, answers) if answers else None
    if unanswered and options.given(arguments, options.KIND_OPTIONS) in ([], ["--generate"]):
        say(f"Answer:   the column {target!r}, as the assistant's next turn in {unanswered!r}")
        template = template or bare_template([unanswered])
        return _make_task(arguments, template, target, AnswerKind(), chat=True)

    kind = _answer_kind(arguments, answers, visible, row_locations(rows))
    left_out = []
    if not template:
        template = _build_template(kind, others, answer_columns[0], target or "labels")
        left_out = without(others, _template_columns(template))

    task = _make_task(arguments, template, target, kind)
    if label_columns:
        say(f"Answer:   a column for each label, as {kind.describe()}")
    elif rows or target:
        say(f"Answer:   the column {task.target!r}, as {kind.describe()}")
    else:
        say(f"Answer:   {kind.describe()}")
    if left_out:
        say(f"Left out: {format_list(column.name for column in left_out)}")
    if answers is not None and kind == AnswerKind() and not arguments.generate:
        _suggest_extraction(answers, with_names(others, task.columns))
    return task


def adapt_template(arguments: Namespace, task: Task, model: "PromptModel") -> Task:
    """Return the task with the template that suits the backbone, and print that template."""
    # A sentence encoder pools every token, so words that all rows share would only dilute a row.
    if model.kind == "sentence-encoder" and not arguments.template:
        task = task.replace(template=bare_template(task.columns))
    chat_note = ", in the model's chat template" if task.chat else ""
    say(f"Template: {task.template!r}{chat_note}")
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


def _find_target(
    arguments: Namespace, file: DataFile, columns: Sequence[Column], shown: Sequence[str]
) -> str | None:
    if _label_columns(arguments, columns):
        return None
    if choose_conversation(columns, shown):
        return None
    return choose_target(columns, shown, takes_names_from_a_row(file))


def _label_columns(arguments: Namespace, columns: Sequence[Column]) -> list[Column]:
    """The columns that `--multi-label --labels` names, if every label has one."""
    if not (arguments.multi_label and arguments.labels):
        return []
    labels = list(map(str, given_labels(arguments.labels)))
    found = with_names(columns, labels)
    return found if len(found) == len(labels) else []


def _conversation_task(
    arguments: Namespace, columns: Sequence[Column], template: str | None
) -> Task:
    name = choose_conversation(columns, _template_columns(template)) or ""
    if options.given(arguments, options.KIND_OPTIONS) not in ([], ["--generate"]):
        raise SoftpromptError(
            f"{name!r} holds conversations, whose answers are the assistant's turns. To learn "
            "another answer, name its column with --target."
        )
    template = template or bare_template([name])
    task = _make_task(arguments, template, None, AnswerKind(), chat=True)
    say(f"Answer:   each of the assistant's turns in {name!r}")
    return task


def _make_task(
    arguments: Namespace, template: str, target: str | None, kind: AnswerKind, chat: bool = False
) -> Task:
    chat_options = dict(arguments.chat_option)
    return Task(
        template,
        kind.labels,
        target,
        choices=kind.choices,
        regression=kind.regression,
        multi_label=kind.multi_label,
        label_separator=kind.label_separator,
        extract=kind.extract,
        tag_scheme=kind.tag_scheme,
        instruction=arguments.instruction,
        chat=chat or arguments.chat or arguments.system is not None or bool(chat_options),
        system=arguments.system,
        chat_options=chat_options or None,
        max_length=arguments.max_length,
        long_texts=arguments.long_texts or "keep_start",
        threshold=arguments.threshold,
    )


def _build_template(
    kind: AnswerKind, others: Sequence[Column], answers: Column, target: str
) -> str:
    if not kind.extract:
        return build_template(choose_inputs(others, answers), target)
    questions = [] if kind.labels else without(others, [kind.extract, "title"])
    if not any(column.filled and not column.is_metadata for column in questions):
        return bare_template([kind.extract])
    # The question goes first, since a decoder's token sees only what comes before it.
    return bare_template([*choose_inputs(questions, answers, kind.extract), kind.extract])


def _suggest_extraction(answers: Column, inputs: Sequence[Column]) -> None:
    """Free text is a right reading of answers that are in an input, but may not be the best."""
    for column in inputs:
        pairs = zip(answers.values, column.values, strict=True)
        if answers.is_scalar and all(str(answer) in str(text) for answer, text in pairs):
            option = shlex.join(["--extract", column.name])
            say(f"Every answer is a piece of {column.name!r}. To find it there, add {option}.")


def _answer_column(rows: Sequence[Row], columns: Sequence[Column], target: str) -> Column:
    # A task that generates reads `references` where its target is absent.
    found = with_names(columns, [target, "references"])
    if not found:
        nested = column_of(rows, target)
        if nested.filled:
            return nested
        raise SoftpromptError(
            f"{row_locations(rows[:1])[0]}: expected the column {target!r}, but found "
            f"{format_list(column.name for column in columns)}. Name one of them with --target."
        )
    return found[0]


def _answer_kind(
    arguments: Namespace,
    answers: Column | None,
    inputs: Sequence[Column],
    locations: Sequence[str],
) -> AnswerKind:
    """The kind that the options name or, where they leave it open, that the answers show."""
    options.check_kind_options(arguments)
    separator = arguments.label_separator
    multi_label = arguments.multi_label or separator is not None
    if arguments.labels:
        labels = given_labels(arguments.labels)
        if multi_label:
            return AnswerKind(labels, multi_label=True, label_separator=separator)
        if answers is None:
            return AnswerKind(labels, extract=arguments.extract)
        source = arguments.extract or find_source(answers.parsed, inputs)
        kind = extraction_kind(answers, source, inputs, locations) if source else AnswerKind()
        return replace(kind, labels=labels)
    if arguments.scale:
        return AnswerKind(_scale_ends(arguments.scale), regression=True)
    if arguments.choices:
        is_one_column = len(arguments.choices) == 1
        return AnswerKind(choices=arguments.choices[0] if is_one_column else arguments.choices)
    if arguments.generate:
        return AnswerKind()
    if answers is None:
        if arguments.classify or multi_label:
            raise SoftpromptError("The labels are taken from --data. Give it, or --labels.")
        return AnswerKind(extract=arguments.extract)
    if arguments.classify:
        return collect_labels(answers, locations)
    if multi_label:
        return collect_label_sets(answers, locations, separator)
    if arguments.extract:
        return extraction_kind(answers, arguments.extract, inputs, locations)
    return infer_nested_kind(answers, inputs, locations) or infer_answer_kind(answers, locations)


def _scale_ends(words: Sequence[str]) -> dict[Label, list[str]]:
    try:
        return {float(number): synonyms for number, synonyms in given_labels(words).items()}
    except ValueError:
        raise SoftpromptError(
            "Expected numbers with their words, as in --scale 0=No 5=Yes, "
            f"not {format_list(words)}."
        ) from None
