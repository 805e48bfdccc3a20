"""A task in words: its template, answers and options."""

import datetime
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.tasks.answers import (
    Answers,
    Choices,
    Conversation,
    Label,
    Labels,
    MultiLabel,
    Regression,
    Scored,
    Text,
    parse_labels,
)
from softprompt.tasks.answers.extraction import make_extraction
from softprompt.tasks.chat import parse_chat_date, parse_chat_options
from softprompt.tasks.generation import GenerationOptions
from softprompt.tasks.options import (
    check_extraction,
    check_options,
    list_demonstrations,
    parse_threshold,
    require_choice,
    require_type,
)
from softprompt.tasks.rows import Row, as_unicode, get_cell, map_rows
from softprompt.tasks.template import SEPARATOR, Field, parse, show
from softprompt.tasks.versions import CURRENT_VERSION, RULES

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LONG_TEXTS = ("keep_start", "keep_end", "windows")
TAG_SCHEMES = ("bio", "plain")
MAX_DRAWS = 64
MAX_DEMONSTRATION_CHARACTERS = 2**25
"""Characters in all of a task's demonstrations, once they fill its template."""
MAX_SAVED_BYTES = 40 * 2**20
"""The most that a task takes of a file's header: as JSON in UTF-8, quoted as a JSON string."""


