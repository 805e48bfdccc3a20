"""Give a prefix to an encoder whose attention can't be replaced.

The prefix takes extra positions before each row. At those, the outputs of the key and value
projections are replaced by the prefix, and no other linear layer is computed. The model's own
code then attends to them, with its own position biases. A decoder's prefix goes into its cache
instead: see `padded/cache.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.engine.patching import clone, current_forward, override

_PROJECTION_NAMES = [
    ("k", "v"),
    ("key", "value"),
    ("k_proj", "v_proj"),
    ("key_proj", "value_proj"),
    ("k_lin", "v_lin"),
]


@dataclass(frozen=True)
class Projections:
    """Where an encoder computes its keys and values. Modules are given by their names in it.

    Attributes:
        layers: Each attention module, and its key and value projections' names within it.
        token_linears: The other linear layers that are applied once, to each token.
    """

    layers: list[tuple[str, str, str]]
    token_linears: list[str]

    @classmethod
    def find(cls, encoder: nn.Module, outputs: dict[str, list[Tensor]]) -> "Projections":
        """Find them from what `record_linears` saw for one row of several tokens."""
        per_token = [name for name, calls in outputs.items() if _is_one_row(calls[0])]
        layers = []
        for name, _ in encoder.named_modules():
            for key, value in _PROJECTION_NAMES:
                has_both = f"{name}.{key}" in per_token and f"{name}.{value}" in per_token
                # DeBERTa projects keys twice, the second time for positions. But a layer that
                # projects values twice is used at several depths, and one prefix can't serve it.
                if has_both and len(outputs[f"{name}.{value}"]) == 1:
                    layers.append((name, key, value))
        projections = {f"{name}.{child}" for name, *children in layers for child in children}
        others = [name for name in per_token if name not in projections and len(outputs[name]) == 1]
        return cls(layers, others)

    def select(self, outputs: dict[str, list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Each layer's `[tokens, features]` keys and values, among what `record_linears` saw."""
        return [
            (outputs[f"{name}.{key}"][0][0], outputs[f"{name}.{value}"][0][0])
            for name, key, value in self.layers
        ]

    def insert(self, encoder: nn.Module, prefixes: Tensor) -> None:
        """Make a cloned encoder use `[rows, layers, 2, length, heads, size]` prefixes."""
        by_layer = prefixes.flatten(-2).unbind(1)  # Each [rows, 2, length, features].
        for (name, key, value), prefix in zip(self.layers, by_layer, strict=True):
            attention = encoder.get_submodule(name)
            given = dict(zip((key, value), prefix.unbind(1), strict=True))
            override(attention, _attend_with_prefix, given)
        for name in self.token_linears:
            linear = encoder.get_submodule(name)
            override(linear, _skip_prefix, current_forward(linear), prefixes.shape[3])


def record_linears(encoder: nn.Module) -> dict[str, list[Tensor]]:
    """Make a cloned encoder keep the output of each call of a linear layer, by the layer's name."""
    outputs: dict[str, list[Tensor]] = {}

    def record(
        linear: nn.Module, name: str, forward: Callable[[Tensor], Tensor], states: Tensor
    ) -> Tensor:
        output = forward(states)
        outputs.setdefault(name, []).append(output)
        return output

    for name, module in encoder.named_modules():
        # A quantised layer or a LoRA has this attribute too. A LoRA's parts are left alone.
        is_part = hasattr(encoder.get_submodule(name.rpartition(".")[0]), "in_features")
        if hasattr(module, "in_features") and not is_part and ".lora_" not in name:
            override(module, record, name, current_forward(module))
    return outputs


def _is_one_row(output: Tensor) -> bool:
    return output.ndim == 3 and output.shape[0] == 1 and output.shape[1] > 1


def _attend_with_prefix(
    attention: nn.Module, given: dict[str, Tensor], *args: object, **kwargs: object
) -> object:
    """Checkpointing calls this again, so each call has a copy of its own to change."""
    attention = clone(attention)
    for name, prefix in given.items():
        projection = attention.get_submodule(name)
        override(projection, _project_after_prefix, current_forward(projection), [prefix])
    return type(attention).forward(attention, *args, **kwargs)


def _project_after_prefix(
    projection: nn.Module, forward: Callable[[Tensor], Tensor], unused: list[Tensor], states: Tensor
) -> Tensor:
    """Only a projection's first call is for the row's tokens, and takes the prefix in `unused`."""
    if not unused:
        return forward(states)
    prefix = unused.pop()  # [rows, length, features]
    projected = forward(states[:, prefix.shape[1] :])
    return torch.cat([prefix.to(projected), projected], 1)


def _skip_prefix(
    linear: nn.Module, forward: Callable[[Tensor], Tensor], length: int, states: Tensor
) -> Tensor:
    return F.pad(forward(states[:, length:]), (0, 0, length, 0))
