"""Work out a task from a table, for a user who gave only part of it."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softprompt.cli.console import say
from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError, format_list
from softprompt.recipes.demonstrations import draw
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import (
    Row,
    find_column,
    get_cell,
    map_rows,
    normalize_label,
    normalize_name,
)
from softprompt.tasks.template import Field, escape, parse

MOST_LABELS = 1000
_ANSWERS = ["label", "target", "references", "labels", "answer", "output", "completion", "response"]
_ANSWERS += ["prediction"]  # An earlier run's output may be all the labels that there are.
_BOOKKEEPING = re.compile(
    r"(.*[ _-])?(id|idx|index|uid|guid)|task|split|references|unnamed.*|__.*|#|"
    r"|(earlier )*(prediction|probability of .*)"
)


def read(arguments: Namespace, path: Path, templates: Sequence[str | None]) -> list[Row]:
    """A file's rows. The columns that the options name tell its header from a title."""
    shown = [column for text in templates for column in _shown(text)]
    answers = [arguments.target or "label", *(arguments.choices or ())]
    if not (rows := read_rows(path, [*(shown or ["text"]), *answers])):
        raise SoftpromptError(f"{path} has no rows.")
    return rows


def _shown(template: str | None) -> list[str]:
    return [piece.column for piece in parse(template or "") if isinstance(piece, Field)]


def task(arguments: Namespace, rows: Sequence[Row], text: str | None) -> Task:
    """What the options say, with the rest worked out from the rows."""
    shown, choices = _shown(text), arguments.choices or []
    column = arguments.target or (target(rows, [*shown, *choices]) if rows else None)
    names: Any = None
    if arguments.labels:
        names = given_labels(arguments.labels)
    elif arguments.scale:
        names = _scale(arguments.scale)
    elif column and rows and not (arguments.generate or choices):
        names = labels(rows, column)
    made = Task(
        text or template(rows, column or "", names is not None, choices),
        names,
        column,
        choices=choices[0] if len(choices) == 1 else choices or None,
        regression=bool(arguments.scale),
        instruction=arguments.instruction,
        chat=arguments.chat or arguments.system is not None,
        system=arguments.system,
    )
    say(f"Template: {made.template!r}" + ", in the model's chat template" * made.chat)
    kind = f"one of {len(made.labels)} labels: {format_list(made.labels)}" if names else "free text"
    kind = "a number" if made.regression else "one of its row's options" if choices else kind
    say(f"Answer:   the column {made.target!r}, as {kind}")
    return made


def with_shots(arguments: Namespace, made: Task, rows: Sequence[Row]) -> Task:
    if arguments.nearest:
        if not arguments.shots:
            raise SoftpromptError("--nearest goes with --shots, which says how many to show.")
        return made.replace(demonstrations=rows, nearest=arguments.shots)
    return draw(made, rows, arguments.shots, seed=arguments.seed) if arguments.shots else made


def _scale(ends: Sequence[str]) -> dict[float, list[str]]:
    try:
        return {float(name): own for name, own in given_labels(ends).items()}
    except ValueError:
        raise SoftpromptError(
            f"Expected numbers with their words, as in --scale 0=No 5=Yes, not {format_list(ends)}."
        ) from None


def target(rows: Sequence[Row], shown: Sequence[str]) -> str:
    """A column with a usual name for answers, or else the last; never one that the model sees."""
    columns = _columns(rows)
    unseen = [name for name in columns if normalize_name(name) not in map(normalize_name, shown)]
    named = (name for usual in _ANSWERS for name in unseen if normalize_name(name) == usual)
    filled = [name for name in unseen if columns[name] is not None]
    others = [name for name in filled if not _BOOKKEEPING.fullmatch(normalize_name(name))]
    if len(columns) < 2 or not (found := [*named, *reversed(others)]):
        raise SoftpromptError(
            f"Training needs a column of inputs and one of answers, but found {format_list(columns)}."
        )
    return found[0]


