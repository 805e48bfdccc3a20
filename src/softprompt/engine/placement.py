"""Where a row's tokens go and where its answers are read, for each kind of backbone.

The packed and the padded runners both follow these placements.
"""

from collections.abc import Callable
from typing import NamedTuple

from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


class Placement(NamedTuple):
    """One input to the backbone, and the answers that are read from it.

    With `decoder_ids`, each answer continues them: its first token is predicted at their last
    token, and each further one at the answer's token before it. Without them, an answer's tokens
    are predicted at the encoder's tokens from `mask_index` on.

    Attributes:
        answers: Indices into `Example.answers`.
        encoder_ids: The tokens that are read bidirectionally, if any.
        decoder_ids: The tokens that are read causally before an answer, if any.
        mask_index: The first mask among `encoder_ids`.
        token_type_ids: The segment of each of `encoder_ids`, or nothing if all are 0.
    """

    answers: range | list[int]
    encoder_ids: TokenIds = ()
    decoder_ids: TokenIds = ()
    mask_index: int = 0
    token_type_ids: TokenIds = ()


def place(kind: Kind, example: Example) -> list[Placement]:
    """The inputs that a kind of backbone must read to predict all of a row's answers."""
    return _PLACEMENTS[kind](example)


def _place_on_decoder(example: Example) -> list[Placement]:
    return [Placement(range(len(example.answers)), decoder_ids=example.tokens)]


def _place_on_encoder_decoder(example: Example) -> list[Placement]:
    return [Placement(range(len(example.answers)), example.tokens, example.decoder_start_ids)]


def _place_on_masked_lm(example: Example) -> list[Placement]:
    """An answer needs one mask for each of its tokens, so each length has an input of its own."""
    token_type_ids: TokenIds = ()
    if example.second_segment_start is not None:
        second_length = len(example.tokens) - example.second_segment_start
        token_type_ids = (0,) * example.second_segment_start + (1,) * second_length
    answers_by_length: dict[int, list[int]] = {}
    for index, answer in enumerate(example.answers):
        answers_by_length.setdefault(len(answer), []).append(index)
    return [
        Placement(
            answers,
            encoder_ids=_repeat_at(example.tokens, example.mask_index, length),
            mask_index=example.mask_index,
            token_type_ids=_repeat_at(token_type_ids, example.mask_index, length),
        )
        for length, answers in answers_by_length.items()
    ]


def _repeat_at(values: TokenIds, index: int, count: int) -> TokenIds:
    return values[:index] + values[index : index + 1] * count + values[index + 1 :]


_PLACEMENTS: dict[Kind, Callable[[Example], list[Placement]]] = {
    "decoder": _place_on_decoder,
    "encoder-decoder": _place_on_encoder_decoder,
    "masked": _place_on_masked_lm,
}
