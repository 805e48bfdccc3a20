"""Decide what kind of answer a column of lists or objects holds.

It may be spans, a tag for each word, a piece of a text, several labels or alternative texts.
"""

from collections.abc import Mapping, Sequence

from softprompt.cli.answer_kinds import (
    GENERATE,
    AnswerKind,
    collect_labels,
    require_answers,
)
from softprompt.cli.columns import TEXT_ANSWER_NAMES, Column, as_list, with_names
from softprompt.cli.doubts import Reading, doubt
from softprompt.data.conll import BIO_TAG
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks import Label
from softprompt.tasks.cells import parse_nested, parse_span

_SEVERAL_LABELS = Reading(["--multi-label"], "every item of a list is one of the row's labels")


def infer_nested_kind(
    column: Column, inputs: Sequence[Column], locations: Sequence[str]
) -> AnswerKind | None:
    """Return the one plausible kind of answer, or None if the answers are to be read as scalars.

    Args:
        column: The answers.
        inputs: The columns that the answers could be found in.
        locations: How a message names each row.
    """
    nested = column.parsed
    if nested.is_scalar:
        return None
    source = find_source(nested, inputs)
    if source is not None:
        require_answers(nested, locations)
        return extraction_kind(nested, source, inputs, locations)
    if nested.holds_lists and all(isinstance(item, Label) for item in nested.items.filled):
        kind = _kind_of_lists(nested, locations, is_text=column.is_scalar)
        if kind is not None:
            return kind
    if column.is_scalar:  # JSON that the model is to write.
        return None

    objects = [value for value in column.values if isinstance(value, Mapping)]
    entries = {str(name): value for cell in objects for name, value in cell.items()}
    if entries and all(isinstance(value, int | float) for value in entries.values()):
        reading = Reading(["--labels", *entries], "they are the labels' probabilities")
        raise doubt(f"{_found(column)}.", [reading])
    if entries:
        readings = [
            Reading(["--target", f"{column.name}.{name}"], f"such as {short_repr(value)}")
            for name, value in entries.items()
        ]
        note = "For the model to write the whole object, save it as a text."
        raise doubt(f"{_found(column)}.", readings, note)
    raise SoftpromptError(
        f"{_found(column)}. Expected a label, a number, a text, a list of labels or tags, spans "
        "with a 'start', an 'end' and a 'label', or answers as SQuAD has them. Convert the column, "
        "or name another with --target."
    )


def extraction_kind(
    column: Column, source: str, inputs: Sequence[Column], locations: Sequence[str]
) -> AnswerKind:
    """Return the kind of task that finds a column's answers in the column named `source`."""
    column = column.parsed
    has_words = any(words.parsed.holds_lists for words in with_names(inputs, [source]))
    if not (column.holds_spans or has_words):
        return AnswerKind(extract=source)
    is_bio = _is_bio(column) or any(str(tag).startswith("B-") for tag in column.items.filled)

    # An item of any other form is left for the task's own check, which names its row.
    labels, label_locations = [], []
    for value, location in zip(column.values, locations, strict=True):
        for item in as_list(value):
            label = item
            span = parse_span(item)
            if span is not None:
                label = span["label"]
            elif is_bio:
                label = item[2:] if BIO_TAG.fullmatch(str(item)) else None
            if isinstance(label, Label) and label != "":
                labels.append(label)
                label_locations.append(location)
    kind = collect_labels(Column(column.name, list(labels)), label_locations)
    tag_scheme = "bio" if is_bio or column.holds_spans else "plain"
    return AnswerKind(kind.labels, extract=source, tag_scheme=tag_scheme)


def collect_label_sets(
    column: Column, locations: Sequence[str], separator: str | None = None
) -> AnswerKind:
    """Return every label that the column's lists, or its cells with a `separator`, hold."""
    _refuse_vectors(column.parsed)
    labels, label_locations = [], []
    for value, location in zip(column.values, locations, strict=True):
        cell = parse_nested(value)
        if separator and isinstance(cell, str):
            cell = [part for part in cell.split(separator) if part.strip()]
        if cell is not None:
            labels += as_list(cell)
            label_locations += [location] * len(as_list(cell))
    kind = collect_labels(Column(column.name, labels), label_locations)
    return AnswerKind(kind.labels, multi_label=True, label_separator=separator)


