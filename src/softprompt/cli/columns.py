"""Decide which of a table's columns holds the answer, and which the model is shown.

A column's name decides where it is a usual one. What its name and values leave open is asked
of the user, since a wrong guess trains a wrong task and nothing would look amiss.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from softprompt.cli.doubts import Reading, doubt
from softprompt.data.records import is_conversation
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks import Label
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.rows import Row, normalize_label, normalize_name
from softprompt.tasks.template import escape

MIN_ROWS_PER_LABEL = 3
MAX_LABEL_WORDS = 5

TEXT_ANSWER_NAMES = ("answer", "answers", "output", "completion", "response")
_ANSWER_NAMES = ("label", "target", "labels", *TEXT_ANSWER_NAMES)
# An earlier run's `prediction` may be all the labels that there are.
_FALLBACK_ANSWER_NAMES = ("references", "prediction")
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
    r"(.*[ _-])?(id|idx|index|uid|uuid|guid|date|timestamp|url)|(created|updated)[ _]at"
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
    """Whether this is `{"start", "end", "label"}`, or `[start, end, label]` as doccano writes."""
    if isinstance(value, Mapping):
        return {"start", "end", "label"} <= value.keys()
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int, str]


def collect_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the rows' columns in order. Rows of JSON may lack some, or vary their case."""
    by_key: dict[str, Column] = {}
    by_name: dict[str, Column] = {}
    for index, row in enumerate(rows):
        if isinstance(row, str):
            continue
        for name, value in row.items():
            if name not in by_name:
                column = Column(name, [None] * len(rows))
                by_name[name] = by_key.setdefault(column.key, column)
            if not _is_empty(value):
                by_name[name].values[index] = value
    return list(by_key.values())


def _is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value  # Only NaN differs from itself.


def with_names(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have these names, in the order of the names."""
    by_key = {column.key: column for column in columns}
    return [by_key[key] for key in dict.fromkeys(map(normalize_name, names)) if key in by_key]


def without(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have none of these names."""
    keys = set(map(normalize_name, names))
    return [column for column in columns if column.key not in keys]


def choose_target(columns: Sequence[Column], shown: Sequence[str]) -> str:
    """Return the name of the answer's column. `shown` are those that options give to the model."""
    unseen = without(columns, shown)
    named = with_names(unseen, _ANSWER_NAMES) or with_names(unseen, _FALLBACK_ANSWER_NAMES)[:1]
    if named and len(columns) > 1:
        first, *others = named
        rivals = [column for column in others if column.filled and not column.restates(first)]
        if rivals:
            raise _target_doubt([first, *rivals])
        return first.name

    candidates = [column for column in unseen if column.filled and not column.is_metadata]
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
    if not shown and len(unexplained) == len(candidates):
        # No name tells anything, as with `v1,v2`. A lone column of categories is then the answer.
        categorical = [c for c in candidates if c.is_categorical or c.is_annotation]
        # If its name is one of its values, the line that was taken for a header is a row.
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
    if not conversations or with_names(others, _ANSWER_NAMES):
        return None
    if shown:
        is_lone_field = len(set(shown)) == 1 and with_names(conversations, shown)
        return shown[0] if is_lone_field else None
    # Many chat files repeat the first turn as `prompt`. Any other column may matter.
    others = without(others, ["prompt"])
    if len(conversations) == 1 and not others:
        return conversations[0].name
    raise doubt(
        f"{conversations[0].name!r} holds conversations, but it isn't clear what to do with "
        f"{format_list(column.name for column in [*conversations[1:], *others])}.",
        [
            Reading(["--template", bare_template([column.name])], "learn these turns alone")
            for column in conversations
        ],
        "A system message goes first among the turns. For any other task, give a --target.",
    )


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
        raise SoftpromptError(
            f"Found no column that holds input among {format_list(c.name for c in columns)}. "
            "An input is a text or a number. Fill one in, or name it in a --template."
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
    if nested:
        note += f" A template can't show the lists or objects in {format_list(nested)}."
    names = format_list(column.name for column in doubtful)
    return doubt(f"It isn't clear whether the model should see {names}.", readings, note)


def build_template(inputs: Sequence[str], target: str) -> str:
    """Return a template with a line `Column: {column}` for each input, and one for the answer."""
    lines = [f"{as_words(name).capitalize()}: {_field(name)}" for name in inputs]
    lines.append(f"{escape(as_words(target).capitalize())}:")
    return "\n".join(lines)


def bare_template(inputs: Sequence[str]) -> str:
    """Return a template that is only the inputs, with a line for each."""
    return "\n".join(map(_field, inputs))


def _field(name: str) -> str:
    if re.search(r"[{}]|^(mask$|soft(:|$))", name.strip()):
        raise SoftpromptError(f"A template can't name the column {name!r}. Rename it.")
    return f"{{{name}}}"


def as_words(name: object) -> str:
    """Return a column's or label's name as the model reads it: `top_up` is `top up`."""
    return " ".join(str(name).replace("_", " ").split()) or str(name)
