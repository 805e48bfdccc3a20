"""Faster forms of the same arithmetic, for weights that never need a gradient."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from softprompt.engine.cpu import linear as products
from softprompt.engine.patching import override


def speed_up(patched_model: nn.Module) -> None:
    for module in patched_model.modules():
        if products.is_plain_linear(module):
            override(module, products.linear)
        elif type(module) in (NewGELUActivation, FastGELUActivation):
            override(module, _gelu)
        elif _is_plain_rms_norm(module):
            override(module, _rms_norm)


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        return _SigmoidGELU.apply(x)
    return F.gelu(x, approximate="tanh")


class _SigmoidGELU(torch.autograd.Function):
    """GPT-2's GELU as `x * sigmoid(a x + b x^3)`. That is equal, and a CPU's tanh is slow."""

    A = torch.tensor(2 * math.sqrt(2 / math.pi), device="cpu")
    B = 0.044715 * 2 * math.sqrt(2 / math.pi)

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        a, b = _SigmoidGELU.A, _SigmoidGELU.B
        gate = torch.addcmul(a, x, x, value=b).mul_(x).sigmoid_()
        if not ctx.needs_input_grad[0]:
            return gate.mul_(x)
        y = x * gate
        slope = torch.addcmul(a, x, x, value=3 * b).mul_(y).lerp_(x.new_ones(()), gate)
        ctx.save_for_backward(slope)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]


@torch.no_grad()
def _is_plain_rms_norm(module: Any) -> bool:
    """Every family has a class of its own, and some do more than it seems, so try it."""
    weight = module._parameters.get("weight")
    if not hasattr(module, "variance_epsilon") or weight is None or weight.is_meta:
        return False
    if weight.ndim != 1 or len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    x = torch.linspace(-1, 3, len(weight)).to(weight)[None]
    ours = F.rms_norm(x, weight.shape, weight, module.variance_epsilon)
    return torch.allclose(ours, module(x).to(ours), 8 * torch.finfo(x.dtype).eps, 1e-6)


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if x.dtype != weight.dtype or torch.is_autocast_enabled(x.device.type):
        return type(module).forward(module, x)
    if x.is_cpu and x.dtype == torch.float32 and x.requires_grad:
        return _RMSNorm.apply(x, weight, epsilon)
    return F.rms_norm(x, weight.shape, weight, epsilon)


class _RMSNorm(torch.autograd.Function):
    """On a CPU, torch's own is a chain of operations, each with a tensor to fill."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = norm.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, scale)
        ctx.weight = weight
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, scale = ctx.saved_tensors
        gradient = gradient * ctx.weight
        along = (gradient * x).mean(-1, keepdim=True).mul_(scale.square())
        return gradient.addcmul_(x, along, value=-1).mul_(scale), None, None
