"""An answer that is one piece of the row's text: extractive question answering."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.answers import squad_metrics
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.extracted import Extracted, read_items, read_offset
from softprompt.tasks.encoded_row import EncodedRow, Prediction
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row, as_text, get_cell, map_rows
from softprompt.tasks.text_tokens import TextToken, TextWindow, read_windows, strip_offsets

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer

LENGTH_PENALTY = 0.05
"""What each token costs an answer's score, so that two unrelated ends don't make one answer."""


class AnswerInText(Extracted):
    """The piece between the tokens that score best as its start and its end, as in BERT.

    The input's last token stands for "the answer isn't in this window". A row with no answer has
    no references, and its right prediction is the empty text.
    """

    objective = "span"
    default_metrics = (squad_metrics.f1, squad_metrics.exact_match)

    def label_vector_words(self) -> dict[Label, str]:
        return {"start": "start", "end": "end"}

    def reference(self, row: Row) -> list[str]:
        text = self.text(row)
        return [text[start:end] for start, end in self.locate_answers(row)]

    def error(self, prediction: object, reference: object) -> float:
        assert isinstance(prediction, str) and isinstance(reference, list)
        return 1 - squad_metrics.f1([prediction], [reference])

    def encode_for_prediction(
        self, renderer: "Renderer", draws: Sequence["FilledRows"]
    ) -> list["QuestionRow"]:
        [batch] = draws
        encoded = []
        for row, windows in zip(
            batch.rows, read_windows(renderer, batch, self.extract), strict=True
        ):
            windows = [_with_positions(window) for window in windows]
            encoded.append(QuestionRow(self.text(row), windows))
        return encoded

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> list[tuple[Example, ...]]:
        located = map_rows(self.locate_answers, batch.rows, batch.locations)
        rows = self.encode_for_prediction(renderer, [batch])
        return [
            _with_targets(row.windows, answers) for row, answers in zip(rows, located, strict=True)
        ]

    def locate_answers(self, row: Row) -> list[tuple[int, int]]:
        """The characters at which each of the row's right answers starts and ends."""
        text = self.text(row)
        cell = get_cell(row, self.target)
        # An answer such as "[1]" only looks like a list.
        is_quoted = isinstance(cell, str) and cell.strip() != "[]" and cell in text
        located = []
        for item in [cell] if is_quoted else read_items(cell):
            answer, start = item, None
            if isinstance(item, Mapping):
                answer, start = item.get("text"), item.get("answer_start")
            answer = as_text(answer, self.target)
            if answer.strip():
                located.append(self._locate(answer, start, text))
        return located

    def _locate(self, answer: str, stated_start: object, text: str) -> tuple[int, int]:
        content = answer.strip()
        if content not in text:
            raise SoftpromptError(
                f"the answer {short_repr(answer)} isn't in {self.extract!r}. Copy it from there "
                "exactly, or leave extract= out to have the model write its answers."
            )
        if stated_start is None:
            as_whole_words = re.search(rf"(?<!\w){re.escape(content)}(?!\w)", text)
            start = as_whole_words.start() if as_whole_words else text.index(content)
            return start, start + len(content)
        start = read_offset(stated_start, "answer_start")
        end = start + len(answer)
        if start < 0 or text[start:end] != answer:
            raise SoftpromptError(
                f"expected the answer {short_repr(answer)} at character {start} of "
                f"{self.extract!r}, but found {short_repr(text[start:end])}. It is first at "
                f"{text.index(content)}. Correct answer_start, or give the answer's text alone."
            )
        return strip_offsets(text, start, end)


@dataclass(frozen=True)
class QuestionRow(EncodedRow):
    """A row's text, and its windows."""

    text: str
    windows: Sequence[TextWindow]

    @property
    def examples(self) -> list[Example]:
        return [window.example for window in self.windows]

    def decode(self, scores: Sequence[np.ndarray], temperature: float) -> Prediction:
        best_score, answer = -np.inf, ""
        for window, by_prompt in zip(self.windows, scores, strict=True):
            logits = by_prompt.mean(axis=0)  # [tokens + 1, 2]
            prob_of_none = np.exp(logits[-1] - np.logaddexp.reduce(logits)).mean()
            if prob_of_none > 0.5:
                continue
            score, first, last = _best_span(logits[:-1])
            if score > best_score:
                best_score = score
                answer = self.text[window.tokens[first].start : window.tokens[last].end]
        return Prediction(answer)


def _best_span(logits: np.ndarray) -> tuple[float, int, int]:
    """From `[tokens, 2]`, the best span's score and its first and last token, in linear time."""
    penalties = LENGTH_PENALTY * np.arange(len(logits))
    starts = logits[:, 0] + penalties
    by_end = np.maximum.accumulate(starts) + logits[:, 1] - penalties
    last = int(by_end.argmax())
    return float(by_end[last]), int(starts[: last + 1].argmax()), last


def _with_positions(window: TextWindow) -> TextWindow:
    example = window.example
    positions = (*(token.position for token in window.tokens), len(example.tokens) - 1)
    return window._replace(example=replace(example, token_indices=positions))


def _with_targets(
    windows: Sequence[TextWindow], answers: Sequence[tuple[int, int]]
) -> tuple[Example, ...]:
    """Teach each window the first answer that it holds whole, or else that it has none."""
    targets = [_first_whole_answer(window.tokens, answers) for window in windows]
    if answers and not any(targets):
        # The answer is longer than the windows' overlap, so each learns the part that it shows.
        targets = [_tokens_between(window.tokens, *answers[0]) for window in windows]
    examples = []
    for window, ends in zip(windows, targets, strict=True):
        no_answer = (len(window.tokens), len(window.tokens))
        examples.append(replace(window.example, token_targets=ends or no_answer))
    return tuple(examples)


def _first_whole_answer(
    tokens: Sequence[TextToken], answers: Sequence[tuple[int, int]]
) -> tuple[int, int] | None:
    for start, end in answers:
        if tokens and tokens[0].start <= start and end <= tokens[-1].end:
            return _tokens_between(tokens, start, end)
    return None


def _tokens_between(tokens: Sequence[TextToken], start: int, end: int) -> tuple[int, int] | None:
    inside = [
        index for index, token in enumerate(tokens) if token.start < end and token.end > start
    ]
    return (inside[0], inside[-1]) if inside else None
