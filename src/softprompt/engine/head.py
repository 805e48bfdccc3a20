"""From last hidden states to logits, by a language model's head or an encoder's pooling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.engine import quirks
from softprompt.engine.cpu import int8_logits
from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.patching import clone, override
from softprompt.engine.pooling import Pooling
from softprompt.errors import SoftpromptError

COSINE_SCALE = 20.0
"""A label's logit on a sentence encoder is this many times its vector's cosine with the text."""


class BaseHead(ABC):
    """What follows a backbone's layers.

    Attributes:
        features: The size of a label vector.
        gradient_error: Why nothing can be trained, if the probe found the gradient wrong.
    """

    features: int
    gradient_error: str | None = None

    @abstractmethod
    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """From `[n, hidden]` to fp32 logits: `[n, vocabulary]` or, for some ids, `[n, tokens]`."""

    def generation_logits(self, states: Tensor) -> Tensor:
        """`[n, vocabulary]` logits to choose tokens by. In int8, only the highest are unrounded."""
        return self(states)

    @abstractmethod
    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        """`[n, vectors]`: the logits of label vectors."""

    @abstractmethod
    def features_of(self, states: Tensor) -> Tensor:
        """`[n, features]`, whose product with a label vector is what `against` gives."""

    @abstractmethod
    def embed(self, tokens: list[int]) -> Tensor:
        """`[tokens, features]`: these tokens' output embeddings."""

    @abstractmethod
    def require_vocabulary(self) -> None:
        """Raise unless the backbone can score and write words."""

    def require_true_gradient(self, states: Tensor) -> None:
        """Raise if something is being trained through a backbone whose gradient is wrong."""
        if self.gradient_error is not None and states.requires_grad:
            raise SoftpromptError(self.gradient_error)


class SentenceHead(BaseHead):
    """A sentence encoder has no head. Label vectors are compared with its pooled embedding."""

    def __init__(self, pooling: Pooling, hidden_size: int, vocabulary_size: int) -> None:
        self.pooling = pooling
        self.features = pooling.num_features(hidden_size)
        self._vocabulary_size = vocabulary_size

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """A state's coordinates stand in for logits, which the probe and fingerprint compare."""
        if tokens is None:
            tokens = torch.arange(self._vocabulary_size, device=states.device)
        return states.float().index_select(-1, tokens % states.shape[-1])

    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        return linear_in_fp32(self.features_of(states), F.normalize(vectors), None)

    def features_of(self, states: Tensor) -> Tensor:
        self.require_true_gradient(states)
        return COSINE_SCALE * F.normalize(states)

    def embed(self, tokens: list[int]) -> Tensor:
        raise SoftpromptError("A sentence encoder has no output embeddings. Embed whole texts.")

    def require_vocabulary(self) -> None:
        raise SoftpromptError(
            "A sentence encoder has no language-modelling head, so it can't score or write words. "
            "Give the task labels, or choose a language model such as GPT-2, T5 or BERT."
        )


class Head(BaseHead):
    """The whole model with its stacks of layers cut out.

    Whatever the model does after them (a transform, a scale, a cap, a bias) is then done by its
    own code, with no list of architectures to keep.
    """

    def __init__(self, patched_model: PreTrainedModel, stacks: Sequence[nn.Module]) -> None:
        self._model = clone(patched_model)
        for name, child in patched_model.named_children():
            if any(module in stacks for module in child.modules()):
                self._model._modules[name] = _SkippedStack(child)
        # T5Gemma's head looks for its cap on logits in the decoder's config.
        vars(self._model)["get_decoder"] = patched_model.get_decoder
        projection = patched_model.get_output_embeddings()
        self._projection_name = next(
            name for name, module in patched_model.named_modules() if module is projection
        )
        self.features = projection.in_features
        self._outer_biases = quirks.outer_biases(self._model, self._projection_name)
        self._generating_model = self._model
        if int8_logits.pays(projection):
            self._generating_model = clone(self._model)
            int8_logits.use_in(self._generating_model.get_submodule(self._projection_name))

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        if tokens is None:
            return self._run(self._model, states)
        projection = self._projection()
        if not has_readable_rows(projection):
            return self._run(self._model, states).index_select(1, tokens)
        tokens = tokens.to(projection.weight.device)
        weight = projection.weight.detach()[tokens]  # [tokens, features]
        bias = None if projection.bias is None else projection.bias.detach()[tokens]
        model = self._with_projection(weight, bias)
        self._replace_outer_biases(model, lambda outer_bias: outer_bias[..., tokens])
        return self._run(model, states)

    def generation_logits(self, states: Tensor) -> Tensor:
        return self._run(self._generating_model if states.is_cpu else self._model, states)

    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        model = self._with_projection(vectors, None)
        self._replace_outer_biases(model, lambda outer_bias: outer_bias.new_zeros(()))
        return self._run(model, states)

    def features_of(self, states: Tensor) -> Tensor:
        # Such short vectors pick out each feature, and stay where a cap on logits is linear.
        length = 2.0**-12
        return self.against(states, length * torch.eye(self.features)) / length

    def require_vocabulary(self) -> None:
        pass

    @torch.no_grad()
    def embed(self, tokens: list[int]) -> Tensor:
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

    def _replace_outer_biases(self, model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        for module_name, name in self._outer_biases:
            module = model.get_submodule(module_name)
            vars(module)[name] = change(getattr(module, name).detach())

    def _run(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        self.require_true_gradient(states)
        logits = model(inputs_embeds=states[None]).logits  # [1, n, vocabulary]
        return logits.squeeze(0).float().to(states.device)


def has_readable_rows(projection: nn.Module) -> bool:
    """Whether a few tokens' logits can be computed from their rows of the weight alone."""
    return is_plain_linear(projection) and not projection.weight.is_meta


def project_in_fp32(
    projection: nn.Module, weight: Tensor, bias: Tensor | None, states: Tensor
) -> Tensor:
    """Takes the place of an output layer's forward pass, with other weights."""
    return linear_in_fp32(states, weight, bias)


def linear_in_fp32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A few logits. They cost nothing in fp32, and bf16 would round GPT-2's to halves."""
    states = states.float()
    with torch.autocast(states.device.type, enabled=False):
        return F.linear(states, weight.to(states), None if bias is None else bias.to(states))


class StackOutput:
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

    def __init__(self, stack: nn.Module) -> None:
        super().__init__()
        # Falcon-H1's head multiplies its logits by a number that it keeps in the stack.
        numbers = {name: value for name, value in vars(stack).items() if isinstance(value, float)}
        vars(self).update(numbers)

    def forward(
        self,
        *args: object,
        inputs_embeds: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        **kwargs: object,
    ) -> StackOutput:
        # An encoder-decoder's decoder is handed the states as the skipped encoder's output.
        states = encoder_hidden_states if inputs_embeds is None else inputs_embeds
        assert states is not None
        return StackOutput(states)

    @property
    def decoder(self) -> "_SkippedStack":
        """OPT calls its stack's `decoder`, not the stack."""
        return self
