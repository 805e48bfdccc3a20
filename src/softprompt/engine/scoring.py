"""Run rows of any tasks in one pass, and give each the scores that its objective asks for."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.forest import concat_ranges
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner
from softprompt.engine.token_distributions import divergence_scores
from softprompt.engine.transfer import to_device
from softprompt.engine.vector_scores import label_vector_scores, token_vector_scores
from softprompt.engine.word_scores import next_token_scores, word_scores
from softprompt.tasks import Example

Scorer = Callable[[ModelRunner, Sequence[ModelInput], HiddenStates], Tensor]
"""From some rows and their states to all of their scores, flattened and laid end to end."""


def scores(runner: ModelRunner, rows: Sequence[ModelInput], checkpoint: bool = False) -> Tensor:
    """Score the rows in one pass.

    Args:
        runner: The backbone, packed or padded.
        rows: Rows of any tasks. `batches` splits many rows into passes.
        checkpoint: Whether the backward pass recomputes activations instead of keeping them.

    Returns:
        `[rows, columns]`: each row's scores, flattened from its example's `scores_shape`, and then
        -inf. Scores that go into a softmax may all be off by one constant.
    """
    return scores_of_states(runner, rows, runner.forward(rows, checkpoint))


def scores_of_states(
    runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates
) -> Tensor:
    """`scores`, for rows whose pass has already run."""
    groups: dict[Scorer, list[int]] = {}
    for index, (_, example) in enumerate(rows):
        groups.setdefault(_scorer_for(example), []).append(index)

    parts = []
    for scorer, row_index in groups.items():
        group_hidden = hidden if len(groups) == 1 else hidden.of_rows(runner.kind, rows, row_index)
        parts.append(scorer(runner, [rows[index] for index in row_index], group_hidden))
    order = [index for row_index in groups.values() for index in row_index]
    return to_table(torch.cat(parts), rows, order)


def to_table(flat_scores: Tensor, rows: Sequence[ModelInput], order: Sequence[int]) -> Tensor:
    """From the scores of the rows `order`, end to end, to `[rows, columns]` padded with -inf."""
    sizes = np.array([math.prod(rows[index].example.scores_shape) for index in order])
    num_columns = max(int(sizes.max()), 1)
    cell_index = concat_ranges(np.array(order) * num_columns, sizes)
    table = flat_scores.new_full((len(rows) * num_columns,), -torch.inf)
    table = table.index_copy(0, to_device(cell_index, table.device), flat_scores)
    return table.view(len(rows), num_columns)


def _scorer_for(example: Example) -> Scorer:
    if example.token_probs is not None:
        return divergence_scores
    if example.objective == "next_tokens":
        return next_token_scores
    if example.scores_tokens:
        return token_vector_scores
    return label_vector_scores if example.has_label_vectors else word_scores
