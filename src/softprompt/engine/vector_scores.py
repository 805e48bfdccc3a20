"""Scores of label vectors: learned vectors that are compared with a row's or a token's state."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.forest import concat_ranges
from softprompt.engine.head import SentenceHead, linear_in_fp32
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, num_input_states
from softprompt.engine.transfer import select, select_cells


def label_vector_scores(
    runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates
) -> Tensor:
    """Each row's `[vectors]` logits, end to end."""
    vectors, bias, first_vector = _all_vectors(rows)
    logits = runner.head.against(row_states(runner, rows, hidden), vectors) + bias
    return _cells_by_prompt(logits, rows, first_vector, [1] * len(rows))


def token_vector_scores(
    runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates
) -> Tensor:
    """Each row's `[token_indices, vectors]` logits, flattened and end to end."""
    vectors, bias, first_vector = _all_vectors(rows)
    logits = linear_in_fp32(token_features(runner, hidden), vectors, bias)
    num_tokens = [len(example.token_indices) for _, example in rows]
    return _cells_by_prompt(logits, rows, first_vector, num_tokens)


def row_states(runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates) -> Tensor:
    """`[rows, size]`: the state at each row's answer or, on a sentence encoder, its embedding."""
    if not isinstance(runner.head, SentenceHead):
        return select(hidden.states, hidden.answer_index)
    lengths = np.array([num_input_states(runner.kind, row) for row in rows])
    embeddings = runner.head.pooling(select(hidden.input_states, hidden.input_index), lengths)
    if hidden.text_embeddings is None:
        return embeddings
    # Pooled with a long text, the few closing words that see the prompt would count for nothing.
    return F.normalize(embeddings) + hidden.text_embeddings


def token_features(runner: ModelRunner, hidden: HiddenStates) -> Tensor:
    """`[tokens, hidden]` states, centred and of unit length.

    Backbones' states differ a hundredfold in size, and one learning rate must suit them all.
    """
    states = select(hidden.input_states, hidden.input_index).float()
    runner.head.require_true_gradient(states)
    return F.normalize(states - states.mean(1, keepdim=True))


def _all_vectors(rows: Sequence[ModelInput]) -> tuple[Tensor, Tensor, dict[Prompt, int]]:
    """Every prompt's `[vectors, features]` and `[vectors]` bias, and where each prompt's begin."""
    vectors, biases = [], []
    first_vector = {}
    count = 0
    for prompt in dict.fromkeys(row.prompt for row in rows):
        assert prompt.label_vectors is not None
        first_vector[prompt] = count
        count += len(prompt.label_vectors)
        vectors.append(prompt.label_vectors)
        if prompt.label_bias is None:
            biases.append(prompt.label_vectors.new_zeros(len(prompt.label_vectors)))
        else:
            biases.append(prompt.label_bias)
    return torch.cat(vectors), torch.cat(biases), first_vector


def _cells_by_prompt(
    logits: Tensor,
    rows: Sequence[ModelInput],
    first_vector: dict[Prompt, int],
    num_positions: Sequence[int],
) -> Tensor:
    """From `[positions, all vectors]` to the logits of each position's own prompt, end to end."""
    if len(first_vector) == 1:
        return logits.flatten()
    sizes = np.repeat([len(row.example.answers) for row in rows], num_positions)  # [positions]
    firsts = np.repeat([first_vector[row.prompt] for row in rows], num_positions)  # [positions]
    position_index = np.repeat(np.arange(len(sizes)), sizes)  # [cells]
    return select_cells(logits, position_index, concat_ranges(firsts, sizes))
