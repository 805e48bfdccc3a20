"""Decide which of a table's columns holds the answer, and which the model is shown.

A column's name decides where it is a usual one. What its name and values leave open is asked
of the user, since a wrong guess trains a wrong task and nothing would look amiss.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from softprompt.cli.doubts import Reading, doubt
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks import Label
from softprompt.tasks.rows import Row, normalize_name
from softprompt.tasks.template import escape

MIN_ROWS_PER_LABEL = 3
MAX_LABEL_WORDS = 5

TEXT_ANSWER_NAMES = ("answer", "answers", "output", "completion", "response")
_ANSWER_NAMES = ("label", "target", "labels", *TEXT_ANSWER_NAMES)
# An earlier run's `prediction` may be all the labels that there are.
_FALLBACK_ANSWER_NAMES = ("references", "prediction")
_INPUT_NAME = re.compile(
    r"text|sentence|premise|hypothesis|question|query|prompt|instruction|input|context"
    r"|choice|option|ending"
)
# These name an input if they hold prose, but may as well hold a category that leaks the label.
_PROSE_INPUT_NAME = re.compile(
    r"passage|paragraph|story|article|document|message|review|body|content"
    r"|title|headline|subject|description|abstract|source"
)
_METADATA_NAME = re.compile(
    r"(.*[ _-])?(id|idx|index|uid|uuid|guid|date|timestamp|url)|(created|updated)[ _]at"
    r"|task|split|domain|references|unnamed.*|__.*|#|"
    r"|(earlier )*(prediction|probability of .*)"
    # These explain the answer, so a row to predict won't have them.
    r"|rationale|explanation|supporting[ _]facts"
)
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

    @property
    def is_scalar(self) -> bool:
        """Whether each cell is a text or a number, and not a list or an object."""
        return all(isinstance(value, Label) for value in self.filled)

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


def without(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """Return the columns that have none of these names."""
    keys = set(map(normalize_name, names))
    return [column for column in columns if column.key not in keys]


def choose_target(columns: Sequence[Column], shown: Sequence[str]) -> str:
    """Return the name of the answer's column. `shown` are those that options give to the model."""
    unseen = without(columns, shown)
    named = _with_names(unseen, _ANSWER_NAMES) or _with_names(unseen, _FALLBACK_ANSWER_NAMES)[:1]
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
        if column is candidates[-1] or column.is_short:
            return column.name
        raise _target_doubt(candidates)
    if not shown and len(unexplained) == len(candidates):
        # No name tells anything, as with `v1,v2`. A lone column of categories is then the answer.
        categorical = [column for column in candidates if column.is_categorical]
        # If its name is one of its values, the line that was taken for a header is a row.
        if len(categorical) == 1 and categorical[0].key not in categorical[0].counts:
            return categorical[0].name
    raise _target_doubt(unexplained or candidates)


def _with_names(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    by_key = {column.key: column for column in columns}
    return [by_key[name] for name in names if name in by_key]


def _target_doubt(candidates: Sequence[Column]) -> SoftpromptError:
    return doubt(
        f"The answer could be in any of {format_list(column.name for column in candidates)}.",
        [
            Reading(["--target", column.name], f"such as {format_list(column.filled[:1])}")
            for column in candidates
        ],
        "If these are not the columns' names, the table has no header: name them with --columns.",
    )


def choose_inputs(columns: Sequence[Column], target: Column) -> list[str]:
    """Return the names of the columns, among these, that the model is shown."""
    candidates = [
        column
        for column in without(columns, [target.name])
        if column.filled
        and not column.is_metadata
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
        raise _inputs_doubt(texts, doubtful, target.name)
    return [column.name for column in candidates]


def _inputs_doubt(
    texts: Sequence[Column], doubtful: Sequence[Column], target: str
) -> SoftpromptError:
    every = [column.name for column in texts]
    certain = [column.name for column in without(texts, [column.name for column in doubtful])]
    subsets = [certain] if certain else [[name] for name in every[:6]]
    if every not in subsets:
        subsets.append(every)
    readings = [
        Reading(
            ["--target", target, "--template", build_template(names, target)],
            f"show {format_list(names)}",
        )
        for names in subsets
    ]
    nested = [column.name for column in doubtful if not column.is_scalar]
    note = "Show only what a new row will have, and nothing that gives its answer away."
    if nested:
        note += f" A template can't show the lists or objects in {format_list(nested)}."
    names = format_list(column.name for column in doubtful)
    return doubt(f"It isn't clear whether the model should see {names}.", readings, note)


def build_template(inputs: Sequence[str], target: str) -> str:
    """Return a template with a line `Column: {column}` for each input, and one for the answer."""
    lines = []
    for name in inputs:
        if re.search(r"[{}]|^(mask$|soft(:|$))", name.strip()):
            raise SoftpromptError(f"A template can't name the column {name!r}. Rename it.")
        lines.append(f"{as_words(name).capitalize()}: {{{name}}}")
    lines.append(f"{escape(as_words(target).capitalize())}:")
    return "\n".join(lines)


def as_words(name: object) -> str:
    """Return a column's or label's name as the model reads it: `top_up` is `top up`."""
    return " ".join(str(name).replace("_", " ").split()) or str(name)
