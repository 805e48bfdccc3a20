"""An optimiser for a few tokens' vectors, where a step may cost a little but must count.

A prompt's gradient lies mostly along a few directions that all its tokens share, so Adam moves
every token the same way. Here the momentum is whitened by the gradients' covariance, as in
Shampoo, and then orthogonalised, as in Muon, so that each token learns something of its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.8
MEMORY = 50
"""About how many steps the covariance covers."""
DAMPING = 0.5
"""Directions with less than this share of the mean variance are left nearly as they are."""
WIDEST = 1024
"""Wider vectors are whitened in blocks, which bounds the state and the time."""
STEP_RMS = 0.3
"""About that of Adam's steps, so that a learning rate means the same to both."""
ITERATIONS = 7
EPSILON = 1e-6


class Whitened(torch.optim.Optimizer):
    """For `[tokens, width]` embeddings and `[layers, 2, tokens, heads, size]` prefixes."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = _direction(_as_matrices(parameter.grad), self.state[parameter])
                    parameter.sub_(_as_parameter(direction, parameter), alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        width = gradient.shape[-1]
        state["step"] = torch.zeros(())
        state["momentum"] = gradient.new_zeros(gradient.shape)
        state["covariance"] = gradient.new_zeros(*gradient.shape[:-2], width, width)
    state["step"] += 1
    momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    covariance = state["covariance"].lerp_(
        gradient.mT @ gradient, 1 / min(state["step"].item(), MEMORY)
    )

    variance = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    damped = covariance / (variance + EPSILON**2)
    damped.diagonal(dim1=-2, dim2=-1).add_(DAMPING)
    root = torch.linalg.cholesky_ex(damped, upper=True).L
    ahead = gradient.lerp(momentum, MOMENTUM)
    white = torch.linalg.solve_triangular(root, ahead, upper=True, left=False)
    direction = torch.linalg.solve_triangular(root.mT, _orthogonal(white), upper=False, left=False)
    return direction * STEP_RMS / (direction.square().mean().sqrt() + 1e-3)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Bring the singular values near 1, by a Newton-Schulz iteration.

    Muon's own polynomial oscillates, and so blows rounding errors up. This one is monotonic.
    """
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + EPSILON)
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = 1.875 * x + (0.375 * gram @ gram - 1.25 * gram) @ x
    return x.mT if tall else x


def _as_matrices(tensor: Tensor) -> Tensor:
    """`[..., tokens, features]`, with a matrix for each head or each block of the width."""
    if tensor.ndim == 2:
        blocks = -(-tensor.shape[1] // WIDEST)
        tensor = F.pad(tensor, (0, -tensor.shape[1] % blocks)).unflatten(1, (blocks, -1))
    return tensor.transpose(-3, -2)


def _as_parameter(matrices: Tensor, like: Tensor) -> Tensor:
    tensor = matrices.transpose(-3, -2)
    return tensor.flatten(1)[:, : like.shape[1]] if like.ndim == 2 else tensor
