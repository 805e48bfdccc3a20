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
MAX_INVERTED_WIDTH = 128
"""For wider matrices, solving with the covariance's root is cheaper than inverting it."""
MAX_UNSPLIT_WIDTH = 16
"""LAPACK is quick on matrices up to this width."""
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
    *batch_shape, _, features = gradient.shape
    gradient = gradient.contiguous()
    if not state:
        state["step"] = torch.zeros(())
        state["momentum"] = gradient.new_zeros(gradient.shape)
        state["covariance"] = gradient.new_zeros(*batch_shape, features, features)
    state["step"] += 1
    momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    nesterov = gradient.lerp(momentum, MOMENTUM)
    # The covariance is a plain mean at first, so it needs no correction for a bias towards zero.
    weight = 1 / min(state["step"].item(), COVARIANCE_STEPS)
    gradients = gradient.flatten(0, -3)  # [matrices, tokens, features]
    covariance = state["covariance"].view(-1, features, features)
    covariance.baddbmm_(gradients.mT, gradients, beta=1 - weight, alpha=weight)

    mean_variance = covariance.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    damped = covariance / (mean_variance + EPSILON**2)  # [matrices, features, features]
    damped.diagonal(dim1=1, dim2=2).add_(DAMPING)
    direction = _orthogonalize_whitened(nesterov.flatten(0, -3), damped)

    rms = direction.square().mean().sqrt()
    return direction.mul_(STEP_RMS / (rms + RMS_EPSILON)).view(gradient.shape)


def _orthogonalize_whitened(matrices: Tensor, covariance: Tensor) -> Tensor:
    """Whiten `[matrices, tokens, features]`, orthogonalise them, and whiten them again.

    With `covariance = LL'`, that is `orthogonal(matrices L'^-1) L^-1`. Any root L gives the same
    result, and Cholesky's is the cheapest.
    """
    if covariance.is_cpu and covariance.shape[1] <= MAX_INVERTED_WIDTH:
        inverse_root = _inverse_root(covariance)
        return _orthogonalize(matrices @ inverse_root.mT) @ inverse_root
    root = _root(covariance)
    # The systems are transposed, since MKL's threads make `left=False` up to 15 times slower.
    whitened = torch.linalg.solve_triangular(root, matrices.mT, upper=False).mT
    orthogonal = _orthogonalize(whitened)
    return torch.linalg.solve_triangular(root.mT, orthogonal.mT, upper=True).mT


def _root(covariance: Tensor) -> Tensor:
    # The matrices are symmetric, and their transposes are laid out as LAPACK wants.
    return torch.linalg.cholesky_ex(covariance.mT).L


def _inverse_root(covariance: Tensor) -> Tensor:
    """The inverse of `_root`, put together from those of each matrix's two diagonal blocks.

    LAPACK takes one small matrix at a time, on one thread. This leaves most of the arithmetic to
    batched products, and so takes half as long on a prefix's hundreds of heads.
    """
    width = covariance.shape[1]
    if width <= MAX_UNSPLIT_WIDTH:
        identity = torch.eye(width, dtype=covariance.dtype, device=covariance.device)
        return torch.linalg.solve_triangular(_root(covariance), identity, upper=False)
    half = width // 2
    top_inverse = _inverse_root(covariance[:, :half, :half])
    corner = covariance[:, half:, :half] @ top_inverse.mT  # The root's bottom left block.
    schur_complement = torch.baddbmm(covariance[:, half:, half:], corner, corner.mT, alpha=-1)
    bottom_inverse = _inverse_root(schur_complement)

    inverse = covariance.new_zeros(covariance.shape)
    inverse[:, :half, :half] = top_inverse
    inverse[:, half:, half:] = bottom_inverse
    inverse[:, half:, :half].sub_(bottom_inverse @ corner @ top_inverse)
    return inverse


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring a batch of matrices' singular values near 1, by a Newton-Schulz iteration.

    Muon's own polynomial oscillates, and so blows rounding errors up. This one is monotonic.
    """
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + EPSILON)
    tall = x.shape[1] > x.shape[2]
    if tall:  # The Gram matrix of the shorter side is the cheaper one.
        x = x.mT
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-1.25, alpha=0.375)
        polynomial.diagonal(dim1=1, dim2=2).add_(1.875)
        x = polynomial @ x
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
