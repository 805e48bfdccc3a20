"""Cross-attention for short answers, without projecting the encoder's states at every layer.

`q · (W m)` is `(Wᵀ q) · m`, and the values' projection can likewise follow their weighted sum.
With one query per row, that moves two products from every input token to a single token.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.attention import AttentionMetadata
from softprompt.engine.forest import Spans
from softprompt.engine.tiles import Tiling

CALLS_IN_TOKENS = 48
"""What the extra calls cost, as a number of tokens to project."""


def pays(memory: Tensor, spans: Spans, queries: int, head_size: int) -> bool:
    """Folding takes less arithmetic but more calls, so it is for a CPU, in full precision."""
    folded = CALLS_IN_TOKENS + queries + 2 * (spans.last - spans.first).sum() / head_size
    plain = memory.is_cpu and memory.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and folded < 0.7 * len(memory)


@dataclass(kw_only=True)
class FoldedAttentionMetadata(AttentionMetadata):
    """The layers are given one state of zeros to project, which yields only their biases."""

    arrangement: Tiling
    memory: Tensor

    def __post_init__(self) -> None:
        # Given keys have no state behind them.
        given = sum(block[0].shape[1] for block in self.given)
        padded = F.pad(self.memory, (0, 0, given, 0))
        self._memories = [states[:, 0] for states in self.arrangement.of_keys(padded[:, None])]

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        heads, size = query.shape[1:]
        to_keys, to_values = (m.weight.view(heads, size, -1) for m in module.softprompt_projections)
        biases = (bias.expand(len(self.memory), -1, -1) for bias in (key, value))
        key, value = self.keys_and_values(module.softprompt_site[1], *biases)
        query = query * (options.get("scaling") or size**-0.5)
        wide = torch.einsum("qhs,hsw->qhw", query, to_keys)
        tiling, outputs = self.arrangement, []
        parts = zip(tiling.gather(0, query, key, value), tiling.of_queries(wide), strict=True)
        for index, ((q, k, v), w) in enumerate(parts):
            memory = self._memories[index]
            scores = (w.flatten(1, 2) @ memory.mT).unflatten(1, w.shape[1:3]) + q @ k.mT
            shares = (scores + self.mask(index, q, None, None)).softmax(-1)
            outputs.append(
                torch.cat([shares @ v, (shares.flatten(1, 2) @ memory).view(w.shape)], 3)
            )
        direct, mixed = tiling.join(outputs).tensor_split([size], -1)
        return direct + torch.einsum("qhw,hsw->qhs", mixed, to_values)
