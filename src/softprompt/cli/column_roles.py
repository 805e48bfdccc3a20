"""Decide which of a table's columns holds the answer, and which the model is shown.

A column's name decides where it is a usual one. What its name and values leave open is asked
of the user, since a wrong guess trains a wrong task and nothing would look amiss.
"""

import shlex
from collections.abc import Sequence

from softprompt.cli.columns import ANSWER_NAMES, TEXT_ANSWER_NAMES, Column, with_names, without
from softprompt.cli.doubts import Reading, doubt
from softprompt.cli.templates import bare_template, build_template
from softprompt.errors import SoftpromptError, format_list

# An earlier run's `prediction` may be all the labels that there are.
_FALLBACK_ANSWER_NAMES = ("references", "prediction")


def choose_target(columns: Sequence[Column], shown: Sequence[str], names_from_row: bool) -> str:
    """Return the name of the answer's column.

    `shown` are those that options give to the model. `names_from_row` says that the names come
    from a table's first row, and not from keys or options.
    """
    unseen = without(columns, shown)
    named = with_names(unseen, ANSWER_NAMES) or with_names(unseen, _FALLBACK_ANSWER_NAMES)[:1]
    if named and len(columns) > 1:
        first, *others = named
        rivals = [column for column in others if column.filled and not column.restates(first)]
        if rivals:
            raise _target_doubt([first, *rivals])
        return first.name

    candidates = [column for column in unseen if column.filled and not column.is_metadata]
    shown_answers = with_names(with_names(columns, shown), ANSWER_NAMES)
    if shown_answers and not candidates:
        raise SoftpromptError(
            f"The template shows {{{shown_answers[0].name}}}, which leaves no column for the "
            "answer. Remove that field: the answer follows the template, or stands at {mask}."
        )
    if len(candidates) < (1 if shown else 2):
        raise SoftpromptError(
            "Training needs a column of inputs and one of answers, but found "
            f"{format_list(column.name for column in columns)}. Empty columns and ids don't "
            "count. If both are there, name them with --template and --target."
        )
    unexplained = [column for column in candidates if not column.is_named_as_input]
    if shown and len(candidates) == 1:
        return candidates[0].name
    if len(unexplained) == 1:
        [column] = unexplained
        # Prose that comes first, as in `email,subject`, may as well be the input.
        if column is candidates[-1] or column.is_short or column.is_annotation:
            return column.name
        raise _target_doubt(candidates)
    # Unless they are numbered, unknown names could be the first row of a table with no header.
    is_series = len({column.stem for column in candidates}) == 1
    are_surely_names = is_series or not names_from_row
    if not shown and len(unexplained) == len(candidates) and are_surely_names:
        # No name tells anything, as with `v1,v2`. A lone column of categories is then the answer.
        categorical = [c for c in candidates if c.is_categorical or c.is_annotation]
        if len(categorical) == 1 and categorical[0].key not in categorical[0].counts:
            return categorical[0].name
    raise _target_doubt(unexplained or candidates)


def _target_doubt(candidates: Sequence[Column]) -> SoftpromptError:
    readings = []
    binary = [column.name for column in candidates if column.is_binary]
    if len(binary) > 1:
        readings.append(Reading(["--multi-label", "--labels", *binary], "each column is a label"))
    for column in candidates:
        examples = [value for value in column.filled if value != []] or column.filled
        readings.append(Reading(["--target", column.name], f"such as {format_list(examples[:1])}"))
    return doubt(
        f"The answer could be in any of {format_list(column.name for column in candidates)}.",
        readings,
        "If these are not the columns' names, the table has no header: name them with --columns.",
    )


