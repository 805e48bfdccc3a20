"""A task in words: its template, labels and options, and how it reads a row."""

import math
import unicodedata
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from softprompt.errors import SoftpromptError, brief, listing, require_count
from softprompt.tasks.generation import Generation
from softprompt.tasks.template import Field, parse

Label = str | int | float
Row = Mapping[str, Any] | str


class Task:
    """A template, and either labels to choose from or free text to generate.

    Args:
        template: Text with `{column}` fields, and optionally `{soft}`, `{soft:N}` and `{mask}`.
        labels: Label names, or a dict from each name to its word, phrase or list of synonyms.
        target: The answer's column; by default `"label"` with labels, else `"target"`.
        chat: Send the filled template as the user's turn in the model's chat template.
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
        chat: bool = False,
        system: str | None = None,
        generation: Mapping[str, Any] | None = None,
        max_length: int | None = None,
    ) -> None:
        _require("template", template, str)
        _require("target", target, str | None)
        _require("chat", chat, bool)
        _require("system", system, str | None)
        _require("generation", generation, Mapping | None)
        if system is not None and not chat:
            raise SoftpromptError("system= is a message in a chat template, so pass chat=True too.")
        self.template = template
        self.pieces = parse(template)
        self.columns = list(dict.fromkeys(p.column for p in self.pieces if isinstance(p, Field)))
        self.verbalizer = {} if labels is None else _verbalizer(labels)
        self.labels = list(self.verbalizer)
        self.target = target or ("label" if self.labels else "target")
        self.chat = chat
        self.system = system
        parsed = Generation.parse(generation or {})
        self.generation = {
            name: getattr(parsed, name) for name, v in (generation or {}).items() if v is not None
        }
        self.max_length = None if max_length is None else require_count("max_length", max_length)
        if not self.columns:
            raise SoftpromptError(
                f"The template {brief(template)} has no field. Add one, such as {{text}}."
            )
        if fold(self.target) in map(fold, self.columns):
            raise SoftpromptError(
                f"The template shows the model its answer, {{{self.target}}}. Remove that field "
                "(use {mask} to place the answer), or name another column with target=."
            )
        self._exact = {str(label): index for index, label in enumerate(self.labels)}
        self._folded: dict[str, list[int]] = {}
        for index, label in enumerate(self.labels):
            self._folded.setdefault(fold(label), []).append(index)

    def __repr__(self) -> str:
        return f"Task({self.template!r}, labels={self.labels or None}, target={self.target!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """The task as JSON values. Labels are pairs, since JSON's keys can't be numbers."""
        return {
            "template": self.template,
            "labels": [[name, list(words)] for name, words in self.verbalizer.items()],
            "target": self.target,
            "chat": self.chat,
            "system": self.system,
            "generation": {
                name: list(value) if isinstance(value, tuple) else value
                for name, value in self.generation.items()
            },
            "max_length": self.max_length,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Task":
        return cls(**{**values, "labels": dict(values["labels"]) or None})

    def fields(self, row: Row) -> dict[str, str]:
        """The text that a row gives to each of the template's fields."""
        if not isinstance(row, str):
            return {column: _text(cell(row, column), column) for column in self.columns}
        if len(self.columns) > 1:
            raise SoftpromptError(
                f"expected a dict with {listing(self.columns)}, but found a single string."
            )
        return {self.columns[0]: _text(row, self.columns[0])}

    def sample_row(self, text: str = "a") -> dict[str, Any]:
        """A row that the task can answer."""
        return dict.fromkeys(self.columns, text)

    def decide(self, probabilities: Mapping[Label, float]) -> Label:
        return max(probabilities, key=probabilities.__getitem__)

    def label_index(self, row: Row) -> int:
        value = cell(row, self.target)
        # A class from `datasets` has both a name and a number, and the task may use either.
        for text in (_text(value, self.target), str(getattr(value, "number", value))):
            if text in self._exact:
                return self._exact[text]
            if len(matches := self._folded.get(fold(text), [])) == 1:
                return matches[0]
        raise SoftpromptError(
            f"expected one of the labels {listing(self.labels)} in {self.target!r}, but found "
            f"{brief(value)}. Correct the row, or name the labels as the data does, as in "
            "labels={0: 'bad', 1: 'good'}."
        )

    def references(self, row: Row) -> list[str]:
        """Every accepted answer to a generating row."""
        several = find_column(row, "references") and not find_column(row, self.target)
        column = "references" if several else self.target
        value = cell(row, column)
        values = value if isinstance(value, list | tuple) else [value]
        texts = [_text(value, column).strip() for value in values]
        if not any(texts):
            raise SoftpromptError(f"expected an answer in {column!r}, but it is empty.")
        return [text for text in texts if text]


def fold(name: object) -> str:
    """A column or label's name without the case, spaces and Unicode forms that people vary."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def find_column(row: Row, column: str) -> str | None:
    if isinstance(row, str):
        return None
    if column in row:
        return column
    matches = [name for name in row if fold(name) == fold(column)]
    return matches[0] if len(matches) == 1 else None


def cell(row: Row, column: str) -> Any:
    name = find_column(row, column)
    if name is None or isinstance(row, str):
        found = "a single string" if isinstance(row, str) else listing(row)
        raise SoftpromptError(
            f"expected the column {brief(column)}, but found {found}. "
            "Rename the column, or change the task's template or target."
        )
    return row[name]


def _text(value: object, column: str) -> str:
    if not (isinstance(value, str) or (isinstance(value, Real) and not math.isnan(value))):
        raise SoftpromptError(f"expected text in {column!r}, but found {brief(value)}.")
    return _unicode(str(value), column)


def _unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SoftpromptError(
            f"expected Unicode text in {name!r}, but found half of a character (a lone surrogate)."
        ) from None
    return text


def _require(name: str, value: object, expected: Any) -> None:
    if not isinstance(value, expected):
        kind = getattr(expected, "__name__", expected)
        raise SoftpromptError(f"A task's {name} must be {kind}, but is {brief(value)}.")
    if isinstance(value, str):
        _unicode(value, name)


def _verbalizer(labels: Any) -> dict[Label, tuple[str, ...]]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise SoftpromptError(f"labels must be a list or a dict, but is {brief(labels)}.")
    if isinstance(labels, set | frozenset):
        labels = sorted(labels, key=str)  # A set's order differs between processes.
    pairs = labels.items() if isinstance(labels, Mapping) else [(n, str(n)) for n in labels]
    verbalizer: dict[Label, tuple[str, ...]] = {}
    for name, words in pairs:
        name = name.item() if hasattr(name, "item") else name  # NumPy's scalars aren't JSON.
        words = words if isinstance(words, list | tuple) else [words]
        if not isinstance(name, Label) or name in verbalizer:
            raise SoftpromptError(
                f"Each label needs a name of its own, as text or a number; found {brief(name)}."
            )
        if not words or not all(isinstance(word, str) and word.strip() for word in words):
            raise SoftpromptError(
                f"Expected a word, a phrase or a list of them for the label {brief(name)}, "
                f"but found {brief(words)}."
            )
        verbalizer[name] = tuple(dict.fromkeys(_unicode(word.strip(), "labels") for word in words))
    if len(verbalizer) < 2:
        raise SoftpromptError(
            f"Classifying needs at least two labels, but found {listing(verbalizer)}. "
            "To generate text, leave labels out."
        )
    return verbalizer
