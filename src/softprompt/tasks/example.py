"""What a task hands to the engine, and the little it must know about the backbone to do so."""

from dataclasses import dataclass
from typing import Literal

Ids = tuple[int, ...]
Kind = Literal["decoder", "encoder-decoder", "masked"]


@dataclass(frozen=True)
class Frame:
    kind: Kind
    positions: int | None
    """How many tokens fit; None where positions are relative."""
    opening: Ids
    """An encoder-decoder's start token, and any that it is made to write first."""
    ends: Ids
    """Tokens that end generation."""


@dataclass(frozen=True, slots=True)
class Example:
    """One row as token ids."""

    tokens: Ids
    """The input. Learned token `i` has the id `-1 - i`."""
    shared: int = 0
    """How many leading tokens come from the task alone."""
    mask: int = 0
    """On a masked LM, the index of the mask."""
    opening: Ids = ()
    """On an encoder-decoder, what the decoder reads before the answer."""
    answers: tuple[Ids, ...] = ((0,),)
    """Continuations to score; label vector `i` is `(-1 - i,)`. The default only marks a place."""
    labels: tuple[int, ...] = ()
    """The label that each answer spells. With none, the answers are targets, not rivals."""
    gold: int = 0
    shares: tuple[float, ...] = ()
    """The labels' probabilities to learn, if they aren't all on `gold`."""
    mean: bool = False
    """Whether a label's score is the mean over its tokens, and not the sum."""
    absolute: bool = False
    """Whether the scores must be true log-probabilities, and not only up to a constant."""
