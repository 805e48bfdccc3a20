"""Logits for chosen states and tokens, by the model's own head."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.patching import clone, override
from softprompt.errors import SoftpromptError


class Head:
    """The whole model with its layers cut out.

    Whatever it does after them (a transform, a scale, a cap, a bias) is then done by its own
    code, with no list of architectures to keep.
    """

    def __init__(self, patched_model: Any, stacks: Sequence[nn.Module]) -> None:
        self._model = clone(patched_model)
        for name, child in patched_model.named_children():
            if any(module in stacks for module in child.modules()):
                self._model._modules[name] = _Echo()
        projection = patched_model.get_output_embeddings()
        self._projection = next(
            name for name, m in patched_model.named_modules() if m is projection
        )
        self.features: int = projection.in_features

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """From `[n, hidden]` to fp32 logits: `[n, vocabulary]`, or `[n, tokens]`."""
        if tokens is None:
            return _run(self._model, states)
        projection = self._model.get_submodule(self._projection)
        if not _has_rows(projection):
            return _run(self._model, states).index_select(1, tokens)
        tokens = tokens.to(projection.weight.device)
        bias = None if projection.bias is None else projection.bias.detach()[tokens]
        model = self._projecting_onto(projection.weight.detach()[tokens], bias)
        # BART adds a bias of its own after the projection.
        model._buffers = {name: extra[..., tokens] for name, extra in model._buffers.items()}
        return _run(model, states)

    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        """Logits for output embeddings that aren't in the vocabulary."""
        model = self._projecting_onto(vectors, None)
        model._buffers = {name: extra.new_zeros(()) for name, extra in model._buffers.items()}
        return _run(model, states)

    @torch.no_grad()
    def embed(self, tokens: list[int]) -> Tensor:
        """These tokens' output embeddings."""
        projection = self._model.get_submodule(self._projection)
        if not _has_rows(projection):
            raise SoftpromptError(
                "Label vectors start from the output layer, which is quantised or offloaded here. "
                "Pass label_vectors=False."
            )
        return projection.weight[tokens]

    def _projecting_onto(self, weight: Tensor, bias: Tensor | None) -> Any:
        model = clone(self._model)
        override(model.get_submodule(self._projection), _project, weight, bias)
        return model


def _has_rows(projection: nn.Module) -> bool:
    return is_plain_linear(projection) and not projection.weight.is_meta


def _run(model: Any, states: Tensor) -> Tensor:
    logits = model(inputs_embeds=states[None], echo=_Output(states[None])).logits
    return logits.squeeze(0).float().to(states.device)


def _project(projection: nn.Module, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    # So few columns cost nothing in fp32, and bf16 would round GPT-2's logits to halves.
    x = x.float()
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.to(x), None if bias is None else bias.to(x))


class _Output:
    """A model's output that holds only its last hidden state."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        if name == "to" or name.startswith("__"):  # accelerate moves whatever has a `to`.
            raise AttributeError(name)


class _Echo(nn.Module):
    def forward(self, *args: Any, echo: _Output, **kwargs: Any) -> _Output:
        return echo

    @property
    def decoder(self) -> "_Echo":
        """OPT reaches one level down."""
        return self
