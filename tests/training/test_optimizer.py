"""The optimisers, against their definitions computed directly in float64."""

import pytest
import torch
from torch import nn

import softprompt as sp
from softprompt.training import whitened
from softprompt.training.optimizer import PromptOptimizer, schedule


def directions(gradients):
    """For each of `[steps, matrices, tokens, features]` gradients, the direction of its step."""
    momentum = torch.zeros_like(gradients[0])
    covariance = 0
    for step, gradient in enumerate(gradients, 1):
        momentum = 0.8 * momentum + 0.2 * gradient
        weight = 1 / min(step, 50)
        covariance = (1 - weight) * covariance + weight * gradient.mT @ gradient
        variances, axes = torch.linalg.eigh(covariance)
        damped = variances / variances.mean(-1, keepdim=True) + 0.5
        inverse_root = axes @ torch.diag_embed(damped**-0.5) @ axes.mT
        white = (0.2 * gradient + 0.8 * momentum) @ inverse_root
        left, _, right = torch.linalg.svd(white, full_matrices=False)
        direction = left @ right @ inverse_root
        yield 0.3 * direction / (direction.square().mean().sqrt() + 1e-3)


@pytest.mark.parametrize(
    ("shape", "as_matrices"),
    [
        ((3, 12), lambda t: t[None]),
        ((20, 4), lambda t: t[None]),
        ((3, 32), lambda t: torch.stack([t[:, :16], t[:, 16:]])),
        ((3, 31), lambda t: torch.stack([t[:, :16], nn.functional.pad(t[:, 16:], (0, 1))])),
        ((2, 2, 3, 2, 12), lambda t: t.transpose(2, 3).flatten(0, 2)),
    ],
)
@pytest.mark.parametrize("max_inverted_width", [0, 16])
def test_a_whitened_step_is_the_orthogonalised_white_momentum(
    shape, as_matrices, max_inverted_width, monkeypatch
):
    monkeypatch.setattr(whitened, "MAX_BLOCK_WIDTH", 16)
    monkeypatch.setattr(whitened, "MAX_INVERTED_WIDTH", max_inverted_width)
    monkeypatch.setattr(whitened, "MAX_UNSPLIT_WIDTH", 2)
    generator = torch.Generator().manual_seed(0)
    gradients = torch.randn(60, *shape, generator=generator) * torch.linspace(0.3, 2, shape[-1])
    parameter = nn.Parameter(torch.zeros(shape))
    optimizer = whitened.Whitened([parameter], lr=0.1)
    expected = directions(torch.stack([as_matrices(gradient) for gradient in gradients.double()]))
    for gradient, direction in zip(gradients, expected, strict=True):
        parameter.data.zero_()
        parameter.grad = gradient.clone()
        optimizer.step()
        found = as_matrices(parameter.detach().double())
        torch.testing.assert_close(found, -0.1 * direction, atol=1e-5, rtol=0)


def test_the_rate_warms_up_holds_and_falls():
    factors = [schedule(step, 200) for step in (0, 4, 9, 100, 150, 199)]
    assert factors == pytest.approx([0.1, 0.5, 1, 1, 0.5, 0.01])
    assert [schedule(step, 4) for step in range(4)] == [1, 1, 1, 0.5]


def test_other_parameters_are_unscaled_clipped_and_given_to_adam():
    encoder = sp.PrefixTuning(mlp=True)
    encoder.weight = nn.Parameter(torch.zeros(5))
    optimizer = PromptOptimizer(encoder, learning_rate=0.1, total_steps=20)
    generator = torch.Generator().manual_seed(0)
    expected, mean, square = torch.zeros(3, 5, dtype=torch.float64)
    for step in range(20):
        gradient = torch.randn(5, generator=generator) * (3 if step % 2 else 0.1)
        encoder.weight.grad = gradient * 64
        optimizer.step(step, loss_scale=64)

        clipped = gradient.double() / max(gradient.norm(), 1)
        mean = 0.8 * mean + 0.2 * clipped
        square = 0.95 * square + 0.05 * clipped**2
        deviation = (square / (1 - 0.95 ** (step + 1))).sqrt() + 1e-6
        expected -= 0.1 * schedule(step, 20) * mean / (1 - 0.8 ** (step + 1)) / deviation
    torch.testing.assert_close(encoder.weight.detach().double(), expected, atol=1e-5, rtol=0)
