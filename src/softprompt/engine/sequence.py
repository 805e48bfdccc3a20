"""One row that is being generated: its tokens so far and, in a beam search, its beams."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from softprompt.engine.runner import ModelInput
from softprompt.tasks import GenerationOptions, TokenIds

Detokenize = Callable[[Sequence[int]], str]
"""From token ids to their text."""

UNUSED_BEAM_SCORE = -1e9
"""Low enough that the beam is never chosen, yet finite, as in transformers."""


@dataclass(frozen=True)
class GenerationRequest:
    """A row to generate from, with all that decides its tokens."""

    row: ModelInput
    options: GenerationOptions
    eos_ids: TokenIds
    detokenize: Detokenize
    """Stop strings are looked for in its text."""
    seed: int = 0
    """Each row draws from its own generator, so that its batch can't change its sample."""
    num_forced_tokens: int = 0
    """Those that the model is made to write first, as BART is. transformers counts them as new."""

    @property
    def bucket(self) -> tuple[int, int, int]:
        """Rows of a bucket are padded to the longest, so lengths are grouped by powers of two."""
        input_length = max(len(self.row.example.tokens), 64)
        output_length = max(self.options.max_new_tokens, 128)
        return self.options.num_beams, input_length.bit_length(), output_length.bit_length()


class BeamCandidate(NamedTuple):
    """One way to extend a beam search by a token."""

    score: float
    parent: int
    token: int


class SequenceGroup:
    """A request's progress: one sequence or, in a beam search, one for each beam.

    Attributes:
        beams: The new tokens of each beam.
        scores: The log-probability of each beam.
        parents: For each beam, the beam of the step before that it continues.
        finished: Whether it has ended or was cancelled, and so needs no further step.
        output_ids: Once it has ended, its new tokens, with the end token if it reached one.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.options = request.options
        self.num_beams = request.options.num_beams
        self.beams: list[TokenIds] = [()] * self.num_beams
        # The beams start alike, so only the first may put forward candidates.
        self.scores = [0.0] + [UNUSED_BEAM_SCORE] * (self.num_beams - 1)
        self.parents = list(range(self.num_beams))
        self.finished = False
        self.output_ids: TokenIds = ()
        self._hypotheses: list[tuple[float, TokenIds]] = []  # Beams that have ended, best first.
        # A token is at least a byte, so a stop string that has just ended lies within this many.
        stop_sizes = [len(stop.encode()) for stop in self.options.stop_strings]
        self._stop_window = 1 + max(stop_sizes, default=0)

    @property
    def num_new_tokens(self) -> int:
        return self.request.num_forced_tokens + len(self.beams[0])

    @cached_property
    def rng(self) -> random.Random:
        return random.Random(self.request.seed)

    @cached_property
    def input_ids(self) -> np.ndarray:
        """The tokens before the new ones that penalties count. Learned tokens have no id."""
        example = self.request.row.example
        ids = np.array(example.decoder_start_ids or example.tokens, np.int64)
        return ids[ids >= 0]

    def append(self, token: int) -> None:
        """Take a step of greedy decoding or of sampling."""
        tokens = (*self.beams[0], token)
        self.beams = [tokens]
        if self._has_ended(tokens):
            self._finish(tokens)

    def extend_beams(self, candidates: Sequence[BeamCandidate]) -> None:
        """Take a step of beam search, from candidates that are sorted best first.

        The rules for ranking and stopping are those of transformers.
        """
        length_scale = (self.num_new_tokens + 1) ** self.options.length_penalty
        running: list[BeamCandidate] = []
        for rank, candidate in enumerate(candidates):
            tokens = (*self.beams[candidate.parent], candidate.token)
            if not self._has_ended(tokens):
                running.append(candidate)
            elif rank < self.num_beams:
                self._hypotheses.append((candidate.score / length_scale, tokens))
        self._hypotheses.sort(key=lambda hypothesis: -hypothesis[0])
        del self._hypotheses[self.num_beams :]

        if not running or self._cannot_improve(running[0].score / length_scale):
            self._finish(self._hypotheses[0][1])
            return
        del running[self.num_beams :]
        while len(running) < self.num_beams:
            running.append(running[0]._replace(score=UNUSED_BEAM_SCORE))
        self.beams = [(*self.beams[candidate.parent], candidate.token) for candidate in running]
        self.scores = [candidate.score for candidate in running]
        self.parents = [candidate.parent for candidate in running]

    def _cannot_improve(self, best_running_score: float) -> bool:
        if len(self._hypotheses) < self.num_beams:
            return False
        worst_score = self._hypotheses[-1][0]
        return self.options.early_stopping or best_running_score <= worst_score

    def _has_ended(self, tokens: TokenIds) -> bool:
        if tokens[-1] in self.request.eos_ids:
            return True
        if self.request.num_forced_tokens + len(tokens) >= self.options.max_new_tokens:
            return True
        if not self.options.stop_strings:
            return False
        tail = self.request.detokenize(tokens[-self._stop_window :])
        return any(stop in tail for stop in self.options.stop_strings)

    def _finish(self, tokens: TokenIds) -> None:
        self.output_ids = tokens
        self.finished = True
