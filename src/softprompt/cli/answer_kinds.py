"""Decide what kind of answer a column of texts or numbers holds: labels, a number or free text.

To recognise another kind, give `AnswerKind` the `Task` options that it needs, and add a case to
`infer_answer_kind` or, if its cells are lists or objects, to `nested_kinds`.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from softprompt.cli.columns import TEXT_ANSWER_NAMES, Column
from softprompt.cli.doubts import Reading, doubt
from softprompt.cli.templates import as_words
from softprompt.data.conll import BIO_TAG
from softprompt.data.records import ClassName
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks import Label
from softprompt.tasks.cells import DECIMAL_COMMA, GROUPED_DIGITS, parse_numbers
from softprompt.tasks.rows import normalize_label, normalize_name

MAX_LABELS = 1000
_MAX_RATING_STEPS = 20
"""A column with more different numbers than this isn't taken for a rating's few steps."""
MISSING_VALUES = frozenset(["nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-1"])
_NUMBER = re.compile(r"[-+]?(\d{1,15}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_WITH_UNIT = re.compile(r"[-+]?([$£€¥] ?[\d.,]+|[\d.,]+ ?[%$£€¥])")
_LABEL_SEPARATORS = ";|,"

_CLASSIFY = Reading(["--classify"], "every value is a label")
GENERATE = Reading(["--generate"], "the answers are free text")


@dataclass(frozen=True)
class AnswerKind:
    """The options of `Task` that say what an answer is. With none, it is free text."""

    labels: Mapping[Label, Sequence[str]] | None = None
    regression: bool = False
    choices: str | Sequence[str] | None = None
    multi_label: bool = False
    label_separator: str | None = None
    extract: str | None = None
    tag_scheme: str = "bio"

    def describe(self) -> str:
        if self.choices:
            return "one of its row's options"
        if self.extract and self.tag_scheme == "plain":
            return f"a tag for each word of {self.extract!r}: {format_list(self.labels or ())}"
        if self.extract and self.labels:
            return f"spans of {self.extract!r}, with the labels {format_list(self.labels)}"
        if self.extract:
            return f"a piece of {self.extract!r}"
        if self.labels is None:
            return "free text"
        if self.regression:
            return f"a number from {min(self.labels):g} to {max(self.labels):g}"
        how_many = "any" if self.multi_label else "one"
        return f"{how_many} of {len(self.labels)} labels: {format_list(self.labels)}"


def infer_answer_kind(column: Column, locations: Sequence[str]) -> AnswerKind:
    """Return the one plausible kind of answer, or raise a doubt.

    Args:
        column: The answers.
        locations: How a message names each row.
    """
    if not all(isinstance(value, ClassName) for value in column.filled):
        _check_no_decimal_commas(column)
        _check_not_separated(column)
    require_answers(column, locations)
    _check_not_one_word_a_row(column)
    if all(isinstance(value, ClassName) for value in column.values):
        return collect_labels(column, locations)

    present = [value for value in column.counts if value not in MISSING_VALUES]
    if len(present) > _MAX_RATING_STEPS and all(map(_NUMBER.fullmatch, present)):
        kind = _kind_of_numbers(column, locations)
        if kind is not None:
            return kind

    has_units = len(present) > _MAX_RATING_STEPS and all(map(_WITH_UNIT.fullmatch, present))
    if has_units and column.key not in TEXT_ANSWER_NAMES:
        raise doubt(
            f"{column.name!r} holds quantities such as {short_repr(present[0])}.",
            [GENERATE, _CLASSIFY],
            "To predict them as numbers, save them with no % or currency sign.",
        )

    is_named_label = column.key == "label"
    rows_per_value = len(column.values) / len(column.counts)
    if column.is_categorical or (is_named_label and (column.is_short or column.repeats)):
        kind = collect_labels(column, locations)
        _check_plausible_labels(column, locations)
        return kind
    if is_named_label or (column.is_short and rows_per_value >= 2):
        raise doubt(f"{_summary(column)}, which could be labels or text.", [_CLASSIFY, GENERATE])
    return AnswerKind()


def collect_labels(column: Column, locations: Sequence[str]) -> AnswerKind:
    """Return each of the column's values as a label, with its words."""
    require_answers(column, locations)
    spellings: Counter[Label] = Counter()
    for value, location in zip(column.values, locations, strict=True):
        if not isinstance(value, Label):
            raise SoftpromptError(
                f"{location}: expected one label in {column.name!r}, but found {short_repr(value)}."
            )
        spellings[value.strip() if isinstance(value, str) else value] += 1
    # The commonest spelling stands for those that differ only in case or spaces.
    labels: dict[str, Label] = {}
    for label, _ in spellings.most_common():
        labels.setdefault(normalize_name(label), label)
    for key in labels:
        near_duplicate = normalize_label(key.removesuffix("."))
        if near_duplicate != key and near_duplicate in labels:
            raise SoftpromptError(
                f"{_first_location(column, key, locations)}: {column.name!r} holds {key!r} here, "
                f"and {near_duplicate!r} elsewhere. Correct the stray one or, if they do differ, "
                "list the labels with --labels."
            )
    return AnswerKind({labels[key]: [as_words(labels[key])] for key in sorted(labels)})


