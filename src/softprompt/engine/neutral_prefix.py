"""A prefix that leaves the model's answers nearly as they are without it, as a new LoRA does.

The keys and values of real tokens draw attention and add to every token's state. Here they are
shrunk, and the keys are then moved away from the queries that each head usually asks.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from softprompt.engine.attention import ForwardContext, site_and_layer
from softprompt.engine.compaction import by_key_head, has_rotary_positions, scaled_queries
from softprompt.engine.packed_base import PackedRunner
from softprompt.engine.runner import ModelRunner
from softprompt.tasks import TokenIds

SHRINK = 0.1
"""What is left of the real keys and values. It keeps the tokens from all learning the same."""
MARGIN = 3.0
"""The whole prefix draws about `exp(-MARGIN)` of the attention. Less would slow its learning."""


@torch.no_grad()
def neutral_prefix(
    runner: ModelRunner, embeddings: Tensor, before: TokenIds, after: TokenIds
) -> dict[str, Tensor]:
    """Like `runner.activations`, but with next to no effect on the tokens that attend to it."""
    is_decoder = runner.kind == "decoder"
    # Where a prefix moves the text's absolute positions, the text can't do without its keys.
    if isinstance(runner, PackedRunner) and (
        not is_decoder or has_rotary_positions(runner.stacks[0])
    ):
        ignored_keys: dict[str, dict[int, Tensor]] = defaultdict(dict)
        make_context = partial(_KeyFinder, ignored_keys=ignored_keys, length=len(embeddings))
        full = runner.activations(embeddings, before, after, make_context)
        neutral = {site: _with_keys(SHRINK * full[site], ignored_keys[site]) for site in full}
    else:
        full = runner.activations(embeddings, before, after)
        neutral = {site: SHRINK * prefix for site, prefix in full.items()}
        if is_decoder:
            neutral["decoder"][:, 0] = full["decoder"][:, 0]

    if is_decoder:  # Its first token is the attention sink, which later tokens rely on.
        neutral["decoder"][:, :, 0] = full["decoder"][:, :, 0]
    return neutral


def _with_keys(prefix: Tensor, keys: dict[int, Tensor]) -> Tensor:
    """Add each layer's `[heads, size]` key to a `[layers, 2, length, heads, size]` prefix's."""
    for layer, key in keys.items():
        heads, size = key.shape
        prefix[layer, 0, :, :heads, :size] += key
    return prefix


@dataclass(kw_only=True)
class _KeyFinder(ForwardContext):
    """Attends to one row as usual, and notes for each site and layer a key that it would ignore."""

    ignored_keys: dict[str, dict[int, Tensor]]
    length: int

    def attend(self, module: nn.Module, *args: Any, **options: Any) -> Tensor:
        site, layer = site_and_layer(module)
        query, key = args[:2]  # [tokens, heads, size]
        queries = by_key_head(scaled_queries(query, options), key.shape[1]).cpu()
        keys = key.transpose(0, 1).float().cpu()
        with torch.autocast("cpu", enabled=False):
            self.ignored_keys[site][layer] = _ignored_key(queries, keys, self.length)
        return super().attend(module, *args, **options)


def _ignored_key(queries: Tensor, keys: Tensor, length: int) -> Tensor:
    """`[heads, size]`: a key of which `length` copies score `MARGIN` below all of `keys` together.

    `queries` and `keys` are `[heads, tokens, size]`. It is an estimate, so it has no causal mask.
    """
    total_scores = (queries @ keys.mT).logsumexp(2).mean(1)  # [heads]
    # A key of zeros scores 0, which may be low enough already.
    wanted_scores = (total_scores - math.log(length) - MARGIN).clamp(max=0)  # [heads]

    # The key lies where the queries' mean is large and their variance small, so that all of them
    # give it much the same score. Few queries show that variance poorly, so it is damped.
    mean = queries.mean(1)  # [heads, size]
    centred = queries - mean[:, None]
    covariance = centred.mT @ centred / queries.shape[1]  # [heads, size, size]
    variances = covariance.diagonal(dim1=1, dim2=2)  # [heads, size]
    variances += variances.mean(1, keepdim=True) + 1e-6
    direction = torch.linalg.solve(covariance, mean)  # [heads, size]
    mean_scores = (direction * mean).sum(1)  # [heads]
    # Where the queries spread wider than their mean, no key is ignored by them all.
    factors = torch.where(mean_scores > 1, wanted_scores / mean_scores, 0)  # [heads]
    return direction * factors[:, None]
