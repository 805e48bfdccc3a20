"""The attention function that transformers calls in place of its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from softprompt.engine.cpu.linear import emulated

NAME = "softprompt"
PositionRule = Callable[[Tensor, Tensor], Tensor]
"""From queries' and keys' positions to a mask or a bias."""


class Group(Protocol):
    """A dense batch of attention: tiles of a forest, or rows that are being decoded."""

    @property
    def visible(self) -> Tensor: ...
    @property
    def query_positions(self) -> Tensor: ...
    @property
    def key_positions(self) -> Tensor: ...


class Arrangement(Protocol):
    """From a packed row's `[tokens, heads, size]` to each group's `[n, heads, tokens, size]`."""

    @property
    def groups(self) -> Sequence[Group]: ...
    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterable[tuple[Tensor, ...]]: ...
    def join(self, outputs: Sequence[Tensor]) -> Tensor: ...


@dataclass
class AttentionMetadata:
    """How every layer of one attention site attends in one pass."""

    arrangement: Arrangement
    given: Sequence[Sequence[Tensor]] = ()
    """Keys and values that aren't computed: per block and layer, `[2, length, heads, size]`."""
    record: list[tuple[Tensor, Tensor]] | None = None
    """If a list, it receives each layer's keys and values, the given ones first."""
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.given:
            keys, values = zip(*(block[layer].to(key) for block in self.given), strict=True)
            key, value = torch.cat([*keys, key]), torch.cat([*values, value.to(key)])
        if self.record is not None:
            self.record.append((key, value))
        return key, value

    def mask(self, index: int, like: Tensor, window: Any, bias: PositionRule | None) -> Tensor:
        """A group's additive mask. Layers with the same window and bias share it."""
        key = (index, like.dtype, like.device, window, bias)
        if key not in self._masks:
            group = self.arrangement.groups[index]
            visible = group.visible
            asking, seen = group.query_positions[:, :, None], group.key_positions[:, None, :]
            if window is not None:
                visible = visible & window(0, 0, asking, seen)
            scores = like.new_zeros(()) if bias is None else bias(asking, seen).to(like)
            self._masks[key] = torch.where(visible[:, None].to(like.device), scores, -torch.inf)
        return self._masks[key]

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Any,
        scaling: float | None = None,
        position_bias: PositionRule | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        layer, outputs = module.softprompt_site[1], []
        key, value = self.keys_and_values(layer, key, value)
        for index, (q, k, v) in enumerate(self.arrangement.gather(layer, query, key, value)):
            if q.is_cpu and emulated(q.dtype) and not torch.is_autocast_enabled("cpu"):
                q, k, v = q.float(), k.float(), v.float()
            mask = self.mask(index, q, window, position_bias)
            if softcap is None and s_aux is None:
                out = _fused(q, k, v, mask, scaling)
            else:
                out = _spelled_out(q, k, v, mask, scaling, softcap, s_aux)
            outputs.append(out.to(value.dtype))
        return self.arrangement.join(outputs)


@dataclass
class ForwardContext:
    """The state of one forward pass.

    It travels as a keyword argument, so threads never share it and checkpointing replays it.
    """

    plans: dict[str, AttentionMetadata]
    read: Tensor | None = None
    """The tokens whose output is wanted, if not all."""
    checkpoint: bool = False

    def attend(self, module: Any, *args: Any, **options: Any) -> Tensor:
        return self.plans[module.softprompt_site[0]].attend(module, *args, **options)


def end_to_end(outputs: Sequence[Tensor]) -> Tensor:
    """From groups' `[n, heads, tokens, size]` to one `[tokens, heads, size]`."""
    flat = [output.transpose(1, 2).flatten(0, 1) for output in outputs]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    shape, groups = query.shape[:3], key.shape[1]
    if shape[2] == mask.shape[1] == 1:
        # In decoding, heads that share keys pass as one head's queries, and read those keys once.
        query = query.reshape(shape[0], groups, -1, query.shape[3])
    output = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != groups
    )
    return output.reshape(*shape, -1)


def _spelled_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with capped scores or sinks, which the fused kernel has no room for."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = (query @ key.mT * (scaling or query.shape[-1] ** -0.5)).float()
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(-1, 1, 1))
    return (scores - total).exp().to(value.dtype) @ value


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    output = kwargs.pop(NAME).attend(module, query, key, value, attention_mask, **kwargs)
    return output.unsqueeze(0), None


def _window(mask_function: Any, local_size: int | None = None, **_: Any) -> Any:
    """Pass on a model's own rule for local attention, to be applied to real positions."""
    return None if local_size is None else mask_function


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _window)
