"""A task in words: its template, answers and options."""

import datetime
import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.tasks.answers import (
    Answers,
    Choices,
    Label,
    Labels,
    Scale,
    Scored,
    Text,
    label_words,
)
from softprompt.tasks.generation import GenerationOptions
from softprompt.tasks.rows import Row, as_text, as_unicode, get_cell, map_rows, normalize_name
from softprompt.tasks.template import Field, parse, show
from softprompt.tasks.versions import CURRENT_VERSION, RULES

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SEPARATOR = "\n\n"
MOST_DRAWS = 64
LONGEST_TEXT = 10**6
MAX_SAVED_BYTES = 40 * 2**20
"""The most that a task takes of a file's header: as JSON in UTF-8, quoted as a JSON string."""
MOST_SHOWN = 2**25
"""Characters in all of a task's demonstrations, once they fill its template."""


class Task:
    """A template, and either answers to choose from or free text to generate.

    Args:
        template: Text with `{column}` fields, and optionally `{soft}`, `{soft:N}` and `{mask}`.
        labels: Label names, or a dict from each name to its word, phrase or list of synonyms.
        target: The answer's column; by default `"label"` with labels or choices, else `"target"`.
        choices: The column that lists each row's own options, or a list of columns with one each.
        normalize: Score an option by the mean of its tokens' log-probabilities, not their sum.
        regression: Predict a number between two labels, as in `labels={0: "No", 5: "Yes"}`.
        instruction: Text that comes before any demonstrations and the filled template.
        demonstrations: Rows with their answers, which are shown before each row, in this order.
        nearest: Show only this many demonstrations: the most like the row, with the nearest last.
        draws: Show one demonstration of each label, drawn from the half most like the row, and
            average the scores over this many draws, as in LM-BFF.
        embedder: The sentence encoder that judges that likeness.
        separator: What stands between the instruction, each demonstration and the row.
        calibrate: Divide out the probabilities that the task gives to an input with no content.
        chat: Send the whole text as the user's turn in the model's chat template.
        system: The system message of a chat task.
        generation: Default options for generating, such as `{"num_beams": 5}`.
        max_length: The most tokens that a row may take; by default the backbone's limit.
    """

    def __init__(
        self,
        template: str,
        labels: Iterable[Label] | Mapping[Any, Any] | None = None,
        target: str | None = None,
        *,
        choices: str | Sequence[str] | None = None,
        normalize: bool = True,
        regression: bool = False,
        instruction: str | None = None,
        demonstrations: Iterable[Mapping[str, Any]] = (),
        nearest: int | None = None,
        draws: int | None = None,
        embedder: str = EMBEDDER,
        separator: str = SEPARATOR,
        calibrate: bool = False,
        chat: bool = False,
        system: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        chat_date: str | None = None,
        generation: Mapping[str, Any] | None = None,
        max_length: int | None = None,
        rendering_version: int = CURRENT_VERSION,
    ) -> None:
        _require(str, template=template, embedder=embedder, separator=separator)
        _require(str | None, target=target, instruction=instruction, system=system)
        _require(bool, normalize=normalize, regression=regression, calibrate=calibrate, chat=chat)
        _require(Mapping | None, generation=generation)
        _require(str | list | tuple | None, choices=choices)
        self.template, self.pieces = template, parse(template)
        self.columns = list(dict.fromkeys(p.column for p in self.pieces if isinstance(p, Field)))
        self.verbalizer = {} if labels is None else label_words(labels)
        self.labels = list(self.verbalizer)
        self.choices = choices if isinstance(choices, str | None) else list(choices)
        self.target = target or ("label" if self.labels or choices else "target")
        self.normalize, self.regression, self.calibrate = normalize, regression, calibrate
        self.instruction, self.separator, self.embedder = instruction, separator, embedder
        self.chat, self.system = chat, system
        self.rendering_version = require_count("rendering_version", rendering_version, 1, 2)
        self.rules = RULES[rendering_version]
        self.chat_options = dict(chat_options or {})
        self.chat_date = chat_date
        if chat and chat_date is None and self.rules.follows_assistant_turn:
            self.chat_date = datetime.date.today().isoformat()
        self.nearest = None if nearest is None else require_count("nearest", nearest)
        self.draws = None if draws is None else require_count("draws", draws, most=MOST_DRAWS)
        self.max_length = None if max_length is None else require_count("max_length", max_length)
        parsed = GenerationOptions.parse(generation or {})
        self.generation = {
            name: getattr(parsed, name) for name, v in (generation or {}).items() if v is not None
        }
        self.answers = self._answers()
        self.demonstrations = self._demonstrations(demonstrations)
        self._check()

    def __repr__(self) -> str:
        options = {**self.to_dict(), "labels": self.labels or None}
        shown = (
            f"{name}={short_repr(value)}" for name, value in options.items() if name != "template"
        )
        return f"Task({self.template!r}, {', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.to_dict() == other.to_dict()

    @property
    def scored(self) -> Scored | None:
        """How the task chooses its answer, unless it generates one."""
        return self.answers if isinstance(self.answers, Scored) else None

    @property
    def needs(self) -> list[str]:
        """The columns of a row that holds its answer."""
        return [*self.columns, self.target]

    def replace(self, **changes: Any) -> "Task":
        """A copy with other options, as in `task.replace(demonstrations=rows)`."""
        return Task(**{**self.to_dict(), "labels": self.verbalizer or None, **changes})

    def rendered_like(self, other: "Task") -> "Task":
        """A copy with the `rendering_version` and `chat_date` of an earlier task."""
        return self.replace(rendering_version=other.rendering_version, chat_date=other.chat_date)

    def to_dict(self) -> dict[str, Any]:
        """The task as JSON values, less the options that have their default."""
        values: dict[str, Any] = {
            "template": self.template,
            "labels": [[name, list(words)] for name, words in self.verbalizer.items()],
            "target": self.target,
        }
        for name, option in inspect.signature(Task).parameters.items():
            value = getattr(self, name)
            if name not in values and value not in (option.default, [], {}):
                values[name] = value
        if self.generation:
            values["generation"] = {
                name: list(v) if isinstance(v, tuple) else v for name, v in self.generation.items()
            }
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], format_version: int = 2) -> "Task":
        if format_version == 1:
            values = {**values, "rendering_version": 1}
        # Labels are saved as pairs, since JSON's keys can't be numbers.
        return cls(**{**values, "labels": dict(values["labels"]) or None})

    def fields(self, row: Row) -> dict[str, str]:
        """The text that a row gives to each of the template's fields."""
        if not isinstance(row, str):
            return {column: as_text(get_cell(row, column), column) for column in self.columns}
        if len(self.columns) > 1:
            raise SoftpromptError(
                f"expected a dict with {format_list(self.columns)}, but found a single string."
            )
        return {self.columns[0]: as_text(row, self.columns[0])}

    def check_row(self, row: Row) -> None:
        """Refuse a row that lacks a field or a usable answer. This needs no model."""
        self.fields(row)
        self.answers.reference(row)

    def spell(self, row: Row | None = None) -> str:
        """As plain text: the instruction, the demonstrations and then any row, less its answer."""
        shots = [
            show(self.pieces, self.fields(r), self.answers.answer_text(r))
            for r in self.demonstrations
        ]
        own = [] if row is None else [show(self.pieces, self.fields(row), "").rstrip(" ")]
        return self.separator.join([*filter(None, [self.instruction]), *shots, *own])

    def sample_row(self, text: str = "a") -> dict[str, Any]:
        """A row that the task can answer."""
        return dict.fromkeys(self.columns, text) | self._as_cells(f"option {n}" for n in "ab")

    def _as_cells(self, options: Iterable[str]) -> dict[str, Any]:
        if isinstance(self.choices, str):
            return {self.choices: list(options)}
        return dict(zip(self.choices or (), chain(options, repeat("")), strict=False))

    def _answers(self) -> Answers:
        if self.choices is None:
            if self.regression:
                return Scale(self.target, self.verbalizer)
            return Labels(self.target, self.verbalizer) if self.labels else Text(self.target)
        if self.labels or self.regression:
            raise SoftpromptError("With choices=, rows bring their own options. Leave labels out.")
        if not self.choices or not all(isinstance(column, str) for column in self.choices):
            raise SoftpromptError(f"choices must name columns, but is {short_repr(self.choices)}.")
        return Choices(self.target, self.choices)

    def _demonstrations(self, rows: Any) -> list[dict[str, Any]]:
        """Only the cells that are shown, since they are saved and shared with the task."""
        if (
            isinstance(rows, str | Mapping)
            or not isinstance(rows, Iterable)
            or hasattr(rows, "iloc")
        ):
            raise SoftpromptError(
                f"demonstrations must be a list of dicts, but is {short_repr(rows)}. "
                "sp.recipes.draw(task, data, count) takes them from any data."
            )

        def kept(row: Any) -> dict[str, Any]:
            if not isinstance(row, Mapping):
                raise SoftpromptError(
                    f"expected a dict with its answer, but found {short_repr(row)}."
                )
            options = self.answers.options(row) if isinstance(self.answers, Choices) else ()
            answer = self.scored.kept(row) if self.scored else self.answers.answer_text(row)
            return {**self.fields(row), **self._as_cells(options), self.target: answer}

        rows = list(rows)
        return map_rows(kept, rows, (f"Demonstration {n + 1}" for n in range(len(rows))))

    def _check(self) -> None:
        if not self.columns:
            raise SoftpromptError(
                f"The template {short_repr(self.template)} has no field. Add one, such as {{text}}."
            )
        if normalize_name(self.target) in map(normalize_name, self.columns):
            raise SoftpromptError(
                f"The template shows the model its answer, {{{self.target}}}. Remove that field "
                "(use {mask} to place the answer), or name another column with target=."
            )
        if self.system is not None and not self.chat:
            raise SoftpromptError("system= is a message in a chat template, so pass chat=True too.")
        fields = [piece.column for piece in self.pieces if isinstance(piece, Field)]
        shown = sum(len(row[column]) for row in self.demonstrations for column in fields)
        if shown + len(self.demonstrations) * len(self.template + self.separator) > MOST_SHOWN:
            raise SoftpromptError(
                f"The demonstrations fill over {MOST_SHOWN:,} characters. Give fewer."
            )
        if self.nearest and not self.demonstrations:
            raise SoftpromptError("nearest= picks among demonstrations=, so give some.")
        if self.draws and (self.nearest or not (self.labels and self.demonstrations)):
            raise SoftpromptError("draws= needs labels and demonstrations=, and no nearest=.")
        if self.calibrate and not self.scored:
            raise SoftpromptError("calibrate= corrects probabilities, so give labels or choices.")


def _require(expected: Any, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, expected):
            kind = getattr(expected, "__name__", expected)
            raise SoftpromptError(f"A task's {name} must be {kind}, but is {short_repr(value)}.")
        if isinstance(value, str) and len(as_unicode(value, name)) > LONGEST_TEXT:
            raise SoftpromptError(
                f"A task's {name} has at most {LONGEST_TEXT:,} characters, not {len(value):,}."
            )
