"""The heads of the padded runner, for where `Head` won't do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.engine.head import Head, StackOutput, linear_in_fp32
from softprompt.engine.patching import clone, current_forward, override


class FullVocabularyHead(Head):
    """Computes every token's logit, so that gradients reach the weights of the output layer."""

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        logits = super().__call__(states)
        return logits if tokens is None else logits.index_select(1, tokens)


class WholeModelHead(FullVocabularyHead):
    """A slower head, for a model whose last steps use other parts of it or add a bias of their own.

    Nothing is cut out of the model. It is called on dummy ids, and its stacks return the states.
    """

    def __init__(self, patched_model: PreTrainedModel, stacks: Sequence[nn.Module]) -> None:
        super().__init__(patched_model, stacks)
        self._model = clone(patched_model)
        self._stack_names = [name for name, m in patched_model.named_modules() if m in stacks]
        ids = torch.zeros(1, 2, dtype=torch.long, device=patched_model.device)
        self._calls_projection = bool(self._projection_inputs(lambda model: _logits(model, ids)))
        if not self._calls_projection:  # MobileBERT only reads its weight.
            self.features = patched_model.config.get_text_config().hidden_size

    def embed(self, tokens: list[int]) -> Tensor:
        if self._calls_projection:
            return super().embed(tokens)
        return torch.zeros(len(tokens), self.features)  # No word has a vector among the states.

    def against(self, states: Tensor, vectors: Tensor) -> Tensor:
        return linear_in_fp32(self.features_of(states), vectors, None)

    def features_of(self, states: Tensor) -> Tensor:
        """What the output layer is given or, if the model never calls it, the states."""
        if not self._calls_projection:
            self.require_true_gradient(states)
            return states.float()
        inputs = self._projection_inputs(lambda model: self._run(model, states))
        return inputs[-1].reshape(len(states), -1).float()

    def _projection_inputs(self, run: Callable[[PreTrainedModel], Tensor]) -> list[Tensor]:
        """What the output layer is given while a copy of the model is run."""
        inputs = []

        def record(projection: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            inputs.append(x)
            return forward(x)

        model = clone(self._model)
        projection = model.get_submodule(self._projection_name)
        override(projection, record, current_forward(projection))
        run(model)
        return inputs

    def _run(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        self.require_true_gradient(states)
        model = clone(model)
        for name in self._stack_names:
            override(model.get_submodule(name), _return_states, states[None])
        dummy_ids = torch.zeros(1, len(states), dtype=torch.long, device=states.device)
        return _logits(model, dummy_ids).squeeze(0).float().to(states.device)


def _logits(model: PreTrainedModel, token_ids: Tensor) -> Tensor:
    inputs = {"input_ids": token_ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids
    return model(**inputs).logits


def _return_states(stack: nn.Module, states: Tensor, *args: object, **kwargs: object) -> object:
    return StackOutput(states)
