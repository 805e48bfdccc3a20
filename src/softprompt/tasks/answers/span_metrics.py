"""Scores over whole spans. For tags they are seqeval's micro averages, in its default mode."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

OUTSIDE = "O"
"""The tag of a word that is in no span."""
_PREFIXES = {"B-": "B", "I-": "I", "E-": "E", "L-": "E", "S-": "S", "U-": "S"}

Answer = Sequence[str] | Sequence[Mapping[str, Any]]
"""A tag for each word, or spans as dicts with `start`, `end` and `label`."""


class Span(NamedTuple):
    """The characters or words from `start` up to, but not including, `end`."""

    start: int
    end: int
    label: str


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's prefix in the BIOES scheme, and its label. A plain tag marks a single word."""
    if tag[:2] in _PREFIXES and len(tag) > 2:
        return _PREFIXES[tag[:2]], tag[2:]
    return "S", tag


def spans_from_tags(tags: Sequence[str]) -> list[Span]:
    """The spans that tags mark. As in CoNLL's script, an `I-` that continues no span opens one."""
    spans: list[Span] = []
    open_label = None
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_label = None
            continue
        prefix, label = split_tag(tag)
        if prefix in ("I", "E") and label == open_label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        else:
            spans.append(Span(index, index + 1, label))
        open_label = label if prefix in ("B", "I") else None
    return spans


def span_set(answer: Answer) -> set[Span]:
    """The spans of a row's answer, which may be in either form."""
    spans = set(spans_from_tags([item for item in answer if isinstance(item, str)]))
    for item in answer:
        if isinstance(item, Mapping):
            spans.add(Span(item["start"], item["end"], str(item["label"])))
    return spans


def f1(predictions: Sequence[Answer], references: Sequence[Answer]) -> float:
    """The harmonic mean of `precision` and `recall`."""
    right, predicted, expected = _count(predictions, references)
    return 2 * right / max(predicted + expected, 1)


def precision(predictions: Sequence[Answer], references: Sequence[Answer]) -> float:
    """The share of predicted spans whose start, end and label are all right."""
    right, predicted, _ = _count(predictions, references)
    return right / max(predicted, 1)


def recall(predictions: Sequence[Answer], references: Sequence[Answer]) -> float:
    """The share of the references' spans that were predicted."""
    right, _, expected = _count(predictions, references)
    return right / max(expected, 1)


def _count(predictions: Sequence[Answer], references: Sequence[Answer]) -> tuple[int, int, int]:
    """The numbers of spans that are right, that were predicted, and that were expected."""
    right = predicted = expected = 0
    for prediction, reference in zip(predictions, references, strict=True):
        predicted_spans, expected_spans = span_set(prediction), span_set(reference)
        right += len(predicted_spans & expected_spans)
        predicted += len(predicted_spans)
        expected += len(expected_spans)
    return right, predicted, expected
