"""An optimiser for a few tokens' vectors, where a step may cost a little but must count.

A prompt's gradient lies mostly along a few directions that all its tokens share, so Adam moves
every token the same way. Here the momentum is whitened by the gradients' covariance, as in
Shampoo, and then orthogonalised, as in Muon, so that each token learns something of its own.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.8
COVARIANCE_STEPS = 50
"""About how many steps the covariance covers."""
DAMPING = 0.5
"""Directions with less than this share of the mean variance are left nearly as they are."""
MAX_BLOCK_WIDTH = 1024
"""Wider vectors are whitened in blocks, which bounds the state and the time."""
STEP_RMS = 0.3
"""About that of Adam's steps, so that a learning rate means the same to both."""
NEWTON_SCHULZ_STEPS = 7
EPSILON = 1e-6
RMS_EPSILON = 1e-3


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


def _direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Update the state from a `[..., tokens, features]` gradient, and return which way to step."""
    if not state:
        *batch_shape, _, features = gradient.shape
        state["step"] = torch.zeros(())
        state["momentum"] = gradient.new_zeros(gradient.shape)
        state["covariance"] = gradient.new_zeros(*batch_shape, features, features)
    state["step"] += 1
    momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    nesterov = gradient.lerp(momentum, MOMENTUM)
    # The covariance is a plain mean at first, so it needs no correction for a bias towards zero.
    weight = 1 / min(state["step"].item(), COVARIANCE_STEPS)
    covariance = state["covariance"].lerp_(gradient.mT @ gradient, weight)

    mean_variance = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    damped = covariance / (mean_variance + EPSILON**2)  # [..., features, features]
    damped.diagonal(dim1=-2, dim2=-1).add_(DAMPING)
    # With damped = R'R, the direction is orthogonal(nesterov R^-1) R'^-1. Any root R of the matrix
    # gives the same result, and Cholesky's is the cheapest.
    root = torch.linalg.cholesky_ex(damped, upper=True).L
    whitened = torch.linalg.solve_triangular(root, nesterov, upper=True, left=False)
    orthogonal = _orthogonalize(whitened)
    direction = torch.linalg.solve_triangular(root.mT, orthogonal, upper=False, left=False)

    rms = direction.square().mean().sqrt()
    return direction * STEP_RMS / (rms + RMS_EPSILON)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values near 1, by a Newton-Schulz iteration.

    Muon's own polynomial oscillates, and so blows rounding errors up. This one is monotonic.
    """
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + EPSILON)
    tall = x.shape[-2] > x.shape[-1]
    if tall:  # The Gram matrix of the shorter side is the cheaper one.
        x = x.mT
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = 1.875 * x + (0.375 * gram @ gram - 1.25 * gram) @ x
    return x.mT if tall else x


def _as_matrices(tensor: Tensor) -> Tensor:
    """`[..., tokens, features]`, with a matrix for each head or each block of the width."""
    if tensor.ndim == 2:
        width = tensor.shape[1]
        blocks = math.ceil(width / MAX_BLOCK_WIDTH)
        tensor = F.pad(tensor, (0, -width % blocks))
        tensor = tensor.unflatten(1, (blocks, -1))  # [tokens, blocks, features]
    return tensor.transpose(-3, -2)


def _as_parameter(matrices: Tensor, parameter: Tensor) -> Tensor:
    """Undo `_as_matrices`."""
    tensor = matrices.transpose(-3, -2)
    if parameter.ndim == 2:
        return tensor.flatten(1)[:, : parameter.shape[1]]
    return tensor
