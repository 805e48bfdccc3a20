"""Logits for chosen hidden states and tokens, by the model's own language-modelling head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.patching import clone, override
from softprompt.errors import SoftpromptError


class Head:
    """The whole model with its stacks of layers cut out.

    Whatever the model does after them (a transform, a scale, a cap, a bias) is then done by its
    own code, with no list of architectures to keep.
    """

    def __init__(self, patched_model: PreTrainedModel, stacks: Sequence[nn.Module]) -> None:
        self._model = clone(patched_model)
        for name, child in patched_model.named_children():
            if any(module in stacks for module in child.modules()):
                self._model._modules[name] = _SkippedStack()
        projection = patched_model.get_output_embeddings()
        self._projection_name = next(
            name for name, module in patched_model.named_modules() if module is projection
        )
        self.features: int = projection.in_features
        """The size of an output embedding."""
        self.gradient_error: str | None = None
        """Why nothing can be trained, if the probe found the backbone's own gradient wrong."""

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """From `[n, hidden]` to fp32 logits: `[n, vocabulary]` or, for some ids, `[n, tokens]`."""
        if tokens is None:
            return self._run(self._model, states)
        projection = self._projection()
        if not has_readable_rows(projection):
            return self._run(self._model, states).index_select(1, tokens)
        tokens = tokens.to(projection.weight.device)
        weight = projection.weight.detach()[tokens]  # [tokens, features]
        bias = None if projection.bias is None else projection.bias.detach()[tokens]
        model = self._with_projection(weight, bias)
        # BART adds a bias of its own after the projection, which it keeps as a buffer.
        model._buffers = {name: buffer[..., tokens] for name, buffer in model._buffers.items()}
        return self._run(model, states)

    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        """`[n, vectors]`: logits for output embeddings that aren't in the vocabulary."""
        model = self._with_projection(vectors, None)
        model._buffers = {name: buffer.new_zeros(()) for name, buffer in model._buffers.items()}
        return self._run(model, states)

    @torch.no_grad()
    def embed(self, tokens: list[int]) -> Tensor:
        """`[tokens, features]`: these tokens' output embeddings."""
        projection = self._projection()
        if not has_readable_rows(projection):
            raise SoftpromptError(
                "Label vectors start from the output layer, which is quantised, offloaded or has "
                "an adapter here. Pass label_vectors=False."
            )
        return projection.weight[tokens]

    def _projection(self) -> nn.Linear:
        return self._model.get_submodule(self._projection_name)

    def _with_projection(self, weight: Tensor, bias: Tensor | None) -> PreTrainedModel:
        model = clone(self._model)
        override(model.get_submodule(self._projection_name), project_in_fp32, weight, bias)
        return model

    def _run(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        if self.gradient_error is not None and states.requires_grad:
            raise SoftpromptError(self.gradient_error)
        logits = model(inputs_embeds=states[None]).logits  # [1, n, vocabulary]
        return logits.squeeze(0).float().to(states.device)


def has_readable_rows(projection: nn.Module) -> bool:
    """Whether a few tokens' logits can be computed from their rows of the weight alone."""
    return is_plain_linear(projection) and not projection.weight.is_meta


def project_in_fp32(
    projection: nn.Module, weight: Tensor, bias: Tensor | None, states: Tensor
) -> Tensor:
    """A few logits. They cost nothing in fp32, and bf16 would round GPT-2's to halves."""
    states = states.float()
    with torch.autocast(states.device.type, enabled=False):
        return F.linear(states, weight.to(states), None if bias is None else bias.to(states))


class _StackOutput:
    """A model's output that holds its last hidden state, and None for anything else."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        if name == "to" or name.startswith("__"):  # accelerate moves whatever has a `to`.
            raise AttributeError(name)


class _SkippedStack(nn.Module):
    """Takes the place of a stack of layers, and returns the states that it is handed."""

    def forward(
        self,
        *args: object,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        **kwargs: object,
    ) -> _StackOutput:
        # An encoder-decoder's decoder is handed the states as the skipped encoder's output.
        states = encoder_hidden_states if inputs_embeds is None else inputs_embeds
        assert states is not None
        return _StackOutput(states)

    @property
    def decoder(self) -> "_SkippedStack":
        """OPT calls its stack's `decoder`, not the stack."""
        return self
