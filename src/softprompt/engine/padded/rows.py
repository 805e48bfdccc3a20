"""The rows of a padded batch: which there are, which share a call, and where states are read."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.placement import place
from softprompt.engine.runner import ModelInput
from softprompt.tasks import TokenIds
from softprompt.tasks.example import Kind


class PaddedRow(NamedTuple):
    """One row of a padded batch. `prefixed` is its prompt, if that has prefixes."""

    prefixed: Prompt | None
    encoder_ids: TokenIds
    decoder_ids: TokenIds
    token_type_ids: TokenIds

    @property
    def length(self) -> int:
        return len(self.encoder_ids) + len(self.decoder_ids)


Read = tuple[PaddedRow, int]
"""A state that is needed: its row, and its token's index."""


def find_reads(
    kind: Kind, row: ModelInput, soft_tokens: SoftTokens
) -> tuple[list[Read], list[Read]]:
    """The states that predict a row's answer tokens, and those of its input that it needs."""
    prompt, example = row
    prefixed = prompt if prompt.prefixes else None
    example = replace(example, tokens=soft_tokens.renumber(prompt, example.tokens))
    by_answer: dict[int, list[Read]] = {}
    input_reads: list[Read] = []
    for placement in place(kind, example):
        padded_row = PaddedRow(
            prefixed, placement.encoder_ids, placement.decoder_ids, placement.token_type_ids
        )
        input_reads += [(padded_row, index) for index in placement.input_indices]
        answers = {index: example.answers[index] for index in placement.answers}
        if placement.decoder_ids:
            by_answer |= _continue_with_answers(padded_row, answers)
            continue
        for index, answer in answers.items():
            masks = range(placement.mask_index, placement.mask_index + len(answer))
            by_answer[index] = [(padded_row, mask) for mask in masks]
    answer_reads = [read for index in sorted(by_answer) for read in by_answer[index]]
    return answer_reads, input_reads


def stack_prefixes(batch: Sequence[PaddedRow], site: str) -> Tensor | None:
    """`[rows, layers, 2, length, heads, size]`, or None if the rows have no prefix at this site."""
    prompts = [row.prefixed for row in batch if row.prefixed and site in row.prefixed.prefixes]
    if not prompts:
        return None
    if len(set(prompts)) == 1:
        return prompts[0].prefixes[site].expand(len(batch), *prompts[0].prefixes[site].shape)
    return torch.stack([prompt.prefixes[site] for prompt in prompts])


def _continue_with_answers(row: PaddedRow, answers: dict[int, TokenIds]) -> dict[int, list[Read]]:
    """Where each answer's tokens are predicted. Answers that begin alike share those states."""
    last_index = len(row.decoder_ids) - 1
    after: dict[TokenIds, Read] = {}  # By the answer's tokens that have been read.
    reads = {}
    for index, answer in sorted(answers.items(), key=lambda item: -len(item[1])):
        continued = row._replace(decoder_ids=row.decoder_ids + answer[:-1])
        reads[index] = [
            after.setdefault(answer[:count], (continued, last_index + count))
            for count in range(len(answer))
        ]
    return reads


def group_alike(
    rows: Sequence[PaddedRow], pads_encoder: bool, pads_decoder: bool
) -> list[list[int]]:
    """The indices of rows that may share a call. A stack that can't be padded needs one length."""
    groups: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        prefixes = row.prefixed.prefixes if row.prefixed else {}
        prefix_lengths = tuple((site, prefix.shape[2]) for site, prefix in prefixes.items())
        encoder_length = None if pads_encoder else len(row.encoder_ids)
        decoder_length = None if pads_decoder else len(row.decoder_ids)
        key = (prefix_lengths, bool(row.decoder_ids), encoder_length, decoder_length)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def split_by_length(
    rows: Sequence[PaddedRow], indices: list[int], call_tokens: int
) -> Iterator[list[int]]:
    """Take rows longest first, and start a new call wherever that saves enough padding."""
    indices = sorted(indices, key=lambda index: -rows[index].length)
    start = 0
    for stop, index in enumerate(indices):
        padding_per_row = rows[indices[start]].length - rows[index].length
        if padding_per_row * (len(indices) - stop) > call_tokens:
            yield indices[start:stop]
            start = stop
    yield indices[start:]
