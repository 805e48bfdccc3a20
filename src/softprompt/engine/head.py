"""Logits for chosen states and tokens, by the model's own head."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.engine.kernels import is_plain_linear
from softprompt.engine.twin import clone, override


class Head:
    """The whole model with its layers cut out.

    Whatever it does after them (a transform, a scale, a cap, a bias) is then done by its own
    code, with no list of architectures to keep.
    """

    def __init__(self, twin: Any, stacks: Sequence[nn.Module]) -> None:
        self._model = clone(twin)
        for name, child in twin.named_children():
            if any(module in stacks for module in child.modules()):
                self._model._modules[name] = _Echo()
        projection = twin.get_output_embeddings()
        self._projection = next(name for name, m in twin.named_modules() if m is projection)

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """From `[n, hidden]` to fp32 logits: `[n, vocabulary]`, or `[n, tokens]`."""
        model, projection = self._model, self._model.get_submodule(self._projection)
        if tokens is not None:
            if not is_plain_linear(projection) or projection.weight.is_meta:
                return self(states).index_select(1, tokens)
            model = clone(model)
            override(model.get_submodule(self._projection), _project_onto, tokens)
            # BART adds a bias of its own after the projection.
            model._buffers = {name: bias[..., tokens] for name, bias in model._buffers.items()}
        logits = model(inputs_embeds=states[None], echo=_Output(states[None])).logits
        return logits.squeeze(0).float().to(states.device)


def _project_onto(projection: Any, tokens: Tensor, x: Tensor) -> Tensor:
    # So few columns cost nothing in fp32, and bf16 would round GPT-2's logits to halves.
    tokens = tokens.to(x.device)
    bias = None if projection.bias is None else projection.bias[tokens].float()
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), projection.weight[tokens].float(), bias)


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
