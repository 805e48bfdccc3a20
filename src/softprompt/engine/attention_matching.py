"""Fit a few keys and values so that one layer attends as it did to many.

This follows Attention Matching (arXiv 2602.16284), which keeps the most attended keys and fits
their values by least squares. A prefix has no bias for each key, so here the keys move instead.
Every tensor is fp32, and has one entry for each key head on its first axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor

KEY_STEPS = 30
KEY_LEARNING_RATE = 0.1
"""In units of attention scores, since the keys move in the space of whitened queries."""
QUERY_DAMPING = 0.05
"""Directions with less than this share of the queries' mean variance aren't whitened further."""
VALUE_RIDGE = 1e-3
"""A key with less than about this share of the mean squared attention keeps its value."""
QUERIES_PER_CHUNK = 256
EPSILON = 1e-12


class AttentionTargets(NamedTuple):
    """Some queries, what they find in their own rows, and what they should find with a prefix.

    Attributes:
        queries: `[heads, queries, size]`, scaled so that a product with a key is a score.
        row_scores: `[heads, queries, 1]` the log-sum-exp of the scores of the row's own keys.
        row_outputs: `[heads, queries, value size]` the attention's output with no prefix.
        outputs: `[heads, queries, value size]` the output that is wanted.
        mask: `[queries, length]`, which is added to the scores of the prefix's keys.
    """

    queries: Tensor
    row_scores: Tensor
    row_outputs: Tensor
    outputs: Tensor
    mask: Tensor


def most_attended(queries: Tensor, keys: Tensor, mask: Tensor, length: int) -> Tensor:
    """`[heads, length]`, in rising order: the keys with the largest squared attention.

    `mask`, `[queries, keys]`, is added to the scores. It may hide all keys from a query.
    """
    attention = keys.new_zeros(keys.shape[:2])  # [heads, keys]
    for start in range(0, len(mask), QUERIES_PER_CHUNK):
        chunk = slice(start, start + QUERIES_PER_CHUNK)
        scores = queries[:, chunk] @ keys.mT + mask[chunk]  # [heads, chunk, keys]
        attention += scores.softmax(2).square().nansum(1)
    return attention.topk(length).indices.sort().values


@torch.inference_mode(False)
@torch.enable_grad()
def fit_prefix(targets: AttentionTargets, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Improve `[heads, length, size]` keys and values. No head ends worse than it began."""
    whitening = _whitening(targets.queries)  # [heads, size, size]
    key_change = torch.zeros_like(keys, requires_grad=True)
    optimizer = torch.optim.Adam([key_change], betas=(0.8, 0.95), eps=EPSILON)
    best_keys, best_values = keys, values
    best_errors = keys.new_full((len(keys), 1, 1), torch.inf)
    for step in range(KEY_STEPS):
        new_keys = keys + key_change @ whitening
        scores = targets.queries @ new_keys.mT + targets.mask  # [heads, queries, length]
        weights = torch.cat([scores, targets.row_scores], 2).softmax(2)
        prefix_weights, row_weight = weights.split([keys.shape[1], 1], 2)
        wanted = targets.outputs - row_weight * targets.row_outputs
        new_values = _fit_values(prefix_weights.detach(), wanted.detach(), values)
        errors = (prefix_weights @ new_values - wanted).square().sum((1, 2), keepdim=True)

        is_better = errors.detach() < best_errors  # [heads, 1, 1]
        best_errors = errors.detach().where(is_better, best_errors)
        best_keys = new_keys.detach().where(is_better, best_keys)
        best_values = new_values.where(is_better, best_values)

        optimizer.zero_grad()
        errors.sum().backward()
        optimizer.param_groups[0]["lr"] = KEY_LEARNING_RATE * min(2 * (1 - step / KEY_STEPS), 1)
        optimizer.step()
    return best_keys, best_values


def _fit_values(weights: Tensor, wanted: Tensor, values: Tensor) -> Tensor:
    """The values whose mix by `[heads, queries, length]` weights is nearest to `wanted`."""
    gram = _damped(weights.mT @ weights, VALUE_RIDGE)  # [heads, length, length]
    change = torch.linalg.solve_ex(gram, weights.mT @ (wanted - weights @ values)).result
    return values + change


def _whitening(queries: Tensor) -> Tensor:
    """`[heads, size, size]`, whose rows are steps that each change scores by about 1."""
    moments = _damped(queries.mT @ queries / queries.shape[1], QUERY_DAMPING)
    return torch.linalg.inv_ex(torch.linalg.cholesky_ex(moments).L).inverse


def _damped(matrices: Tensor, share: float) -> Tensor:
    """Add a share of each matrix's mean diagonal to its diagonal, in place."""
    diagonal = matrices.diagonal(dim1=1, dim2=2)
    diagonal += share * diagonal.mean(1, keepdim=True) + EPSILON
    return matrices
