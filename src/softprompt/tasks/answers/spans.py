"""An answer that is labelled spans of the row's text, or a tag for each of its words."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.answers import span_metrics
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.extracted import Extracted, read_items, read_offset
from softprompt.tasks.answers.span_metrics import Span, span_set, spans_from_tags
from softprompt.tasks.answers.tag_scheme import TagScheme
from softprompt.tasks.cells import parse_nested, parse_span
from softprompt.tasks.encoded_row import EncodedRow, Prediction
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row, as_python, as_text, get_cell, map_rows
from softprompt.tasks.text_tokens import read_windows, strip_offsets

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer


class Spans(Extracted):
    """Labelled spans, found by giving each token a tag, as in P-tuning v2.

    A row whose text is a string has spans in characters. A row whose text is a list of words has a
    tag for each word. The model reads those joined by spaces, so one prompt serves both forms.
    """

    objective = "tags"
    default_metrics = (span_metrics.f1, span_metrics.precision, span_metrics.recall)

    def __init__(self, target: str, extract: str, scheme: TagScheme) -> None:
        super().__init__(target, extract)
        self.scheme = scheme

    def label_vector_words(self) -> dict[Label, str]:
        return self.scheme.tags

    def field_text(self, cell: object, column: str) -> str:
        words = self._words(cell) if column == self.extract else None
        return as_text(cell, column) if words is None else " ".join(words)

    def reference(self, row: Row) -> list[str] | list[dict[str, object]]:
        words = self._words(self.text_cell(row))
        if words is not None:
            return self._read_tags(row, words)
        text = self.text(row)
        return [self.as_dict(span, text) for span in self._read_spans(row, text)]

    def as_dict(self, span: Span, text: str) -> dict[str, object]:
        """A span as `predict` gives it."""
        start, end, label = span
        label_name = self.scheme.labels[label]
        return {"start": start, "end": end, "label": label_name, "text": text[start:end]}

    def encode_for_prediction(
        self, renderer: "Renderer", draws: Sequence["FilledRows"]
    ) -> list["TaggedRow"]:
        [batch] = draws
        encoded = []
        for row, windows in zip(
            batch.rows, read_windows(renderer, batch, self.extract), strict=True
        ):
            inputs = []
            offsets: list[tuple[int, int]] = []
            for window in windows:
                # Each part of the text is tagged once, by the window that shows it best.
                covered = offsets[-1][1] if offsets else 0
                tokens = [t for t in window.tokens if covered <= t.start < window.middle.stop]
                offsets += [(token.start, token.end) for token in tokens]
                positions = tuple(token.position for token in tokens)
                inputs.append(replace(window.example, token_indices=positions))
            words = self._words(self.text_cell(row))
            encoded.append(TaggedRow(self, self.text(row), words, inputs, offsets))
        return encoded

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> list[tuple[Example, ...]]:
        gold_spans = map_rows(self._character_spans, batch.rows, batch.locations)
        encoded = []
        for row, spans in zip(
            self.encode_for_prediction(renderer, [batch]), gold_spans, strict=True
        ):
            targets = self._token_targets(row.offsets, spans)
            examples = []
            start = 0
            for example in row.examples:
                stop = start + len(example.token_indices)
                examples.append(replace(example, token_targets=tuple(targets[start:stop])))
                start = stop
            encoded.append(tuple(examples))
        return encoded

    def labelled_parts(self, answer: object) -> dict[Hashable, Label]:
        assert isinstance(answer, list)
        in_order = sorted(span_set(answer))
        return {
            (start, end): self.scheme.labels.get(label, label) for start, end, label in in_order
        }

    def error(self, prediction: object, reference: object) -> float:
        return len(self.labelled_parts(prediction).items() ^ self.labelled_parts(reference).items())

    def show(self, answer: object, row: Row) -> str:
        assert isinstance(answer, list)
        words = self._words(self.text_cell(row))
        text = self.text(row)
        shown = []
        for start, end, label in sorted(span_set(answer)):
            content = text[start:end] if words is None else " ".join(words[start:end])
            shown.append(f"{content} [{label}]")
        return ", ".join(shown)

    def _words(self, cell: object) -> list[str] | None:
        """The words in a cell, or None if it holds a text."""
        value = as_python(parse_nested(cell))
        if not isinstance(value, list | tuple):
            return None
        if isinstance(cell, str) and not all(isinstance(word, str) for word in value):
            return None  # A text such as "[1, 2]".
        return [as_text(word, self.extract) for word in value]

    def _read_tags(self, row: Row, words: Sequence[str]) -> list[str]:
        cells = read_items(get_cell(row, self.target))
        if len(cells) != len(words):
            raise SoftpromptError(
                f"expected a tag in {self.target!r} for each of the {len(words)} words in "
                f"{self.extract!r}, but found {len(cells)}: {short_repr(cells)}."
            )
        return [self.scheme.read_tag(cell) for cell in cells]

    def _read_spans(self, row: Row, text: str) -> list[Span]:
        if self.scheme.plain:
            raise SoftpromptError(
                f"plain tags need a list of words in {self.extract!r}, not {short_repr(text)}."
            )
        items = read_items(get_cell(row, self.target))
        spans = sorted({self._read_span(item, text) for item in items})
        for first, second in pairwise(spans):
            if second.start < first.end:
                raise SoftpromptError(
                    f"the spans {tuple(first)} and {tuple(second)} overlap, but a character can "
                    "have only one label. Drop one, or give their labels separate tasks."
                )
        return spans

    def _read_span(self, value: object, text: str) -> Span:
        item = parse_span(value)
        if item is None:
            raise SoftpromptError(
                f"expected spans in {self.target!r}, each with its start, end and label, but found "
                f"{short_repr(value)}. For a tag per word, make {self.extract!r} a list of words."
            )
        start = read_offset(item["start"], "a span's start")
        end = read_offset(item["end"], "a span's end")
        if not 0 <= start < end <= len(text) or not text[start:end].strip():
            raise SoftpromptError(
                f"expected a span that holds some of the {len(text)} characters of "
                f"{self.extract!r}, but found one from {start} to {end}. "
                "Its text must be text[start:end], as Python counts."
            )
        stated = item.get("text")
        if isinstance(stated, str) and stated.strip() != text[start:end].strip():
            raise SoftpromptError(
                f"the span from {start} to {end} should be {short_repr(stated)}, but is "
                f"{short_repr(text[start:end])}. Offsets count characters as Python does, and not "
                "bytes or UTF-16 units."
            )
        return Span(*strip_offsets(text, start, end), self.scheme.read_label(item["label"]))

    def _character_spans(self, row: Row) -> list[Span]:
        words = self._words(self.text_cell(row))
        if words is None:
            return self._read_spans(row, self.text(row))
        tags = self._read_tags(row, words)
        if self.scheme.plain:
            word_spans = [Span(index, index + 1, tag) for index, tag in enumerate(tags)]
        else:
            word_spans = spans_from_tags(tags)
        starts = _word_starts(words)
        return [Span(starts[start], starts[end] - 1, label) for start, end, label in word_spans]

    def _token_targets(self, offsets: Sequence[tuple[int, int]], spans: list[Span]) -> list[int]:
        """Each token's tag. A token belongs to the first span with which it shares a character."""
        span_ends = [span.end for span in spans]
        targets = []
        previous = None
        for start, end in offsets:
            index = bisect_right(span_ends, start)
            if index == len(spans) or end <= spans[index].start:
                targets.append(0)
                continue
            tag = self.scheme.first_index(spans[index].label)
            targets.append(int(self.scheme.continuations[tag]) if index == previous else tag)
            previous = index
        return targets


