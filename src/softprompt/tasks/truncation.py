"""Make a row fit the backbone: drop demonstrations whole, and only then cut its own text."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softprompt.errors import SoftpromptError, SoftpromptWarning
from softprompt.tasks.example import Example, TokenIds
from softprompt.tasks.layout import Layout
from softprompt.tasks.rows import map_rows


@dataclass
class TruncationStats:
    """What rendering lost, gathered so that the user is told once."""

    rows: int = 0
    cut: int = 0
    thinned: int = 0
    tokens: int = 0
    unknown: int = 0

    def warn(self) -> None:
        if self.cut:
            message = f"{self.cut} of {self.rows} rows were too long, and cut in the longest field."
            warnings.warn(message, SoftpromptWarning, stacklevel=3)
        if self.thinned:
            message = (
                f"{self.thinned} of {self.rows} rows had no room for all their demonstrations."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)
        if self.unknown:
            message = (
                f"{self.unknown} of {self.tokens} tokens became <unk>: "
                "this model's vocabulary can't spell some of the text."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)

    def count(self, ids: TokenIds, unknown: int | None) -> None:
        self.tokens += len(ids)
        self.unknown += ids.count(unknown)


class Draft(NamedTuple):
    fields: dict[str, str]
    shots: Sequence[str]
    """The demonstrations' texts."""
    text: str


class Truncator:
    def __init__(self, layout: Layout, columns: Sequence[str], limit: int) -> None:
        self.layout, self.limit = layout, limit
        self.bare = len(self._encode(dict.fromkeys(columns, ""), ()))

    def clip(self, text: str) -> str:
        return text[: self.layout.most]

    def draft(self, fields: dict[str, str], shots: Sequence[str]) -> Draft:
        clipped = {name: self.clip(text) for name, text in fields.items()}
        shots = self.layout.hopeful(shots)
        return Draft(fields, shots, self.layout.fill(clipped, shots))

    def room(self, answer: int) -> int:
        """How many input tokens fit beside an answer of this length."""
        if self.layout.spec.kind != "encoder-decoder":
            room = self.limit - answer + (self.layout.spec.kind == "masked")
        elif self.layout.spec.positions and self.layout.has_mask:
            room = self.limit - answer  # The decoder writes the input again before it answers.
        else:
            room = self.limit if answer + 1 <= self.limit else 0
        if room < self.bare:
            raise SoftpromptError(
                f"The template with its learned tokens ({self.bare}) and the answer ({answer}) "
                f"don't fit in {max(self.limit, 0)} tokens. Shorten the template, the prompt or "
                "the answer (max_new_tokens, when generating)."
            )
        return room

    def fit(
        self,
        drafts: Sequence[Draft],
        needs: Sequence[int],
        row_locations: Sequence[str],
        stats: TruncationStats,
    ) -> list[Example]:
        """`needs` are the lengths of the answers."""
        layout, examples = self.layout, []
        rooms, encoded = (
            map_rows(self.room, needs, row_locations),
            layout.encode([d.text for d in drafts]),
        )
        for (fields, shots, _), tokens, room in zip(drafts, encoded, rooms, strict=True):
            stats.rows += 1
            if len(tokens) > room and shots:
                stats.thinned += 1
                tokens = self._thin(fields, shots, room)
            stats.cut += len(tokens) > room or any(t != self.clip(t) for t in fields.values())
            while len(tokens) > room:
                fields = self._shorten(fields, len(tokens) - room)
                tokens = self._encode(fields, ())
            stats.count(tokens, layout.vocabulary.unknown)
            leads = len(tokens) > len(layout.lead) and tokens[: len(layout.lead)] == layout.lead
            mask = tokens.index(layout.vocabulary.mask_id) if layout.spec.kind == "masked" else 0
            examples.append(
                Example(tokens, len(layout.lead) * leads, mask, layout.decoder_start_ids(tokens))
            )
        return examples

    def _encode(self, fields: dict[str, str], shots: Sequence[str]) -> TokenIds:
        return self.layout.encode([self.draft(fields, shots).text])[0]

    def _thin(self, fields: dict[str, str], shots: Sequence[str], room: int) -> TokenIds:
        """Keep as many of the last demonstrations as fit."""
        fits = bisect_left(
            range(len(shots)), True, key=lambda n: len(self._encode(fields, shots[n:])) <= room
        )
        return self._encode(fields, shots[fits:])

    def _shorten(self, row: dict[str, str], excess: int) -> dict[str, str]:
        """Take tokens from the end of whichever field is longest at the time."""
        ends = {
            name: self.layout.vocabulary.token_ends(self.clip(text)) for name, text in row.items()
        }
        uses = {name: self.layout.uses(name) for name in row}
        kept = {name: len(ends[name]) for name in row}
        while excess > 0 and any(kept.values()):
            longest = max(kept, key=kept.__getitem__)
            kept[longest] -= 1
            excess -= uses[longest]
        shorter = {}
        for name, text in row.items():
            if kept[name] < len(ends[name]):
                # Several tokens may spell one character, so make sure that something goes.
                text = text[: min(ends[name][kept[name] - 1], len(text) - 1)] if kept[name] else ""
            shorter[name] = self.clip(text) if ends[name] else ""
        return shorter
