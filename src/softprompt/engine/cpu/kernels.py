"""Faster forms of a model's own arithmetic, for weights that never need a gradient."""

import inspect
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from softprompt.engine.cpu import AutogradContext, prepacking
from softprompt.engine.cpu.linear import PrepackedCopies, is_plain_linear, linear
from softprompt.engine.patching import override

# GPT-2's GELU, which is defined with tanh, equals `x * sigmoid(GELU_LINEAR x + GELU_CUBIC x^3)`.
GELU_LINEAR = torch.tensor(2 * math.sqrt(2 / math.pi), device="cpu")
GELU_CUBIC = 0.044715 * 2 * math.sqrt(2 / math.pi)


def speed_up(patched_model: nn.Module) -> None:
    """Make a patched model's linear layers, GELUs and RMS norms call our kernels."""
    linear_layers = [module for module in patched_model.modules() if is_plain_linear(module)]
    weight_bytes = sum(layer.get_parameter("weight").nbytes for layer in linear_layers)
    max_copies = prepacking.MAX_PREPACKED_BYTES // max(weight_bytes, 1)
    for layer in linear_layers:
        forward = prepacking.PrepackedWeight() if max_copies >= 1 else None
        backward = prepacking.PrepackedWeight() if max_copies >= 2 else None
        override(layer, linear, PrepackedCopies(forward, backward))
    for module in patched_model.modules():
        if type(module) in (NewGELUActivation, FastGELUActivation):
            override(module, _gelu)
        elif _is_plain_rms_norm(module):
            epsilon = vars(module)["variance_epsilon"]
            # On a token or two, wrapping a Python number takes as long as the arithmetic.
            epsilon_tensor = torch.tensor(epsilon, dtype=torch.float32, device="cpu")
            override(module, _rms_norm, epsilon, epsilon_tensor)


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype not in (torch.float32, torch.bfloat16):
        return F.gelu(x, approximate="tanh")
    if x.requires_grad:
        return _SigmoidGELU.apply(x)
    x_fp32 = x.float()
    return _gelu_gate(x_fp32).mul_(x_fp32).to(x.dtype)


def _gelu_gate(x: Tensor) -> Tensor:
    return torch.addcmul(GELU_LINEAR, x, x, value=GELU_CUBIC).mul_(x).sigmoid_()


class _SigmoidGELU(torch.autograd.Function):
    """GPT-2's GELU through a sigmoid, since a CPU's tanh is slow."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor) -> Tensor:
        dtype = x.dtype
        x = x.float()
        gate = _gelu_gate(x)
        output = x * gate
        # The derivative is `gate + (1 - gate) * output * (GELU_LINEAR + 3 GELU_CUBIC x^2)`.
        derivative = torch.addcmul(GELU_LINEAR, x, x, value=3 * GELU_CUBIC)
        derivative.mul_(output)
        derivative.lerp_(x.new_ones(()), gate)
        ctx.save_for_backward(derivative.to(dtype))
        return output.to(dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> Tensor:
        [derivative] = ctx.saved_tensors
        return grad_output * derivative


@torch.no_grad()
def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Every family has a class of its own, and some do more than it seems, so try it."""
    weight = module._parameters.get("weight")
    epsilon = vars(module).get("variance_epsilon")
    if epsilon is None or weight is None or weight.is_meta or weight.ndim != 1:
        return False
    arguments = inspect.signature(type(module).forward).parameters
    if len(arguments) != 2:  # A gated norm takes more than `self` and its input.
        return False
    x = torch.linspace(-1, 3, len(weight)).to(weight)[None]  # [1, hidden]
    expected = F.rms_norm(x, weight.shape, weight, epsilon)
    found = module(x).to(expected)
    return torch.allclose(expected, found, rtol=8 * torch.finfo(x.dtype).eps, atol=1e-6)


def _rms_norm(module: nn.Module, epsilon: float, epsilon_tensor: Tensor, x: Tensor) -> Tensor:
    weight = module._parameters["weight"]
    assert weight is not None
    if x.dtype != weight.dtype or torch.is_autocast_enabled(x.device.type):
        return type(module).forward(module, x)
    if x.is_cpu and x.requires_grad and x.dtype != torch.float64:
        return _RMSNorm.apply(x, weight, epsilon_tensor)
    if not x.is_cpu or x.dtype != torch.float32:
        return F.rms_norm(x, weight.shape, weight, epsilon)
    return (x * _inverse_rms(x, epsilon_tensor)).mul_(weight.detach())


def _inverse_rms(x: Tensor, epsilon: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # [..., 1]
    return torch.addcmul(epsilon, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """On a CPU, torch's own is a chain of operations, each with a tensor to fill."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, epsilon: Tensor) -> Tensor:
        x_fp32 = x.float()
        inverse_rms = _inverse_rms(x_fp32, epsilon)
        ctx.save_for_backward(x, inverse_rms)
        ctx.weight = weight.float()
        return (x_fp32 * inverse_rms).mul_(ctx.weight).to(x.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None, None]:
        x, inverse_rms = ctx.saved_tensors
        x_fp32 = x.float()
        grad = grad_output * ctx.weight
        # The norm undoes any change along `x`, so that part of the gradient is taken out.
        along_x = torch.linalg.vecdot(grad, x_fp32).unsqueeze_(-1)  # [..., 1]
        along_x.mul_(inverse_rms).mul_(inverse_rms)
        grad.addcmul_(x_fp32, along_x, value=-1 / x.shape[-1])
        return grad.mul_(inverse_rms).to(x.dtype), None, None
