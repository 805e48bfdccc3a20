"""Faster forms of the same arithmetic, for weights that never need a gradient."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from softprompt.engine.twin import override

SMALLEST_WEIGHT = 2**19
"""Below this, oneDNN's cost per call outweighs its gain."""


def speed_up(twin: nn.Module) -> None:
    for module in twin.modules():
        if is_plain_linear(module):
            override(module, _linear)
        elif type(module) in (NewGELUActivation, FastGELUActivation):
            override(module, _gelu)


def is_plain_linear(module: nn.Module) -> bool:
    """Quantised layers are left to their own libraries."""
    return type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter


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
        y = x * gate
        if ctx.needs_input_grad[0]:
            slope = torch.addcmul(a, x, x, value=3 * b).mul_(y).lerp_(x.new_ones(()), gate)
            ctx.save_for_backward(slope)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]


def _linear(module: Any, x: Tensor) -> Tensor:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if _suits_onednn(x, weight):
        return _OneDNNLinear.apply(x, weight, module.bias)
    return F.linear(x, weight, module.bias)


@cache
def _onednn_rows() -> float:
    """Up to how many rows oneDNN beats MKL, which torch uses for fp32 by default.

    MKL doesn't use AVX-512 on AMD's processors, and its kernels for few rows are slow there.
    The choice goes by the processor and not by a timing, so that a run repeats bit for bit.
    """
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    if not (
        "AMD" in name and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    ):
        return 0
    return torch.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and 0 < x.numel() <= _onednn_rows() * x.shape[-1]
        and weight.numel() >= SMALLEST_WEIGHT
        and (weight.is_contiguous() or _onednn_rows() == torch.inf)
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.weight.T
        product = _onednn if _suits_onednn(gradient, weight) else F.linear
        return product(gradient, weight), None, None
