"""What a task hands to the engine, and the little it must know about the backbone to do so."""

from dataclasses import dataclass
from typing import Literal

TokenIds = tuple[int, ...]
Kind = Literal["decoder", "encoder-decoder", "masked"]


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
