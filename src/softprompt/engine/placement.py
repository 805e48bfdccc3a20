"""Where a row's tokens go and where its answers are read, for each kind of backbone.

The packed and the padded runners both follow these placements.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


class Placement(NamedTuple):
    """One input to the backbone, and the states that are read from it.

    With `decoder_ids`, each answer continues them: its first token is predicted at their last
    token, and each further one at the answer's token before it. Without them, an answer's tokens
    are predicted at the encoder's tokens from `mask_index` on.

    Attributes:
        answers: Indices into `Example.answers`. There are none if only the input is read.
        encoder_ids: The tokens that are read bidirectionally, if any.
        decoder_ids: The tokens that are read causally before an answer, if any.
        mask_index: The first mask among `encoder_ids`.
        token_type_ids: The segment of each of `encoder_ids`, or nothing if all are 0.
        input_indices: The input's tokens whose states are read: among `encoder_ids` if there are
            any, and otherwise among `decoder_ids`. Only a row's sole placement has any.
    """

    answers: range | list[int]
    encoder_ids: TokenIds = ()
    decoder_ids: TokenIds = ()
    mask_index: int = 0
    token_type_ids: TokenIds = ()
    input_indices: Sequence[int] = ()


def place(kind: Kind, example: Example) -> list[Placement]:
    """The inputs that a kind of backbone must read to give all of a row's scores."""
    if example.objective == "next_tokens" and kind != "decoder":
        raise SoftpromptError(f"A conversation needs a decoder, but the model's kind is {kind!r}.")
    answers = read_answers(kind, example)
    if answers:
        return _PLACEMENTS[kind](example, answers)
    indices = input_indices(kind, example)
    if kind == "decoder":
        return [Placement([], decoder_ids=example.tokens, input_indices=indices)]
    segments = token_type_ids(example)
    return [Placement([], example.tokens, token_type_ids=segments, input_indices=indices)]


def read_answers(kind: Kind, example: Example) -> tuple[TokenIds, ...]:
    """The first of a row's answers: those whose tokens each need a state."""
    if example.scores_tokens or example.objective == "next_tokens" or _is_pooled(kind, example):
        return ()
    # Label vectors are all compared with one state.
    return example.answers[:1] if example.has_label_vectors else example.answers


def input_indices(kind: Kind, example: Example) -> Sequence[int]:
    """The indices of the input's tokens whose states a row needs."""
    if example.objective == "next_tokens":
        return [index - 1 for index in example.token_indices]
    if _is_pooled(kind, example):
        # The checkpoint pools a text's tokens, and learned tokens are none of those.
        return [index for index, token in enumerate(example.tokens) if token >= 0]
    return example.token_indices


def _is_pooled(kind: Kind, example: Example) -> bool:
    labels_whole_row = example.has_label_vectors and not example.scores_tokens
    return kind == "sentence-encoder" and labels_whole_row


def _place_on_decoder(example: Example, answers: Sequence[TokenIds]) -> list[Placement]:
    return [Placement(range(len(answers)), decoder_ids=example.tokens)]


def _place_on_encoder_decoder(example: Example, answers: Sequence[TokenIds]) -> list[Placement]:
    return [Placement(range(len(answers)), example.tokens, example.decoder_start_ids)]


def _place_on_encoder(example: Example, answers: Sequence[TokenIds]) -> list[Placement]:
    """An answer needs one mask for each of its tokens, so each length has an input of its own."""
    segments = token_type_ids(example)
    answers_by_length: dict[int, list[int]] = {}
    for index, answer in enumerate(answers):
        answers_by_length.setdefault(len(answer), []).append(index)
    return [
        Placement(
            answer_indices,
            encoder_ids=_repeat_at(example.tokens, example.mask_index, length),
            mask_index=example.mask_index,
            token_type_ids=_repeat_at(segments, example.mask_index, length),
        )
        for length, answer_indices in answers_by_length.items()
    ]


def token_type_ids(example: Example) -> TokenIds:
    """The segment of each of a row's tokens, or nothing if all are 0."""
    if example.second_segment_start is None:
        return ()
    second_length = len(example.tokens) - example.second_segment_start
    return (0,) * example.second_segment_start + (1,) * second_length


def _repeat_at(values: TokenIds, index: int, count: int) -> TokenIds:
    return values[:index] + values[index : index + 1] * count + values[index + 1 :]


_PLACEMENTS: dict[Kind, Callable[[Example, Sequence[TokenIds]], list[Placement]]] = {
    "decoder": _place_on_decoder,
    "encoder-decoder": _place_on_encoder_decoder,
    "masked": _place_on_encoder,
    "sentence-encoder": _place_on_encoder,
}
