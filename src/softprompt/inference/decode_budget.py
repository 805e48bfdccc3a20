"""How much may be decoded at once, and how much of that the admitted rows take."""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from softprompt.inference.logprobs import TokenLogprobs
from softprompt.inference.requests import TextRequest
from softprompt.inference.scoring_queue import PendingInput
from softprompt.inference.submission import Submission


@dataclass(frozen=True)
class DecodeBudget:
    """How much may be decoded at once.

    Attributes:
        beams: The size of a full batch. Submissions' minimum shares may double it.
        keys: The tokens that the KV cache may hold, with prefixes, shared tokens and padding.
            Only a row that is larger than this by itself exceeds it, and that row runs alone.
        reserved_keys: Those of them that are kept for submissions' minimum shares.
    """

    beams: int
    keys: int
    reserved_keys: int = 0


@dataclass(eq=False)
class GeneratingRow:
    """A request for text, from when it is queued until it ends."""

    submission: Submission
    index: int
    request: TextRequest
    num_keys: int
    """The most that it can come to hold."""
    bucket: Hashable
    """Rows of one bucket share a cache, in which each is padded to the longest."""
    max_batch_rows: int = sys.maxsize
    """After a step has failed, the most rows that it may run among."""
    logprobs: tuple[TokenLogprobs, ...] = ()
    to_score: list[PendingInput] = field(default_factory=list)
    """Its submission's inputs that share its text, and wait for it to be admitted."""

    @property
    def num_beams(self) -> int:
        return self.request.generation.options.num_beams


class DecodeLoad:
    """What the admitted rows take of the budget."""

    def __init__(self, rows: Sequence[GeneratingRow]) -> None:
        self.rows = self.beams = self.keys = 0
        self.max_rows = sys.maxsize
        self.beams_of: Counter[Submission] = Counter()
        self._bucket_shapes: dict[Hashable, tuple[int, int]] = {}  # Rows, and keys for each.
        for row in rows:
            self.add(row)

    def add(self, row: GeneratingRow) -> None:
        self.rows += 1
        self.beams += row.num_beams
        self.keys += self._added_keys(row)
        height, width = self._bucket_shapes.get(row.bucket, (0, 0))
        self._bucket_shapes[row.bucket] = (height + 1, max(width, row.num_keys))
        self.max_rows = min(self.max_rows, row.max_batch_rows)
        self.beams_of[row.submission] += row.num_beams

    def has_room(self, row: GeneratingRow, max_beams: int, max_keys: int) -> bool:
        if self.rows == 0:
            return True
        return (
            self.rows < min(self.max_rows, row.max_batch_rows)
            and self.beams + row.num_beams <= max_beams
            and self.keys + self._added_keys(row) <= max_keys
        )

    def _added_keys(self, row: GeneratingRow) -> int:
        """A row is padded to its bucket's width or, if it is longer, widens the others."""
        height, width = self._bucket_shapes.get(row.bucket, (0, 0))
        return (height + 1) * max(width, row.num_keys) - height * width
