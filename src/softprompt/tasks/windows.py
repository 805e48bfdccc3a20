"""Read a text that is too long in overlapping windows, so that none of it is lost."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from softprompt.errors import SoftpromptError
from softprompt.tasks.rows import map_rows
from softprompt.tasks.truncation import FilledTemplate, TruncationStats, Truncator
from softprompt.tasks.vocabulary import Offsets

MAX_OVERLAP = 128
"""Neighbouring windows share a third of their tokens, up to this many."""
MIN_WINDOW = 6
"""With room for fewer of the text's tokens than this, windows would tell the model nothing."""


class Window(NamedTuple):
    """The template, filled with a piece of the row's long text.

    Attributes:
        start: The character of the whole text at which the piece begins.
        middle: The characters of the whole text that no other window shows with more context. The
            windows' middles cover the text, and don't overlap.
    """

    filled: FilledTemplate
    start: int
    middle: range


def split_into_windows(
    truncator: Truncator,
    inputs: Sequence[FilledTemplate],
    column: str | None,
    answer_lengths: Sequence[int],
    row_locations: Sequence[str],
    stats: TruncationStats,
) -> list[list[Window]]:
    """Each input's windows over `column` or, if that is None, over its longest field.

    An input whose own text fits has one window.
    """
    layout = truncator.layout
    max_lengths = map_rows(truncator.max_input_length, answer_lengths, row_locations)
    # Clipped text is enough to tell that an input doesn't fit.
    bare_inputs = [truncator.fill(filled.fields, ()) for filled in inputs]
    lengths = map(len, layout.encode([bare.text for bare in bare_inputs]))

    def split(item: tuple[FilledTemplate, int, int]) -> list[Window]:
        filled, length, max_length = item
        fields = filled.fields
        long_column = column or max(fields, key=lambda name: len(fields[name]))
        if length <= max_length and not filled.clipped:
            return [Window(filled, 0, range(len(fields[long_column])))]
        return _split(truncator, filled, long_column, max_length, stats)

    return map_rows(split, zip(inputs, lengths, max_lengths, strict=True), row_locations)


def _split(
    truncator: Truncator,
    filled: FilledTemplate,
    column: str,
    max_length: int,
    stats: TruncationStats,
) -> list[Window]:
    layout = truncator.layout
    text = filled.fields[column]
    [(_, offsets)] = layout.vocabulary.encode_with_offsets([text])
    uses = layout.count_uses(column)

    # Every window repeats the other fields, which may take half of the room, or what the text
    # doesn't need.
    room = max_length - truncator.min_length
    reserved = min(room // 2, uses * (len(offsets) + MIN_WINDOW))
    without_text = truncator.fill({**filled.fields, column: ""}, ())
    other_fields, tokens = truncator.cut(without_text, max_length - reserved)
    if without_text.clipped or other_fields != without_text.fields:
        stats.cut += 1
    if filled.demonstrations:
        stats.lost_demonstrations += 1
    size = (max_length - len(tokens)) // uses
    overlap = min(size // 3, MAX_OVERLAP)

    # The first character of each token, but that the first and last windows reach the text's ends.
    boundaries = [0, *(start for start, _ in offsets[1:]), len(text)]
    num_tokens = len(boundaries) - 1
    pieces: list[tuple[FilledTemplate, int, int]] = []
    first = 0
    while True:
        stop = min(first + size, num_tokens)
        if stop < num_tokens:
            stop = _word_boundary(text, offsets, stop, overlap // 3)
        while True:
            if stop < num_tokens and stop - first < MIN_WINDOW:
                raise SoftpromptError(
                    f"the template leaves too little of {max_length} tokens to read {column!r} in "
                    "windows. Shorten the template or the prompt, or raise max_length."
                )
            fields = {**other_fields, column: text[boundaries[first] : boundaries[stop]]}
            piece = FilledTemplate(fields, (), layout.fill(fields))
            # Beside the template's text, a piece's ends may be tokenised in another way.
            excess = len(layout.encode([piece.text])[0]) - max_length
            if excess <= 0:
                break
            stop -= excess
        pieces.append((piece, boundaries[first], boundaries[stop]))
        if stop == num_tokens:
            break
        first = max(_word_boundary(text, offsets, stop - overlap, overlap // 3), first + 1)

    cuts = [0]
    for (_, _, end), (_, next_start, _) in pairwise(pieces):
        cuts.append((next_start + end) // 2)
    cuts.append(len(text))
    return [
        Window(piece, start, range(*middle))
        for (piece, start, _), middle in zip(pieces, pairwise(cuts), strict=True)
    ]


def _word_boundary(text: str, offsets: Offsets, index: int, max_distance: int) -> int:
    """The nearest token, at or shortly before `index`, that begins a word; or else `index`."""
    for candidate in range(index, max(index - max_distance, 0), -1):
        start = offsets[candidate][0]
        if any(character.isspace() for character in text[max(start - 1, 0) : start + 1]):
            return candidate
    return index