class Task:
    """A template, and either answers to choose from or free text to generate.

    Args:
        template: Text with `{column}` fields, and optionally `{soft}`, `{soft:N}` and `{mask}`.
        labels: Label names, or a dict from each name to its word, phrase or list of synonyms.
        target: The answer's column; by default `"label"` with labels or choices, else `"target"`.
        choices: The column that lists each row's own options, or a list of columns with one each.
        normalize: Score an option by the mean of its tokens' log-probabilities, not their sum.
        regression: Predict a number between two labels, as in `labels={0: "No", 5: "Yes"}`.
        multi_label: The answer is a list of labels, perhaps empty. A row gives it as a list, as a
            0/1 vector, as text, or as a 0/1 column for each label.
        label_separator: What stands between several labels in a cell of text, such as `";"`.
        threshold: Predict None where the likeliest answer has a lower probability than this. With
            `multi_label`, it is the probability from which a label is given, and by default 0.5.
        extract: The column in which the answer is found. With labels, the answer is labelled spans
            of it, or a tag for each word if it holds a list of words. With none, it is one piece.
        tag_scheme: `"bio"` for tags such as `B-city`, or `"plain"` for one label on each word.
        long_texts: What is read of a row that doesn't fit: `"keep_start"`, `"keep_end"`, or
            `"windows"`, which scores overlapping windows. `extract` always uses windows.
        instruction: Text that comes before any demonstrations and the filled template.
        demonstrations: Rows with their answers, which are shown before each row, in this order.
        nearest: Show only this many demonstrations: the most like the row, with the nearest last.
            One with the row's own text is never shown.
        draws: Show one demonstration of each label, drawn from the half most like the row, and
            average the scores over this many draws, as in LM-BFF.
        embedder: The sentence encoder that judges that likeness.
        separator: What stands between the instruction, each demonstration and the row.
        calibrate: Divide out the probabilities that the task gives to an input with no content.
        chat: Send the text as the user's turn in the model's chat template. Demonstrations are
            earlier turns.
        system: The system message of a chat task.
        chat_options: Further arguments for the tokenizer's `apply_chat_template`, such as
            `{"reasoning_effort": "low"}`.
        chat_date: The date that a chat template prints as today's, such as `"2025-07-31"`. It
            defaults to the day on which the task is made, and is saved with it.
        generation: Default options for generating, such as `{"num_beams": 5}`.
        max_length: The most tokens that a row may take; by default the backbone's limit.
        rendering_version: The rules by which rows become tokens. A task from a file of format 1
            has 1, so that its prompt keeps the tokens on which it was trained.
    """

    def __init__(
        self,
        template: str,
        labels: Iterable[Label] | Mapping[Any, str | Sequence[str]] | None = None,
        target: str | None = None,
        *,
        choices: str | Sequence[str] | None = None,
        normalize: bool = True,
        regression: bool = False,
        multi_label: bool = False,
        label_separator: str | None = None,
        threshold: float | None = None,
        extract: str | None = None,
        tag_scheme: str = "bio",
        long_texts: str = "keep_start",
        instruction: str | None = None,
        demonstrations: Iterable[Row] = (),
        nearest: int | None = None,
        draws: int | None = None,
        embedder: str = EMBEDDER,
        separator: str = SEPARATOR,
        calibrate: bool = False,
        chat: bool = False,
        system: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        chat_date: str | None = None,
        generation: Mapping[str, object] | None = None,
        max_length: int | None = None,
        rendering_version: int = CURRENT_VERSION,
    ) -> None:
        require_type(str, template=template, embedder=embedder, separator=separator)
        require_type(str | None, target=target, instruction=instruction, extract=extract)
        require_type(
            str | None, system=system, chat_date=chat_date, label_separator=label_separator
        )
        require_type(bool, normalize=normalize, regression=regression)
        require_type(bool, calibrate=calibrate, chat=chat, multi_label=multi_label)
        require_type(Mapping | None, generation=generation, chat_options=chat_options)
        require_type(str | list | tuple | None, choices=choices)
        self.rendering_version = require_count(
            "rendering_version", rendering_version, 1, CURRENT_VERSION
        )
        self.rules = RULES[self.rendering_version]

        self.template = template
        self.pieces = parse(template)
        self.columns = list(dict.fromkeys(p.column for p in self.pieces if isinstance(p, Field)))
        self.instruction = instruction
        self.separator = separator
        self.max_length = None if max_length is None else require_count("max_length", max_length)

        min_labels = 1 if multi_label or extract is not None else 2
        self.verbalizer = {} if labels is None else parse_labels(labels, min_labels)
        self.labels = list(self.verbalizer)
        self.choices = choices if isinstance(choices, str | None) else list(choices)
        self.extract = extract
        self.tag_scheme = require_choice("tag_scheme", tag_scheme, TAG_SCHEMES)
        self.target = target or self._default_target()
        self.normalize = normalize
        self.regression = regression
        self.multi_label = multi_label
        self.label_separator = label_separator
        self.threshold = parse_threshold(threshold)
        self.long_texts = require_choice("long_texts", long_texts, LONG_TEXTS)
        self.calibrate = calibrate
        self.generation = GenerationOptions.check(generation or {})
        demonstration_rows = list_demonstrations(demonstrations)
        if extract is not None:
            check_extraction(self, demonstration_rows)
        self.chat = chat
        self.answers = self._make_answers(has_demonstrations=bool(demonstration_rows))

        self.system = system
        self.chat_options = parse_chat_options(chat_options or {})
        if chat_date is None and self.rules.fixes_chat_date:
            chat_date = datetime.date.today().isoformat()
        self.chat_date = parse_chat_date(chat_date) if chat and chat_date is not None else None

        self.demonstrations = self._read_demonstrations(demonstration_rows)
        self.nearest = None if nearest is None else require_count("nearest", nearest)
        self.draws = None if draws is None else require_count("draws", draws, 1, MAX_DRAWS)
        self.embedder = embedder
        check_options(self)
        self._check_size()

    def __repr__(self) -> str:
        options = {**self.to_dict(), "labels": self._label_words() or self.labels or None}
        del options["template"]
        arguments = [f"{name}={short_repr(value)}" for name, value in options.items()]
        return f"Task({self.template!r}, {', '.join(arguments)})"

    def __str__(self) -> str:
        kind = type(self.answers).__name__
        lines = [f"Task {self.template!r}", f"  answer: {kind}, from the column {self.target!r}"]
        if self.labels:
            lines.append(f"  {len(self.labels)} labels: {format_list(self.labels)}")
        if self._label_words():
            lines.append(f"  their words: {short_repr(self._label_words())}")
        for name, value in self.to_dict().items():
            if name not in ("template", "labels", "target"):
                lines.append(f"  {name}: {short_repr(value)}")
        return "\n".join(lines)

    def _label_words(self) -> dict[Label, str | list[str]]:
        """Each label's word or synonyms, unless all labels are only their own names."""
        verbalizer = self.verbalizer
        if all(list(words) == [str(label)] for label, words in verbalizer.items()):
            return {}
        return {
            label: words[0] if len(words) == 1 else list(words)
            for label, words in verbalizer.items()
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Task):
            return False
        # The same line of code makes the same task on any day.
        undated = {"chat_date": None}
        return self.to_dict() | undated == other.to_dict() | undated

    @property
    def scored(self) -> Scored | None:
        """How the task chooses among its candidates, or None if it generates its answer."""
        return self.answers if isinstance(self.answers, Scored) else None

    @property
    def needs(self) -> list[str]:
        """The columns that a labelled row needs: the template's fields, and then the target."""
        return [*self.columns, *self.answers.target_columns]

    def replace(self, **changes: Any) -> "Task":
        """Return a copy with other options, as in `task.replace(demonstrations=rows)`."""
        options = {**self.to_dict(), "labels": self.verbalizer or None}
        return Task(**options | changes)

    def scores_like(self, other: "Task") -> bool:
        """Whether two tasks give a row the same scores, whatever they then make of them."""
        if self is other:
            return True
        ignored = dict.fromkeys(["target", "threshold", "label_separator", "generation"])
        return self.to_dict() | ignored == other.to_dict() | ignored

    def rendered_like(self, other: "Task") -> "Task":
        """Return a copy with the `rendering_version` and `chat_date` of an earlier task."""
        return self.replace(rendering_version=other.rendering_version, chat_date=other.chat_date)

    def to_dict(self) -> dict[str, Any]:
        """Return the task as JSON values, less the options that have their default."""
        values: dict[str, Any] = {
            "template": self.template,
            # Pairs, since JSON's keys can't be numbers.
            "labels": [[name, list(words)] for name, words in self.verbalizer.items()],
            "target": self.target,
        }
        for name, parameter in inspect.signature(Task).parameters.items():
            value = getattr(self, name)
            if name not in values and value not in (parameter.default, [], {}):
                values[name] = value
        if "stop_strings" in self.generation:
            stop_strings = list(self.generation["stop_strings"])
            values["generation"] = {**self.generation, "stop_strings": stop_strings}
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], format_version: int = 2) -> "Task":
        """Rebuild a task from what `to_dict` gave, as found in a file of this `format_version`."""
        options = {**values, "labels": dict(values["labels"]) or None}
        if format_version == 1:
            options["rendering_version"] = 1
        return cls(**options)

    def fields(self, row: Row) -> dict[str, str]:
        """Return the text that a row gives to each of the template's fields."""
        field_text = self.answers.field_text
        if not isinstance(row, str):
            return {column: field_text(get_cell(row, column), column) for column in self.columns}
        if len(self.columns) > 1:
            raise SoftpromptError(
                f"expected a dict with {format_list(self.columns)}, but found a single string."
            )
        return {column: field_text(row, column) for column in self.columns}

    def check_input(self, row: Row) -> None:
        """Raise `SoftpromptError` if the task can't answer a row. It needs no model."""
        self.fields(row)
        self.answers.check_input(row)

    def check_row(self, row: Row) -> None:
        """Raise `SoftpromptError` if a row lacks a field or a usable answer. It needs no model."""
        self.fields(row)
        self.answers.reference(row)

    def spell(self, row: Row | None = None) -> str:
        """Return the instruction, the demonstrations and any `row`, unanswered, as plain text."""
        parts = [self.instruction] if self.instruction else []
        for demonstration in self.demonstrations:
            answer = self.answers.answer_text(demonstration)
            parts.append(show(self.pieces, self.fields(demonstration), answer))
        if row is not None:
            parts.append(show(self.pieces, self.fields(row), answer="").rstrip(" "))
        return self.separator.join(parts)

    def sample_row(self, text: str = "a") -> dict[str, object]:
        """Return a row that the task can answer, with `text` in each field."""
        return {**dict.fromkeys(self.columns, text), **self.answers.sample_cells()}

    def _default_target(self) -> str:
        if self.extract is not None:
            return "spans" if self.labels else "answers"
        return "label" if self.labels or self.choices else "target"

    def _make_answers(self, has_demonstrations: bool) -> Answers:
        """The one place where the options decide the kind of answer."""
        if self.extract is not None:
            return make_extraction(self.target, self.extract, self.verbalizer, self.tag_scheme)
        if self.multi_label:
            if not self.labels or self.choices is not None or self.regression:
                raise SoftpromptError("multi_label= needs labels, and no choices= or regression=.")
            return MultiLabel(self.target, self.verbalizer, self.label_separator, self.threshold)
        if self.choices is not None:
            if self.labels or self.regression:
                raise SoftpromptError(
                    "With choices=, rows bring their own options. Leave labels out."
                )
            return Choices(self.target, self.choices, self.normalize, self.threshold)
        if self.regression:
            return Regression(self.target, self.verbalizer)
        if self.labels:
            return Labels(self.target, self.verbalizer, self.threshold)
        is_lone_field = len(self.pieces) == 1 and len(self.columns) == 1
        adds_text = bool(self.instruction) or has_demonstrations
        if self.chat and is_lone_field and not adds_text and self.rules.reads_conversations:
            return Conversation(self.target, self.rules.strip_answer, self.columns[0])
        return Text(self.target, self.rules.strip_answer)

    def _read_demonstrations(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        locations = (f"Demonstration {index + 1}" for index in range(len(rows)))
        return map_rows(self._read_demonstration, rows, locations)

    def _read_demonstration(self, row: Row) -> dict[str, Any]:
        """Only the cells that are shown, since they are saved and shared with the task."""
        if not isinstance(row, Mapping):
            raise SoftpromptError(f"expected a dict with its answer, but found {short_repr(row)}.")
        return {**self.fields(row), **self.answers.demonstration_cells(row)}

    def _check_size(self) -> None:
        """Refuse now, and not after training, a task too large to render or to save."""
        characters = len(self.demonstrations) * len(self.template + self.separator)
        for piece in self.pieces:
            if isinstance(piece, Field):
                characters += sum(len(row[piece.column]) for row in self.demonstrations)
        if characters > MAX_DEMONSTRATION_CHARACTERS:
            raise SoftpromptError(
                f"The demonstrations fill over {MAX_DEMONSTRATION_CHARACTERS:,} characters. "
                "Give fewer."
            )
        as_json = json.dumps(self.to_dict(), ensure_ascii=False, separators=(",", ":"))
        in_header = as_unicode(json.dumps(as_json, ensure_ascii=False), "the task")
        size = len(in_header.encode())
        if size > MAX_SAVED_BYTES:
            raise SoftpromptError(
                f"A prompt file holds at most {MAX_SAVED_BYTES:,} bytes of a task's text, but this "
                f"task has {size:,}. Give fewer demonstrations."
            )
