"""Make a row fit the backbone: drop demonstrations whole, and only then cut the row's text."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softprompt.errors import SoftpromptError, SoftpromptWarning
from softprompt.tasks.example import Example, TokenIds
from softprompt.tasks.layout import Layout
from softprompt.tasks.rows import map_rows
from softprompt.tasks.vocabulary import Offsets


@dataclass
class TruncationStats:
    """What rendering lost, gathered so that the user is told once."""

    rows: int = 0
    cut: int = 0
    """Rows that lost some of their text."""
    lost_demonstrations: int = 0
    """Rows that had no room for all their demonstrations."""
    lost_turns: int = 0
    """Conversations that had no room for their oldest turns."""
    shown_own_answer: int = 0
    """Rows that were among their own demonstrations."""
    answers_flattened: int = 0
    """Answers whose line breaks or indent the tokenizer can't spell."""
    tokens: int = 0
    unknown: int = 0
    """Tokens that became `<unk>`."""
    several_tasks: bool = False
    """Whether one row may have been counted for more than one task."""

    def count_tokens(self, ids: TokenIds, unknown_id: int | None) -> None:
        self.tokens += len(ids)
        self.unknown += ids.count(unknown_id)

    def warn(self) -> None:
        """Give one `SoftpromptWarning` for each kind of loss."""
        messages = []
        if self.cut:
            messages.append(
                f"{self.cut} of {self.rows} rows were too long, and cut in the longest field."
            )
        if self.lost_demonstrations:
            messages.append(
                f"{self.lost_demonstrations} of {self.rows} rows had no room for all their "
                "demonstrations."
            )
        if self.lost_turns:
            messages.append(
                f"{self.lost_turns} of {self.rows} conversations were too long, and lost their "
                "oldest turns."
            )
        if self.shown_own_answer:
            messages.append(
                f"{self.shown_own_answer} rows are among the task's demonstrations, and may be "
                "shown their own answer. task.replace(rendering_version=2) prevents that."
            )
        if self.answers_flattened:
            messages.append(
                f"{self.answers_flattened} answers have line breaks or an indent, which this "
                "model's vocabulary can't spell. It will write each on one line."
            )
        if self.unknown:
            messages.append(
                f"{self.unknown} of {self.tokens} tokens became <unk>: "
                "this model's vocabulary can't spell some of the text."
            )
        note = ""
        if self.several_tasks:
            note = " A row counts once for each task that is asked of it."
        for message in messages:
            warnings.warn(message + note, SoftpromptWarning, stacklevel=3)


class FilledTemplate(NamedTuple):
    """A row's input as text, before it is made to fit, and the parts that it was made of."""

    fields: dict[str, str]
    demonstrations: Sequence[str]
    text: str
    clipped: bool = False
    """Whether `text` leaves out part of a field that could not possibly fit."""