def require_answers(column: Column, locations: Sequence[str], *other_readings: Reading) -> None:
    """Raise a doubt if any row's answer is blank."""
    if None not in column.values:
        return
    location = locations[column.values.index(None)]
    empty = column.values.count(None)
    raise doubt(
        f"{location}: expected an answer in {column.name!r}, but it is empty, as it is in "
        f"{empty:,} of the {len(locations):,} rows.",
        [Reading(["--unlabelled", ""], "leave out the rows with no answer"), *other_readings],
    )


def _check_no_decimal_commas(column: Column) -> None:
    """Raise a doubt if the cells are such as `4,5`, which may be one number or two labels."""
    present = [value for value in column.counts if value not in MISSING_VALUES]
    fractions = [
        value
        for value in present
        if DECIMAL_COMMA.fullmatch(value) and not GROUPED_DIGITS.fullmatch(value)
    ]
    if not fractions:
        return
    if all(DECIMAL_COMMA.fullmatch(value) or _NUMBER.fullmatch(value) for value in present):
        numbers = [parse_numbers(value)[0] for value in present]
        raise doubt(
            f"{column.name!r} holds values such as {short_repr(fractions[0])}.",
            [_scale(numbers), _separated_by(","), _CLASSIFY, GENERATE],
        )


def _scale(numbers: Sequence[float]) -> Reading:
    low, high = math.floor(min(numbers)), math.ceil(max(numbers))
    # argparse takes `-1=low` for an option, but not with a space before it.
    lowest = f"{low}=low" if low >= 0 else f" {low}=low"
    return Reading(["--scale", lowest, f"{high}=high"], "they are quantities")


def _separated_by(separator: str) -> Reading:
    return Reading(["--label-separator", separator], "a row may have several labels")


def _check_not_separated(column: Column) -> None:
    """Raise a doubt if cells such as `card;fee` look like several labels each."""
    for separator in _LABEL_SEPARATORS:
        joined = [value for value in column.counts if separator in value]
        if not joined:
            continue
        parts = [part for value in column.filled for part in str(value).split(separator)]
        labels = Column(column.name, [part for part in parts if part.strip()])
        # A label that merely holds a comma has parts that come nowhere else.
        is_shared = len(labels.counts) <= len(column.counts) or any(
            part.strip() in column.counts for value in joined for part in value.split(separator)
        )
        if is_shared and labels.is_categorical and not _are_numbers_with(separator, joined):
            raise doubt(
                f"{column.name!r} holds values such as {short_repr(joined[0])}.",
                [_separated_by(separator), _CLASSIFY, GENERATE],
            )


def _are_numbers_with(separator: str, values: Sequence[str]) -> bool:
    return separator == "," and all(map(GROUPED_DIGITS.fullmatch, values))