def choose_conversation(columns: Sequence[Column], shown: Sequence[str]) -> str | None:
    """Return the name of the column of conversations, if they are what is to be learned."""
    candidates = [column for column in columns if column.filled and not column.is_metadata]
    conversations = [column for column in candidates if column.holds_conversations]
    others = without(candidates, [column.name for column in conversations])
    has_answers_apart = len(candidates) > 1 and with_names(candidates, ANSWER_NAMES)
    if not conversations or has_answers_apart:
        return None
    if shown:
        is_lone_field = len(set(shown)) == 1 and with_names(conversations, shown)
        return shown[0] if is_lone_field else None
    # Many chat files repeat the first turn as `prompt`. Any other column may matter.
    others = without(others, ["prompt"])
    if len(conversations) == 1 and not others:
        return conversations[0].name
    readings = []
    questions = [column.name for column in conversations if column.last_roles == {"user"}]
    for column in without(conversations, questions):
        if questions:
            options = ["--target", column.name, "--template", bare_template(questions[:1])]
            readings.append(Reading(options, f"it answers {questions[0]!r}"))
        else:
            options = ["--template", bare_template([column.name])]
            readings.append(Reading(options, "learn these turns alone"))
    if not readings:  # The answers are among the other columns, if anywhere.
        return None
    raise doubt(
        f"{conversations[0].name!r} holds conversations, but it isn't clear what to do with "
        f"{format_list(column.name for column in [*conversations[1:], *others])}.",
        readings,
        "A system message goes first among the turns. For any other task, give a --target.",
    )


def choose_unanswered(columns: Sequence[Column], target: Column) -> str | None:
    """Return the name of the lone input, if it holds conversations that `target` answers."""
    inputs = [column for column in columns if column.filled and not column.is_metadata]
    is_named_as_text = target.key in ("target", *TEXT_ANSWER_NAMES)
    is_reply = target.holds_conversations or is_named_as_text or not target.is_categorical
    if is_reply and len(inputs) == 1 and inputs[0].last_roles == {"user"}:
        return inputs[0].name
    return None


def choose_inputs(
    columns: Sequence[Column], target: Column, extract: str | None = None
) -> list[str]:
    """Return the names of the columns, among these, that the model is shown.

    `extract` names a further column, in which the answer is to be found.
    """
    candidates = [
        column
        for column in without(columns, [target.name])
        if column.filled
        and not (column.is_metadata or column.is_annotation)
        and (column.is_named_as_input or not column.restates(target))
    ]
    texts = [column for column in candidates if column.is_scalar]
    if not texts:
        advice = "Fill one in, or name it in a --template."
        if candidates:
            advice = f"Join the lists in {format_list(c.name for c in candidates)} into texts."
        raise SoftpromptError(
            f"Found no column that holds input among {format_list(c.name for c in columns)}. "
            f"An input is a text or a number. {advice}"
        )
    if len(candidates) == 1:
        return [candidates[0].name]
    # A numbered series, such as `q1,q2`, belongs together whatever it is called.
    is_series = len({column.stem for column in candidates}) == 1
    doubtful = [
        column
        for column in candidates
        if not column.is_scalar
        or not (is_series or column.is_named_as_input)
        or column.ends_with(target)
    ]
    if doubtful:
        raise _inputs_doubt(texts, doubtful, target.name, extract)
    return [column.name for column in candidates]


def _inputs_doubt(
    texts: Sequence[Column], doubtful: Sequence[Column], target: str, extract: str | None
) -> SoftpromptError:
    every = [column.name for column in texts]
    certain = [column.name for column in without(texts, [column.name for column in doubtful])]
    subsets = [certain] if certain else [[name] for name in every[:6]]
    if every not in subsets:
        subsets.append(every)
    readings = []
    for subset in subsets:
        template = bare_template([*subset, extract]) if extract else build_template(subset, target)
        options = ["--target", target, "--template", template]
        readings.append(Reading(options, f"show {format_list(subset)}"))
    nested = [column.name for column in doubtful if not column.is_scalar]
    note = "Show only what a new row will have, and nothing that gives its answer away."
    if not extract:
        # The backbone isn't loaded yet, and a template that is given is never adapted to it.
        bare_option = shlex.join(["--template", bare_template(subsets[0]).replace("\n", "\\n")])
        note += f" A sentence encoder needs only the fields, as in {bare_option}."
    if nested:
        note += f" A template can't show the lists or objects in {format_list(nested)}."
    names = format_list(column.name for column in doubtful)
    return doubt(f"It isn't clear whether the model should see {names}.", readings, note)
