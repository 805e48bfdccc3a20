"""A table's columns, and what their names and values suggest about them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from softprompt.data.records import is_conversation
from softprompt.tasks import Label
from softprompt.tasks.cells import parse_nested, parse_span
from softprompt.tasks.messages import ROLES
from softprompt.tasks.rows import Row, find_cell, is_blank_cell, normalize_label, normalize_name

MIN_ROWS_PER_LABEL = 3
MAX_LABEL_WORDS = 5

TEXT_ANSWER_NAMES = ("answer", "answers", "output", "completion", "response")
ANSWER_NAMES = ("label", "target", "labels", *TEXT_ANSWER_NAMES)
_MAX_KEY_DEPTH = 4
_INPUT_NAME = re.compile(
    r"text|sentence|premise|hypothesis|question|query|prompt|instruction|input|context"
    r"|choice|option|ending|tokens|words"
)
# These name an input if they hold prose, but may as well hold a category that leaks the label.
_PROSE_INPUT_NAME = re.compile(
    r"passage|paragraph|story|article|document|message|review|body|content"
    r"|title|headline|subject|description|abstract|source"
)
_METADATA_NAME = re.compile(
    r"(.*[ ._-])?(id|idx|index|uid|uuid|guid|date|timestamp|url|(created|updated)[ _]at)"
    r"|task|split|domain|references|unnamed.*|__.*|#|"
    r"|(earlier )*(prediction|probabilities|(prediction|probability) of .*)"
    # These explain the answer, so a row to predict won't have them.
    r"|rationale|explanation|supporting[ _]facts"
)
_LABEL_LIST_NAME = re.compile(r"(.*[ _-])?(labels|tags|intents|topics|categories|classes)")
_NUMBERING = re.compile(r"[#\d]+|[ _-][a-d]$")


@dataclass(frozen=True)
class Column:
    """A column's name, and its value in each row: None where a row lacks it or it is blank."""

    name: str
    values: list[object]

    @cached_property
    def key(self) -> str:
        """The name without its case and spacing."""
        return normalize_name(self.name)

    @cached_property
    def stem(self) -> str:
        """The name without its numbering: `sentence` for `sentence1` and `Sentence_A`."""
        return _NUMBERING.sub("", self.key).strip(" _-")

    @cached_property
    def filled(self) -> list[object]:
        return [value for value in self.values if value is not None]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each value comes, whatever its case and spacing."""
        return Counter(map(normalize_name, self.filled))

    @cached_property
    def parsed(self) -> "Column":
        """The column with lists or objects for cells, if every cell spells one out as text."""
        values = []
        for value in self.values:
            values.append(parse_nested(value))
            if isinstance(values[-1], str):
                return self
        return Column(self.name, values)

    @cached_property
    def items(self) -> "Column":
        """The items of all of the column's lists, as one column."""
        return Column(self.name, [item for value in self.filled for item in as_list(value)])

    @cached_property
    def is_scalar(self) -> bool:
        """Whether each cell is a text or a number, and not a list or an object."""
        return all(isinstance(value, Label) for value in self.filled)

    @property
    def is_binary(self) -> bool:
        values = set(map(normalize_label, self.counts))
        return bool(values) and values <= {"0", "1", "false", "true"}

    @property
    def holds_lists(self) -> bool:
        return any(isinstance(value, list) for value in self.filled)

    @property
    def holds_spans(self) -> bool:
        items = self.parsed.items.filled
        return bool(items) and all(map(is_span, items))

    @property
    def holds_conversations(self) -> bool:
        return any(map(is_conversation, self.parsed.filled))

    @property
    def last_roles(self) -> set[str]:
        """Who has the last word in the column's conversations: `"user"`, `"assistant"` or both."""
        roles = set()
        for messages in self.parsed.filled:
            last = as_list(messages)[-1] if is_conversation(messages) else None
            if isinstance(last, Mapping):
                role = normalize_name(last.get("role") or last.get("from"))
                roles.add(ROLES.get(role, role))
        return roles

    @property
    def is_annotation(self) -> bool:
        """Whether the column holds spans or lists of labels, which are another task's answers."""
        is_label_list = _LABEL_LIST_NAME.fullmatch(self.key) and self.parsed.holds_lists
        return bool(is_label_list) or self.holds_spans

    @property
    def is_short(self) -> bool:
        return all(len(value.split()) <= MAX_LABEL_WORDS for value in self.counts)

    @property
    def repeats(self) -> bool:
        return len(self.filled) >= MIN_ROWS_PER_LABEL * len(self.counts)

    @property
    def is_categorical(self) -> bool:
        """Whether the column holds short values that repeat, as labels do."""
        return self.is_scalar and self.repeats and self.is_short

    @property
    def is_metadata(self) -> bool:
        return bool(_METADATA_NAME.fullmatch(self.key))

    @property
    def is_named_as_input(self) -> bool:
        if _PROSE_INPUT_NAME.fullmatch(self.stem):
            return not self.is_categorical
        return bool(_INPUT_NAME.fullmatch(self.stem))

    def restates(self, other: "Column") -> bool:
        """Whether this is the other column in other words, as `label_text` is beside `label`."""
        pairs = [
            (normalize_name(value), normalize_name(other_value))
            for value, other_value in zip(self.values, other.values, strict=True)
            if value is not None and other_value is not None
        ]
        distinct = set(pairs)
        values = {value for value, _ in distinct}
        other_values = {other_value for _, other_value in distinct}
        is_one_to_one = len(distinct) == len(values) == len(other_values)
        # Any two columns whose values seldom repeat are one to one, which shows nothing.
        return is_one_to_one and 2 <= len(distinct) <= len(pairs) / 2

    def ends_with(self, other: "Column") -> bool:
        """Whether each cell ends with the other's, as a finished prompt ends with its answer."""
        return all(
            str(value).rstrip().endswith(str(other_value).strip())
            for value, other_value in zip(self.values, other.values, strict=True)
            if value is not None and other_value is not None
        )


