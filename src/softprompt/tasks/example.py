"""What a task hands to the engine, and the little it must know about the backbone to do so."""

from dataclasses import dataclass
from typing import Literal

TokenIds = tuple[int, ...]
Kind = Literal["decoder", "encoder-decoder", "masked"]


@dataclass(frozen=True)
class ModelSpec:
    kind: Kind
    positions: int | None
    """How many tokens fit; None where positions are relative."""
    decoder_start_ids: TokenIds
    """An encoder-decoder's start token, and any that it is made to write first."""
    eos_ids: TokenIds
    """Tokens that end generation."""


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
    """The label that each answer spells. With none, the answers are targets, not rivals."""
    gold: int = 0
    target_probs: tuple[float, ...] = ()
    """The labels' probabilities to learn, if they aren't all on `gold`."""
    mean: bool = False
    """Whether a label's score is the mean over its tokens, and not the sum."""
    absolute: bool = False
    """Whether the scores must be true log-probabilities, and not only up to a constant."""
