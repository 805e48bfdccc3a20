"""How a prompt's gradients become a step: clipping, the schedule and the two optimisers."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, short_repr
from softprompt.training.whitened import Whitened

WARMUP_STEPS = 10
MAX_GRAD_NORM = 1.0
ADAM_BETAS = (0.8, 0.95)
"""Runs are short, and learn faster with a shorter memory than Adam usually has."""
ADAM_EPSILON = 1e-6
"""The usual epsilon would blow a gradient's rounding error up into a step."""


class PromptOptimizer:
    """Trains an encoder's `token_parameters` with `Whitened`, and its others with Adam.

    With `whiten=False`, Adam trains them all.
    """

    def __init__(
        self, encoder: PromptEncoder, learning_rate: float, total_steps: int, whiten: bool = True
    ) -> None:
        self.learning_rate = learning_rate
        self.total_steps = total_steps
        self.parameters = [p for p in encoder.parameters() if p.requires_grad]

        token_parameters = [p for p in _token_parameters(encoder) if whiten and p.requires_grad]
        token_parameter_ids = {id(p) for p in token_parameters}
        others = [p for p in self.parameters if id(p) not in token_parameter_ids]
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        if token_parameters:
            self._optimizers["whitened"] = Whitened(token_parameters, learning_rate)
        if others:
            adam = torch.optim.Adam(others, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)
            self._optimizers["adam"] = adam

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        """Every parameter's gradient. It is zero in a process that had none of the task's rows."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def step(self, step: int, loss_scale: float, rate_factor: float = 1.0) -> None:
        """Take step number `step`, from the gradients of a loss that was scaled by `loss_scale`."""
        for gradient in self.gradients():
            gradient /= loss_scale
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
        learning_rate = self.learning_rate * rate_factor * schedule(step, self.total_steps)
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        self.zero_grad()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Each parameter's state, under a key such as `"adam.0"`."""
        states = {}
        for name, optimizer in self._optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                states[f"{name}.{index}"] = state
        return states

    def load_state_dict(self, states: Mapping[str, dict[str, Tensor]]) -> None:
        for name, optimizer in self._optimizers.items():
            state_dict = optimizer.state_dict()
            for key, state in states.items():
                owner, _, index = key.partition(".")
                if owner == name:
                    state_dict["state"][int(index)] = state
            optimizer.load_state_dict(state_dict)


def schedule(step: int, total_steps: int) -> float:
    """The learning rate's factor: it warms up, holds, and falls to zero over the second half."""
    warmup_steps = min(WARMUP_STEPS, math.ceil(total_steps / 10))
    warmup = (step + 1) / warmup_steps
    decay = 2 * (total_steps - step) / total_steps
    return min(warmup, 1, decay)


def _token_parameters(encoder: PromptEncoder) -> list[nn.Parameter]:
    parameters = list(encoder.token_parameters())
    if not all(isinstance(p, nn.Parameter) and p.ndim in (2, 5) for p in parameters):
        raise SoftpromptError(
            f"{encoder.method}.token_parameters must return parameters that are shaped "
            f"as embeddings or as a prefix, but returned {short_repr(parameters)}."
        )
    return parameters
