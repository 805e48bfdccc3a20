"""Find the tokens of the column that is extracted from, and the user's characters in each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import regex

from softprompt.tasks.example import Example
from softprompt.tasks.vocabulary import Offsets
from softprompt.tasks.windows import Window

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer

_GRAPHEME = regex.compile(r"\X")


class TextToken(NamedTuple):
    """A token's index in the input, and the characters of the row's whole text that it spells."""

    position: int
    start: int
    end: int


class TextWindow(NamedTuple):
    """One input to the model, with the tokens in it that show the text.

    Attributes:
        example: The input, whose last token is never part of the text.
        tokens: In order and with no overlap. None begins or ends with a space, or splits what a
            reader sees as one character, such as a letter with its accent.
        middle: The characters that no other window shows with more context.
    """

    example: Example
    tokens: list[TextToken]
    middle: range


def read_windows(renderer: "Renderer", batch: "FilledRows", column: str) -> list[list[TextWindow]]:
    """Each row's windows over the text in `column`, to be scored with every label vector."""
    layout = renderer.layout
    answers = renderer.task.answers
    vectors = tuple((-1 - index,) for index in range(len(answers.label_vector_words())))
    by_row = renderer.windows(batch, [1] * len(batch.rows))
    windows = [window for row_windows in by_row for window in row_windows]
    encoded = layout.encode_with_offsets([window.filled.text for window in windows])

    def read(window: Window, text: str, grapheme_ends: Sequence[int]) -> TextWindow:
        ids, offsets = next(encoded)
        batch.stats.count_tokens(ids, renderer.vocabulary.unknown)
        if not layout.tail:
            ids += layout.eos_ids[:1]  # A decoder has seen the whole text only after its end.
        example = layout.example(ids, window.filled.text)
        example = replace(example, answers=vectors, objective=answers.objective)

        fields = window.filled.fields
        length = len(fields[column])
        in_text = [
            (window.start + max(start, 0), window.start + min(end, length))
            for start, end in layout.offsets_in_field(fields, offsets, column)
        ]
        return TextWindow(example, _text_tokens(text, grapheme_ends, in_text), window.middle)

    batch.stats.rows += len(by_row)
    text_windows = []
    for filled, row_windows in zip(batch.inputs, by_row, strict=True):
        text = filled.fields[column]
        grapheme_ends = _grapheme_ends(text)
        text_windows.append([read(window, text, grapheme_ends) for window in row_windows])
    return text_windows


def _text_tokens(text: str, grapheme_ends: Sequence[int], offsets: Offsets) -> list[TextToken]:
    tokens: list[TextToken] = []
    covered = 0
    for position, (start, end) in enumerate(offsets):
        if start >= end:
            continue
        if end <= covered:
            # Several tokens spell one character. A decoder has seen it all only at the last.
            if tokens and start < tokens[-1].end:
                tokens[-1] = tokens[-1]._replace(position=position)
            continue
        start, covered = max(start, covered), grapheme_ends[end - 1]
        start, end = strip_offsets(text, start, covered)
        if start < end:
            tokens.append(TextToken(position, start, end))
    return tokens


def strip_offsets(text: str, start: int, end: int) -> tuple[int, int]:
    """Offsets into a text, moved inwards past any white space."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def _grapheme_ends(text: str) -> Sequence[int]:
    """For each code point, the end of the character, as a reader sees it, that it is part of."""
    if text.isascii():
        return range(1, len(text) + 1)
    ends: list[int] = []
    for match in _GRAPHEME.finditer(text):
        ends += [match.end()] * len(match[0])
    return ends