class Truncator:
    """Fits inputs, with their answers, into `limit` tokens. `keep_end` cuts a field's start."""

    def __init__(
        self, layout: Layout, columns: Sequence[str], limit: int, keep_end: bool = False
    ) -> None:
        self.layout = layout
        self.limit = limit
        self._keep_end = keep_end
        self.empty = self.fill(dict.fromkeys(columns, ""), ())
        """The template with nothing in its fields."""
        self.min_length = len(self._encode(self.empty))

    def fill(self, fields: dict[str, str], demonstrations: Sequence[str]) -> FilledTemplate:
        """Fill the template, leaving out text that can't possibly fit."""
        clipped = {column: self._clip(text) for column, text in fields.items()}
        demonstrations = self.layout.clip_demonstrations(demonstrations)
        text = self.layout.fill(clipped, demonstrations)
        return FilledTemplate(fields, demonstrations, text, clipped=clipped != fields)

    def max_input_length(self, answer_length: int) -> int:
        """How many input tokens fit beside an answer. Raises if even an empty row would not."""
        spec = self.layout.spec
        if spec.kind == "decoder":
            room = self.limit - answer_length
        elif spec.kind in ("masked", "sentence-encoder"):
            room = self.limit - answer_length + 1  # The input already has one mask.
        elif spec.positions and self.layout.has_mask:
            room = self.limit - answer_length  # The decoder writes the input again first.
        else:
            room = self.limit if answer_length < self.limit else 0
        if room < self.min_length:
            raise SoftpromptError(
                f"The template with its learned tokens ({self.min_length}) and the answer "
                f"({answer_length}) don't fit in {max(self.limit, 0)} tokens. Shorten the "
                "template, the prompt or the answer (max_new_tokens, when generating)."
            )
        return room

    def fit(
        self,
        inputs: Sequence[FilledTemplate],
        answer_lengths: Sequence[int],
        row_locations: Sequence[str],
        stats: TruncationStats,
    ) -> list[Example]:
        """Tokenise each input, and cut it to leave room for its answer."""
        layout = self.layout
        max_lengths = map_rows(self.max_input_length, answer_lengths, row_locations)
        encoded = layout.encode([filled.text for filled in inputs])
        examples = []
        for filled, tokens, max_length in zip(inputs, encoded, max_lengths, strict=True):
            stats.rows += 1
            if len(tokens) > max_length and filled.demonstrations:
                stats.lost_demonstrations += 1
                tokens = self._drop_demonstrations(filled, max_length)
            if filled.clipped or len(tokens) > max_length:
                stats.cut += 1
            if len(tokens) > max_length:
                _, tokens = self.cut(self.fill(filled.fields, ()), max_length, tokens)
            stats.count_tokens(tokens, layout.vocabulary.unknown)
            examples.append(layout.example(tokens, filled.text))
        return examples

    def cut(
        self, filled: FilledTemplate, max_length: int, tokens: TokenIds = ()
    ) -> tuple[dict[str, str], TokenIds]:
        """Shorten the fields of an input until it fits, and return them with its tokens.

        The input has no demonstrations. Giving its `tokens` saves encoding it again.
        """
        fields = {column: self._clip(text) for column, text in filled.fields.items()}
        tokens = tokens or self._encode(filled)
        while len(tokens) > max_length:
            fields = self._shorten_fields(fields, excess=len(tokens) - max_length)
            tokens = self._encode(self.fill(fields, ()))
        return fields, tokens

    def _clip(self, text: str) -> str:
        if self._keep_end:
            return text[max(len(text) - self.layout.max_characters, 0) :]
        return self.layout.clip(text)

    def _encode(self, filled: FilledTemplate) -> TokenIds:
        return self.layout.encode([filled.text])[0]

    def _drop_demonstrations(self, filled: FilledTemplate, max_length: int) -> TokenIds:
        """The input with as many of its last demonstrations as fit."""

        def without_first(count: int) -> TokenIds:
            return self._encode(self.fill(filled.fields, filled.demonstrations[count:]))

        counts = range(len(filled.demonstrations))
        fewest = bisect_left(counts, True, key=lambda n: len(without_first(n)) <= max_length)
        return without_first(fewest)

    def _shorten_fields(self, fields: dict[str, str], excess: int) -> dict[str, str]:
        """Take `excess` tokens, each from whichever field is longest at the time."""
        encoded = self.layout.vocabulary.encode_with_offsets(list(fields.values()))
        offsets = {column: found for column, (_, found) in zip(fields, encoded, strict=True)}
        uses = {column: self.layout.count_uses(column) for column in fields}
        lengths = {column: len(offsets[column]) for column in fields}
        while excess > 0 and any(lengths.values()):
            longest = max(lengths, key=lengths.__getitem__)
            lengths[longest] -= 1
            excess -= uses[longest]

        return {
            column: self._keep_tokens(text, offsets[column], lengths[column])
            for column, text in fields.items()
        }

    def _keep_tokens(self, text: str, offsets: Offsets, count: int) -> str:
        """The text's first `count` tokens, or its last."""
        if count == 0:
            return ""
        if count == len(offsets):
            return text
        # Several tokens may spell one character, so make sure that something goes.
        if self._keep_end:
            return text[max(offsets[-count][0], 1) :]
        return text[: min(offsets[count - 1][1], len(text) - 1)]