def find_source(column: Column, inputs: Sequence[Column]) -> str | None:
    """Return the name of the column that the answers are spans, tags or pieces of, if any."""
    texts = [other for other in inputs if other.is_scalar and not other.is_metadata]
    if column.holds_spans:
        fits = {other.name: _count_spans_inside(column, other) for other in texts}
    elif _holds_squad_answers(column):
        fits = {other.name: _count_answers_inside(column, other) for other in texts}
    elif column.holds_lists and not column.holds_conversations:
        return _find_words(column, inputs)
    else:
        return None
    if not fits:
        raise SoftpromptError(f"{_found(column)}, but no column holds a text to find them in.")
    # The best fit need not be perfect: the task's own check then names the row that is wrong.
    best = [name for name, count in fits.items() if count == max(fits.values())]
    return _only_source(column, best)


def _find_words(column: Column, inputs: Sequence[Column]) -> str | None:
    """The name of the column of words, if each of these lists has a tag for every word."""
    lists = [other.parsed for other in inputs if other.parsed.holds_lists]
    named = [other for other in lists if other.key in ("tokens", "words")]
    is_bio = _is_bio(column)
    sources = [
        other.name
        for other in named or lists
        if (named and is_bio) or _count_equal_lengths(column, other) >= 0.9 * len(column.values)
    ]
    if not sources and is_bio:
        raise SoftpromptError(
            f"{_found(column)}, which are BIO tags, but no column holds a list of their words. "
            "Add one, and show it in any --template."
        )
    if not sources or not (is_bio or column.items.repeats):
        return None
    if not all(isinstance(tag, str) for tag in column.items.filled):
        raise SoftpromptError(
            f"{_found(column)}, with a number for each word. Replace the numbers with the tags' "
            "names, such as 'B-person', or save the column as a list of `ClassLabel`s."
        )
    return _only_source(column, sources)


def _only_source(column: Column, names: Sequence[str]) -> str:
    if len(names) > 1:
        raise doubt(
            f"The answers in {column.name!r} could be found in any of {format_list(names)}.",
            [Reading(["--extract", name], f"find them in {name!r}") for name in names],
        )
    return names[0]


def _kind_of_lists(column: Column, locations: Sequence[str], is_text: bool) -> AnswerKind | None:
    """Lists are several labels if their items repeat, and texts only where the name says so."""
    is_named_as_text = column.key in ("target", *TEXT_ANSWER_NAMES)
    if column.key == "references" or (is_named_as_text and not column.items.repeats):
        return None if is_text else AnswerKind()
    _refuse_vectors(column)
    if is_named_as_text or not column.items.is_categorical:
        alternatives = Reading(["--generate"], "each item is, alone, a whole right answer")
        raise doubt(f"{_found(column)}.", [_SEVERAL_LABELS, GENERATE if is_text else alternatives])
    require_answers(column, locations, Reading(["--multi-label"], "those rows have no labels"))
    return collect_label_sets(column, locations)


def _refuse_vectors(column: Column) -> None:
    """A 0/1 vector doesn't say what its labels are called."""
    if not (column.holds_lists and column.items.is_binary):
        return
    lengths = {len(as_list(value)) for value in column.filled}
    if len(lengths) == 1 and min(lengths) > 1:
        names = [f"label{number}" for number in range(1, min(lengths) + 1)]
        raise doubt(
            f"{_found(column)}, with a 0 or a 1 for each label, but not the labels' names.",
            [Reading(["--multi-label", "--labels", *names], "or better, their names in order")],
        )


def _is_bio(column: Column) -> bool:
    tags = {str(tag) for tag in column.items.filled}
    return "O" in tags and all(map(BIO_TAG.fullmatch, tags))


def _holds_squad_answers(column: Column) -> bool:
    items = column.items.filled
    return any(
        isinstance(item, Mapping) and {"text", "answer_start"} <= item.keys() for item in items
    )


def _count_spans_inside(column: Column, texts: Column) -> int:
    count = 0
    for spans, text in zip(column.values, texts.values, strict=True):
        for span in filter(None, map(parse_span, as_list(spans))):
            end = span["end"]
            count += isinstance(text, str) and isinstance(end, int) and end <= len(text)
    return count


def _count_answers_inside(column: Column, texts: Column) -> int:
    count = 0
    for answers, text in zip(column.values, texts.values, strict=True):
        for answer in as_list(answers):
            pieces = as_list(answer.get("text", [])) if isinstance(answer, Mapping) else []
            count += any(str(piece) in str(text) for piece in pieces)
    return count


def _count_equal_lengths(column: Column, other: Column) -> int:
    pairs = zip(column.values, other.values, strict=True)
    return sum(len(as_list(value)) == len(as_list(other_value)) for value, other_value in pairs)


def _found(column: Column) -> str:
    nested = [value for value in column.filled if not isinstance(value, Label)]
    example = next(filter(None, nested), nested[0])  # An empty list would show little.
    return f"{column.name!r} holds values such as {short_repr(example)}"
