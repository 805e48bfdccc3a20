"""Guess a sequence's next tokens from its own input and output, as prompt lookup decoding does.

A pass for one token spends its time reading the weights, so a few more tokens cost little. Every
token is still chosen from the model's own logits, so a draft changes only the number of passes.
"""

import numpy as np
from torch import Tensor

from softprompt.engine.cpu.linear import emulated
from softprompt.engine.forest import Array
from softprompt.engine.sequence import SequenceGroup

MAX_DRAFT_TOKENS = 7
MIN_MATCH_LENGTH = 2
"""A draft adds a tenth to a half to a pass, and after one matching token it is too often wrong."""
DRAFT_TOKENS_PER_MATCH = 2
"""The more tokens match, the likelier it is that the sequence is copying."""


def propose(group: SequenceGroup, embeddings: Tensor) -> list[int]:
    """The tokens that followed the sequence's latest ones where those last appeared, if they did.

    `embeddings` is the decoder's `[vocabulary, width]` table. It stands for the model's weights.
    """
    # Nothing has been measured on a GPU, and an emulated precision is fast only for one token.
    if not embeddings.is_cpu or emulated(embeddings.dtype):
        return []
    history = np.array(group.request.row.example.tokens + group.beams[0])
    # Learned tokens have negative ids, and an encoder may have a vocabulary of its own.
    history = history[(history >= 0) & (history < len(embeddings))]
    match_end, match_length = _longest_match(history)
    if match_length < MIN_MATCH_LENGTH:
        return []
    room = group.options.max_new_tokens - group.num_new_tokens - 1
    length = min(DRAFT_TOKENS_PER_MATCH * match_length, MAX_DRAFT_TOKENS, room)
    return history[match_end : match_end + length].tolist()


def _longest_match(history: Array) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of `history`'s ending, latest first."""
    ends = np.arange(len(history))  # The places where the last `length` tokens also end.
    length = 0
    while length < min(MAX_DRAFT_TOKENS, len(history)):
        longer = ends[ends > length]
        longer = longer[history[longer - length - 1] == history[-length - 1]]
        if not len(longer):
            break
        ends = longer
        length += 1
    return int(ends[-1]), length