@dataclass(frozen=True)
class TaggedRow(EncodedRow):
    """A row's windows, and the characters of each token that they tag."""

    answers: Spans
    text: str
    words: Sequence[str] | None
    windows: Sequence[Example]
    offsets: Sequence[tuple[int, int]]

    @property
    def examples(self) -> Sequence[Example]:
        return self.windows

    def decode(self, scores: Sequence[np.ndarray], temperature: float) -> Prediction:
        token_scores = np.concatenate([window.mean(axis=0) for window in scores])  # [tokens, tags]
        scheme = self.answers.scheme
        if self.words is not None:
            return Prediction(scheme.best_tags(self._word_scores(token_scores, self.words)))
        spans = []
        for first, stop, label in spans_from_tags(scheme.best_tags(token_scores)):
            span = Span(self.offsets[first][0], self.offsets[stop - 1][1], label)
            spans.append(self.answers.as_dict(span, self.text))
        return Prediction(spans)

    def _word_scores(self, token_scores: np.ndarray, words: Sequence[str]) -> np.ndarray:
        """`[words, tags]`: the mean score of the tags that a word's tokens would then have.

        A word of which the tokenizer keeps nothing scores 0 throughout, and so is `O` by itself.
        """
        token_starts = [start for start, _ in self.offsets]
        word_index = np.searchsorted(_word_starts(words), token_starts, side="right") - 1
        is_first = np.diff(word_index, prepend=-1) > 0  # [tokens]
        continued = token_scores[:, self.answers.scheme.continuations]
        totals = np.zeros((len(words), token_scores.shape[1]))
        np.add.at(totals, word_index, np.where(is_first[:, None], token_scores, continued))
        counts = np.bincount(word_index, minlength=len(words))
        return totals / np.maximum(counts, 1)[:, None]


def _word_starts(words: Sequence[str]) -> list[int]:
    """Where each word begins once they are joined by spaces, and where a further one would."""
    return list(accumulate((len(word) + 1 for word in words), initial=0))
