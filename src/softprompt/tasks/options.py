"""Check a task's options, one by one and together."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from types import UnionType
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.rows import Row, as_unicode, normalize_name

if TYPE_CHECKING:
    from softprompt.tasks.task import Task

MAX_OPTION_CHARACTERS = 10**6


def check_extraction(task: "Task", demonstrations: Sequence[Row]) -> None:
    """Refuse the options that don't go with `extract`."""
    if task.extract not in task.columns:
        raise SoftpromptError(
            f"extract must name one of the template's fields, {format_list(task.columns)}, "
            f"but is {short_repr(task.extract)}."
        )
    is_given = {
        "choices": task.choices is not None,
        "regression": task.regression,
        "multi_label": task.multi_label,
        "threshold": task.threshold is not None,
        "calibrate": task.calibrate,
        "demonstrations": bool(demonstrations),
        "generation": bool(task.generation),
        "long_texts": task.long_texts == "keep_end",
    }
    conflicts = [name for name, given in is_given.items() if given]
    if conflicts:
        raise SoftpromptError(f"A task with extract= takes no {format_list(conflicts)}.")


def check_options(task: "Task") -> None:
    """Refuse options that don't go together, or that would show the model its answer."""
    if not task.columns:
        raise SoftpromptError(
            f"The template {short_repr(task.template)} has no field. Add one, such as {{text}}."
        )
    if normalize_name(task.target) in map(normalize_name, task.columns):
        raise SoftpromptError(
            f"The template shows the model its answer, {{{task.target}}}. Remove that field "
            "(use {mask} to place the answer), or name another column with target=."
        )
    if task.system is not None and not task.chat:
        raise SoftpromptError("system= is a message in a chat template, so pass chat=True too.")
    if task.chat_options and not task.chat:
        raise SoftpromptError("chat_options= go to a chat template, so pass chat=True too.")
    if task.nearest and not task.demonstrations:
        raise SoftpromptError("nearest= picks among demonstrations=, so give some.")
    if task.draws and (task.nearest or not task.labels or not task.demonstrations):
        raise SoftpromptError("draws= needs labels and demonstrations=, and no nearest=.")
    if task.calibrate and not task.scored:
        raise SoftpromptError("calibrate= corrects probabilities, so give labels or choices.")
    if task.threshold is not None and (task.regression or not task.scored):
        raise SoftpromptError("threshold= is for a task that chooses among labels or choices.")
    if task.label_separator is not None and not (task.multi_label and task.label_separator):
        raise SoftpromptError("label_separator= needs multi_label=True, and can't be empty.")
    if task.long_texts == "windows" and task.answers.generates:
        raise SoftpromptError("long_texts='windows' combines scores, so give labels or choices.")
    if task.tag_scheme != "bio" and task.extract is None:
        raise SoftpromptError("tag_scheme= is for tags on words, so pass extract= too.")
    if task.multi_label and (task.calibrate or task.draws):
        raise SoftpromptError("calibrate= and draws= are for one label a row, not multi_label.")


def list_demonstrations(demonstrations: Iterable[Row]) -> list[Row]:
    is_data_frame = hasattr(demonstrations, "iloc")
    is_one_row = isinstance(demonstrations, str | Mapping)
    if is_one_row or is_data_frame or not isinstance(demonstrations, Iterable):
        raise SoftpromptError(
            f"demonstrations must be a list of dicts, but is {short_repr(demonstrations)}. "
            "sp.recipes.draw(task, data, count) takes them from any data."
        )
    return list(demonstrations)


def parse_threshold(threshold: object) -> float | None:
    if threshold is None:
        return None
    if (
        isinstance(threshold, bool)
        or not isinstance(threshold, Real)
        or not 0 <= float(threshold) <= 1
    ):
        raise SoftpromptError(
            f"threshold must be a probability from 0 to 1, but is {short_repr(threshold)}."
        )
    return float(threshold)


def require_choice(name: str, value: str, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise SoftpromptError(
            f"A task's {name} must be one of {format_list(allowed)}, but is {short_repr(value)}."
        )
    return value


def require_type(expected: type | UnionType, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, expected):
            type_name = getattr(expected, "__name__", expected)
            raise SoftpromptError(
                f"A task's {name} must be {type_name}, but is {short_repr(value)}."
            )
        if isinstance(value, str) and len(as_unicode(value, name)) > MAX_OPTION_CHARACTERS:
            raise SoftpromptError(
                f"A task's {name} has at most {MAX_OPTION_CHARACTERS:,} characters, "
                f"not {len(value):,}."
            )