def _check_not_one_word_a_row(column: Column) -> None:
    tags = {str(value).strip() for value in column.filled}
    if len(tags) > 1 and "O" in tags and all(map(BIO_TAG.fullmatch, tags)):
        raise doubt(
            f"{column.name!r} holds BIO tags, as if each row were one word of a sentence.",
            [Reading(["--classify"], "label each row with no sight of the others")],
            "To tag sentences, save a .conll file, with a word and its tag on each line and a "
            "blank line after each sentence.",
        )


def _kind_of_numbers(column: Column, locations: Sequence[str]) -> AnswerKind | None:
    """The kind of a column of many different numbers, or None if they number the classes."""
    if column.key in TEXT_ANSWER_NAMES:
        return AnswerKind()
    numbers = [float(value) for value in column.counts if _NUMBER.fullmatch(value)]
    low, high = math.floor(min(numbers)), math.ceil(max(numbers))
    are_whole = all(number.is_integer() for number in numbers)
    if are_whole and column.key == "label":
        return None
    scale = _scale(numbers)
    _check_none_missing(column, locations, otherwise=scale)
    if are_whole:
        raise doubt(f"{_summary(column)}, all whole numbers.", [scale, _CLASSIFY, GENERATE])
    *earlier, last = [float(normalize_name(value)) for value in column.values]
    if last > max(earlier) and math.isclose(last, math.fsum(earlier), rel_tol=0.01):
        raise doubt(
            f"{locations[-1]}: {column.name!r} holds the sum of the rows above, as a total would.",
            [leave_out([str(column.values[-1])]), scale],
        )
    return AnswerKind({float(low): ["low"], float(high): ["high"]}, regression=True)


def _check_plausible_labels(column: Column, locations: Sequence[str]) -> None:
    """Raise a doubt if the values, or some of them, may not be labels after all."""
    counts = column.counts
    if len(counts) == 1:
        raise doubt(
            f"{column.name!r} is {format_list(counts)} in every row, so it has no labels to tell "
            "apart.",
            [GENERATE],
            "If the answers are in another column, name it with --target.",
        )
    if len(counts) > MAX_LABELS:
        raise doubt(f"{_summary(column)}, which is many for labels.", [_CLASSIFY, GENERATE])

    _check_none_missing(column, locations, otherwise=_CLASSIFY)

    strays = [value for value, count in counts.items() if count == 1]
    if strays and column.repeats:
        readings = [_CLASSIFY, GENERATE]
        if len(strays) <= 10:
            readings.insert(0, leave_out(strays))
        raise doubt(
            f"{_first_location(column, strays[0], locations)}: other values of {column.name!r} "
            f"repeat, but it holds {format_list(strays)} just once, as a total or a slip would.",
            readings,
        )


def _check_none_missing(column: Column, locations: Sequence[str], otherwise: Reading) -> None:
    """Raise a doubt if a value is one that often stands for a missing answer."""
    values = set(map(normalize_label, column.counts))
    negatives = [value for value in values if value.startswith("-") and _NUMBER.fullmatch(value)]
    markers = MISSING_VALUES
    if values == {"-1", "1"} or len(negatives) > 1:
        markers = markers - {"-1"}
    missing = [value for value in column.counts if normalize_label(value) in markers]
    if missing:
        raise doubt(
            f"{_first_location(column, missing[0], locations)}: {column.name!r} holds "
            f"{format_list(missing)}, which could be an answer or mark a row that has none.",
            [leave_out(missing), otherwise],
        )


def leave_out(values: Sequence[str]) -> Reading:
    """Return the reading that rows with these answers are unlabelled."""
    # A space, which matching ignores, keeps argparse from taking `-x` for an option.
    typed = [f" {value}" if re.match(r"-(?!\d+$)", value) else value for value in values]
    return Reading(["--unlabelled", *typed], "leave those rows out")


def _summary(column: Column) -> str:
    return f"{column.name!r} has {len(column.counts):,} values in {len(column.values):,} rows"


def _first_location(column: Column, key: str, locations: Sequence[str]) -> str:
    keys = [normalize_name(value) for value in column.values]
    return locations[keys.index(key)]
