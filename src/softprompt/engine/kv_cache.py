"""The keys and values of rows that are being decoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.attention import concat_groups
from softprompt.engine.forest import Array
from softprompt.engine.packing import KeyValues
from softprompt.engine.tiles import padded_ranges
from softprompt.engine.transfer import to_device


class KVCache:
    """One attention site's keys for some rows, as a dense batch that attention reads in place.

    A row's beams all append to the one row, and `visible` says which keys are whose. So beams
    share their input, and reordering them moves a mask instead of the keys.
    """

    def __init__(self, keys: KeyValues, seen: list[Array], beams: int, grows: bool) -> None:
        assert keys.layers is not None
        device = keys.layers[0][0].device
        lengths = np.array([len(row) for row in seen])
        slots, real = padded_ranges(np.cumsum(lengths) - lengths, lengths)
        index = np.concatenate(seen)[slots]
        self.grows = grows
        self.visible = to_device(real, device)[:, None].repeat(1, beams, 1)
        self.key_positions = to_device(keys.positions[index], device)
        self.query_positions = self.key_positions[:, -1:].repeat(1, beams)
        self.tokens = slice(0)
        """Where these rows are in the pass."""
        picked = to_device(index, device)
        self._stores = [
            states[picked.to(states.device)].transpose(1, 2).contiguous()
            for pair in keys.layers
            for states in pair
        ]

    def step(self, tokens: slice) -> None:
        """Make room for one more token on each beam."""
        self.tokens = tokens
        if not self.grows:
            return
        rows, beams, used = self.visible.shape
        self.query_positions = self.query_positions + 1
        own = torch.eye(beams, dtype=torch.bool, device=self.visible.device).expand(rows, -1, -1)
        self.visible = torch.cat([self.visible, own], 2)
        self.key_positions = torch.cat([self.key_positions, self.query_positions], 1)
        if used + beams > self._stores[0].shape[2]:
            for index, store in enumerate(self._stores):
                self._stores[index] = F.pad(store, (0, 0, 0, max(16 * beams, used // 2)))

    def gather(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        rows, beams, used = self.visible.shape

        def own(states: Tensor) -> Tensor:
            return states[self.tokens].unflatten(0, (rows, beams)).transpose(1, 2)

        keys, values = (store[:, :, :used] for store in self._stores[2 * layer : 2 * layer + 2])
        if self.grows:
            keys[:, :, -beams:], values[:, :, -beams:] = own(key), own(value)
        return own(query), keys, values

    def reorder(self, parents: Tensor) -> None:
        index = parents.to(self.visible.device)[..., None].expand_as(self.visible)
        self.visible = self.visible.gather(1, index)

    def shrink(self, rows: int, holes: list[int], fillers: list[int]) -> None:
        """Keep the first `rows` rows, after moving the fillers into the holes."""

        def shrunk(tensor: Tensor) -> Tensor:
            if holes:
                tensor[holes] = tensor[fillers]
            return tensor[:rows]

        self.visible = shrunk(self.visible)
        self.key_positions = shrunk(self.key_positions)
        self.query_positions = shrunk(self.query_positions)
        self._stores = [shrunk(store) for store in self._stores]


@dataclass(frozen=True)
class KVCaches:
    """One site's caches in a pass, whose tokens are already in their order."""

    groups: Sequence[KVCache]

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        return (cache.gather(layer, query, key, value) for cache in self.groups)

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return concat_groups(outputs)
