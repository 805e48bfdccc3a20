"""What a task hands to the engine, and the little it must know about the backbone to do so."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

TokenIds = tuple[int, ...]
Kind = Literal["decoder", "encoder-decoder", "masked", "sentence-encoder"]
Objective = Literal["answers", "multi_label", "tags", "span", "next_tokens"]
"""Which scores an example gets, and which loss is taken of them.

| Objective | Scores | Loss |
|---|---|---|
| `answers` | `[labels]`, or `[1]` for a target text | Softmax over labels, or the text's |
| `multi_label` | `[vectors]` | Each label's sigmoid loss against `target_probs`, summed |
| `tags` | `[token_indices, vectors]` | Softmax over vectors, averaged over tokens |
| `span` | `[token_indices, 2]`, for start and end | Softmax over tokens, averaged over both |
| `next_tokens` | `[token_indices]` log-probabilities | Their negative mean |
"""
IGNORED_TAG = -100
"""In `Example.token_targets`, a token that is scored but adds nothing to the loss."""


@dataclass(frozen=True)
class ModelSpec:
    """What rendering needs to know about a backbone."""

    kind: Kind
    positions: int | None
    """How many tokens fit; None where positions are relative."""
    decoder_start_ids: TokenIds
    """An encoder-decoder's start token, and any that it is made to write first."""
    eos_ids: TokenIds
    """Tokens that end generation."""
    has_token_types: bool = False
    """Whether the model has an embedding for token type 1, as BERT does."""
    max_length: int | None = None
    """How many tokens a sentence encoder's checkpoint says that it reads: its `max_seq_length`."""


@dataclass(frozen=True, eq=False)
class TokenProbs:
    """A teacher's likeliest tokens at each token of a target text. The others share the rest."""

    token_ids: NDArray[np.int32]  # [target tokens, top]
    probs: NDArray[np.float32]  # [target tokens, top]


@dataclass(frozen=True, slots=True)
class Example:
    """One row as token ids."""

    tokens: TokenIds
    """The input. Learned token `i` has the id `-1 - i`."""
    shared_prefix_length: int = 0
    """How many leading tokens come from the task alone."""
    mask_index: int = 0
    """On a masked LM, the index of the mask."""
    decoder_start_ids: TokenIds = ()
    """On an encoder-decoder, what the decoder reads before the answer."""
    answers: tuple[TokenIds, ...] = ((0,),)
    """Continuations to score; label vector `i` is `(-1 - i,)`. The default only marks a place."""
    labels: tuple[int, ...] = ()
    """The label that each answer spells. If there are none, every answer is a right one."""
    gold: int = 0
    """The index of the right label."""
    target_probs: tuple[float, ...] = ()
    """The labels' probabilities to learn, if they aren't all on `gold`."""
    mean: bool = False
    """Whether a label's score is the mean over its tokens, and not the sum."""
    absolute: bool = False
    """Whether the scores must be true log-probabilities, and not only up to a constant."""
    second_segment_start: int | None = None
    """The index in `tokens` from which the token type is 1; None if it is 0 throughout."""
    answer_prefix: str = ""
    """The space, if any, that joins the answer to the input and is no part of its text."""
    objective: Objective = "answers"
    """Which scores and loss it gets. `multi_label`, `tags` and `span` need label vectors, which
    `answers` lists in order."""
    token_indices: tuple[int, ...] = ()
    """Indices into `tokens`: those that `tags` and `span` score, or that `next_tokens` predicts."""
    token_targets: tuple[int, ...] = ()
    """For `tags`, the right vector of each of `token_indices`. For `span`, the answer's first and
    last token, as indices into `token_indices`. It is empty if the answer isn't known."""
    text_end: int = 0
    """The index in `tokens` after the template's last field, or 0 if it isn't known. A prompt
    that reads the text once acts only on the tokens from here on."""
    token_probs: TokenProbs | None = None
    """The distribution to learn at each token of a target text, in place of the token itself."""

    @property
    def has_label_vectors(self) -> bool:
        """Whether its answers are the prompt's label vectors, and not tokens."""
        return self.answers[0][0] < 0

    @property
    def scores_tokens(self) -> bool:
        """Whether its label vectors are compared with each of the text's tokens."""
        return self.objective in ("tags", "span")

    @property
    def num_target_tokens(self) -> int:
        """How many tokens its first target text has, or 0 if it chooses among labels."""
        if self.objective == "next_tokens":
            return len(self.token_indices)
        return 0 if self.labels or self.has_label_vectors else len(self.answers[0])

    @property
    def scores_shape(self) -> tuple[int, ...]:
        """The shape of its scores. `engine.scores` gives them flattened, at the start of a row."""
        if self.objective == "next_tokens":
            return (len(self.token_indices),)
        if self.scores_tokens:
            return len(self.token_indices), len(self.answers)
        if self.has_label_vectors:
            return (len(self.answers),)
        return (max(self.labels, default=0) + 1,)