def as_list(value: object) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def is_span(value: object) -> bool:
    """Whether this is a span, in any of the forms that `parse_span` reads."""
    if isinstance(value, Mapping):
        return parse_span(value) is not None
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int, str]


def collect_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the rows' columns in order. Rows of JSON may lack some, or vary their case."""
    by_key: dict[str, Column] = {}
    by_name: dict[str, Column] = {}
    for index, row in enumerate(rows):
        if isinstance(row, str):
            continue
        for name, value in _cells(row):
            if name not in by_name:
                column = Column(name, [None] * len(rows))
                by_name[name] = by_key.setdefault(column.key, column)
            if not is_blank_cell(value):
                by_name[name].values[index] = value
    columns = list(by_key.values())
    for column in columns:
        # Labelling tools export an empty list of comments or relations with every row.
        if all(value is None or value == [] for value in column.values):
            column.values[:] = [None] * len(rows)
    return columns


def column_of(rows: Sequence[Row], name: str) -> Column:
    """Return one column, which may be a dict that `collect_columns` opens, or a key inside one."""
    cells = [find_cell(row, name) for row in rows]
    return Column(name, [None if is_blank_cell(cell) else cell for cell in cells])


def _cells(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A row's cells, with a dict's keys as columns of their own, such as `fields.body`."""
    for key, value in row.items():
        name = f"{prefix}{key}"
        if _holds_columns(name, value):
            yield from _cells(value, f"{name}.")
        else:
            yield name, value


def _holds_columns(name: str, value: object) -> bool:
    """Whether a cell is a dict of further cells, and not one answer, such as probabilities."""
    if not isinstance(value, Mapping) or name.count(".") >= _MAX_KEY_DEPTH:
        return False
    key = normalize_name(name)
    if key in ANSWER_NAMES or _METADATA_NAME.fullmatch(key) or "answer_start" in value:
        return False
    are_numbers = all(isinstance(item, int | float) for item in value.values())
    return not are_numbers and not is_span(value)


def with_names(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have these names, in the order of the names."""
    by_key = {column.key: column for column in columns}
    return [by_key[key] for key in dict.fromkeys(map(normalize_name, names)) if key in by_key]


def without(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have none of these names."""
    keys = set(map(normalize_name, names))
    return [column for column in columns if column.key not in keys]