def labels(rows: Sequence[Row], target: str) -> dict[Label, str] | None:
    """Each label with its words, if the answers are a few short values that repeat."""
    if not find_column(rows[0], target) and find_column(rows[0], "references"):
        return None
    values = map_rows(lambda row: _answer(row, target), rows, row_locations(rows))
    if not all(isinstance(value, Label) for value in values):
        return None
    # The commonest spelling speaks for those that differ only in case or spaces.
    names: dict[str, Any] = {}
    for value, _ in Counter(v.strip() if isinstance(v, str) else v for v in values).most_common():
        names.setdefault(normalize_name(value), value)
    repeats = 2 <= len(names) <= len(rows) / 3 and all(len(name.split()) <= 5 for name in names)
    if len(names) > MOST_LABELS or not (repeats or normalize_name(target) == "label"):
        return None
    for name in names:
        if (twin := normalize_label(name.removesuffix("."))) != name and twin in names:
            place = row_locations(rows)[[*map(normalize_name, values)].index(name)]
            raise SoftpromptError(
                f"{place}: {target!r} holds {name!r} here, and {twin!r} elsewhere. "
                "Correct the stray one or, if they do differ, list the labels with --labels."
            )
    return {names[key]: words(names[key]) for key in sorted(names)}


def given_labels(given: Sequence[str]) -> dict[str, list[str]]:
    """From `NAME[=WORD]` arguments. A name that is repeated gains a synonym."""
    labels: dict[str, list[str]] = {}
    for label in given if len(given) > 1 else given[0].split(","):
        name, _, word = label.partition("=")
        labels.setdefault(name, []).append(word or words(name))
    return labels


def template(rows: Sequence[Row], target: str, classifies: bool, hidden: Sequence[str] = ()) -> str:
    """A line for each column that can be input, and a line for the answer."""
    columns = [
        name
        for name, value in _columns(rows).items()
        if normalize_name(name) not in map(normalize_name, [target, *hidden])
        and normalize_name(name) not in ("label", "target")
        and not _BOOKKEEPING.fullmatch(normalize_name(name))
        and isinstance(value, Label)
        and not (classifies and _restates(rows, name, target))
    ]
    if not columns:
        raise SoftpromptError(
            f"Found no column that holds input among {format_list(_columns(rows))}. "
            "Fill one in, or name it in a --template."
        )
    if unfit := [name for name in columns if re.search(r"[{}]|^(mask$|soft(:|$))", name.strip())]:
        raise SoftpromptError(f"A template can't name the column {unfit[0]!r}. Rename it.")
    heading = escape(words(target).capitalize())
    return "\n".join(
        [*(f"{words(name).capitalize()}: {{{name}}}" for name in columns), f"{heading}:"]
    )


def words(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()) or str(name)


def _columns(rows: Sequence[Row]) -> dict[str, Any]:
    """Each column with one of its values, or None if it is empty. A row of JSON may lack some."""
    found: dict[str, Any] = {}
    for row in rows:
        for name, value in () if isinstance(row, str) else row.items():
            if found.get(name) is None:
                found[name] = value if str(value).strip() else None
    spellings: dict[str, str] = {}
    for name in found:
        spellings.setdefault(normalize_name(name), name)
    return {name: found[name] for name in spellings.values()}


def _answer(row: Row, target: str) -> Any:
    value = get_cell(row, target)
    if value is None or value != value or not str(value).strip():
        raise SoftpromptError(
            f"expected an answer in {target!r}, but it is empty. Fill it in or remove the row."
        )
    return value


def _restates(rows: Sequence[Row], column: str, target: str) -> bool:
    """Whether a column is the label in other words, as `label_text` is beside `label`."""
    pairs = {
        (normalize_name(get_cell(r, column)), normalize_name(get_cell(r, target)))
        for r in rows
        if find_column(r, column)
    }
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}) < len(rows)
