"""Keys and values that outlast a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.attention import end_to_end
from softprompt.engine.forest import Array, Spans
from softprompt.engine.tiles import ragged
from softprompt.engine.transfer import send


@dataclass
class Keys:
    """All the keys of one site in a finished pass."""

    spans: Spans
    blocks: Sequence[Tensor]
    """If recorded, `[layers, 2, keys, heads, size]`: one for each layer, or one for all of them."""

    def select(self, index: Array) -> Tensor:
        at = send(index, device := self.blocks[0].device)
        return torch.cat([block[:, :, at.to(block.device)].to(device) for block in self.blocks])


@dataclass
class Cache:
    """One attention site's keys for some rows, as a dense batch that attention reads in place.

    A row's beams all append to the one row, and `visible` says which keys are whose. So beams
    share their input, and reordering them moves a mask instead of the keys.
    """

    visible: Tensor  # [rows, beams, keys]
    query_positions: Tensor
    key_positions: Tensor
    blocks: list[Tensor]
    """`[layers, 2, rows, heads, room, size]`: one for each layer, or one for all of them."""
    slots: Tensor | None
    """Where the newest tokens' keys go, if this site's keys grow."""

    @classmethod
    def of(cls, keys: Keys, seen: list[Array], beams: int, grows: bool) -> "Cache":
        device = keys.blocks[0].device
        lengths = np.array([len(row) for row in seen])
        slots, real = ragged(np.cumsum(lengths) - lengths, lengths)
        index = np.concatenate(seen)[slots]
        positions, picked = send(np.stack([keys.spans.positions[index], index]), device)
        return cls(
            send(real, device)[:, None].repeat(1, beams, 1),
            positions[:, -1:].repeat(1, beams),
            positions,
            [
                block[:, :, picked.to(block.device)].transpose(3, 4).contiguous()
                for block in keys.blocks
            ],
            torch.arange(-beams, 0, device=device) + index.shape[1] if grows else None,
        )

    def step(self) -> None:
        """Make room for one more token on each beam."""
        if self.slots is None:
            return
        rows, beams, used = self.visible.shape
        self.query_positions, self.slots = self.query_positions + 1, self.slots + beams
        own = torch.eye(beams, dtype=torch.bool, device=self.visible.device).expand(rows, -1, -1)
        self.visible = torch.cat([self.visible, own], 2)
        self.key_positions = torch.cat([self.key_positions, self.query_positions], 1)
        if used + beams > self.blocks[0].shape[4]:
            for index, block in enumerate(self.blocks):
                self.blocks[index] = F.pad(block, (0, 0, 0, max(16 * beams, used // 2)))

    def layer(self, layer: int) -> tuple[Tensor, ...]:
        """Views of a layer's keys and values, as `[rows, heads, keys, size]`."""
        block, index = divmod(layer, len(self.blocks[0]))
        return self.blocks[block][index, ..., : self.visible.shape[2], :].unbind()

    def reorder(self, parents: Tensor) -> None:
        index = parents.to(self.visible.device)[..., None].expand_as(self.visible)
        self.visible = self.visible.gather(1, index)

    def shrink(self, rows: int, holes: list[int], fillers: list[int]) -> None:
        """Keep the first `rows` rows, after moving the fillers into the holes."""
        into, out_of = send([holes, fillers], self.visible.device, torch.long)

        def shrunk(tensor: Tensor) -> Tensor:
            if holes:
                tensor[into.to(tensor.device)] = tensor[out_of.to(tensor.device)]
            return tensor[:rows]

        self.visible = shrunk(self.visible)
        self.key_positions = shrunk(self.key_positions)
        self.query_positions = shrunk(self.query_positions)
        self.blocks = [shrunk(block.movedim(2, 0)).movedim(0, 2) for block in self.blocks]


@dataclass(frozen=True)
class Caches:
    """One site's caches in a pass, whose tokens are already in their order."""

    groups: Sequence[Cache]

    def split(self, states: Tensor) -> list[Tensor]:
        """From `[tokens, ...]` to each cache's `[rows, beams, ...]`."""
        shapes = [cache.query_positions.shape for cache in self.groups]
        parts = states.split([shape.numel() for shape in shapes]) if shapes[1:] else [states]
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        newest = [] if self.groups[0].slots is None else [self.split(key), self.split(value)]
        for cache, queries, *own in zip(self.groups, self.split(query), *newest, strict=True):
            stores = cache.layer(layer)
            for store, states in zip(stores, own, strict=False):
                slots = cast(Tensor, cache.slots).to(store.device)
                store.index_copy_(2, slots, states.transpose(1, 2).to(store))
            yield queries.transpose(1, 2), *stores

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return end_to_end(outputs)
