"""Choose how a pass attends in its tiles. Only a CPU has more than one way."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softprompt.engine.attention import AttentionMetadata
from softprompt.engine.cpu.head_major import HeadMajorLayout
from softprompt.engine.cpu.unfused_attention import UnfusedAttentionMetadata
from softprompt.engine.tiles import Tiling

MAX_KEYS = 256
"""The backward pass keeps a weight for each query and key, so longer tiles are left to torch."""
MIN_QUERIES = 64
"""With fewer queries in a pass, the extra calls cost more than they save."""


def choose_metadata(
    tiling: Tiling,
    prefixes: Sequence[Sequence[Tensor]],
    recorded: list[tuple[Tensor, Tensor]] | None = None,
) -> AttentionMetadata:
    """The quickest way to attend in these tiles. The other arguments are the metadata's."""
    if not pays(tiling):
        return AttentionMetadata(tiling, prefixes, recorded)
    if not torch.is_grad_enabled():
        return AttentionMetadata(
            HeadMajorLayout(tiling), prefixes, recorded, tiling.num_invariant_groups
        )
    is_small = all(group.visible.shape[2] <= MAX_KEYS for group in tiling.groups)
    if is_small and recorded is None:
        return UnfusedAttentionMetadata(layout=tiling, prefixes=prefixes)
    return AttentionMetadata(tiling, prefixes, recorded)


def pays(tiling: Tiling) -> bool:
    """Whether a pass is on a CPU, and gains from making each head's tokens contiguous."""
    if not tiling.groups[0].visible.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    num_queries = sum(group.query_positions.numel() for group in tiling.groups)
    # Batch-invariant tiles must be computed in the same way however few the pass has.
    return num_queries >= MIN_QUERIES or tiling.num_invariant_groups > 0
