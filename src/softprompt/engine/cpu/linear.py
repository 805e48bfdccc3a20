"""A frozen linear layer's product, by whichever of torch's routines this processor runs best.

The choice goes by the processor and not by a timing, so that a run repeats bit for bit.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
SMALLEST_WEIGHT = 2**18
"""Below this, the cost of another routine's call outweighs its gain."""
FEW_ROWS = 192
WIDENED_AT_ONCE = 2**22


def is_plain_linear(module: nn.Module) -> bool:
    """Quantised layers are left to their own libraries."""
    return type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter


def linear(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias
    if x.is_cpu and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        with torch.autocast("cpu", enabled=False):
            return _linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype))
    return _linear(x, weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = choose(x, weight)
    if product is F.linear or not x.requires_grad:
        return product(x, weight, bias)
    return _Frozen.apply(x, weight, bias, product)


class _Frozen(torch.autograd.Function):
    """With no gradient for the weight, the backward pass is one more product of the same kind."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, run: Product) -> Tensor:
        ctx.weight = weight
        return run(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight.T
        return choose(gradient, weight)(gradient, weight, None), None, None, None


def choose(x: Tensor, weight: Tensor) -> Product:
    if not x.is_cpu or x.dtype != weight.dtype or weight.numel() < SMALLEST_WEIGHT:
        return F.linear
    rows = x.numel() // x.shape[-1]
    if emulated(x.dtype):
        return F.linear if rows <= 2 and weight.is_contiguous() else widened
    if x.dtype != torch.float32 or not rows or (vectors := _amd_vectors()) is None:
        return F.linear
    # On AMD's processors MKL doesn't use AVX-512, and shares few rows out badly among threads.
    if vectors == "AVX512":
        return onednn
    return sliced if rows <= FEW_ROWS and torch.get_num_threads() > 1 else F.linear


@cache
def emulated(dtype: torch.dtype) -> bool:
    """Whether this is a half precision for which the CPU has no instructions."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is not None and not (
        torch.backends.mkldnn.is_available()
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


@cache
def _amd_vectors() -> str | None:
    amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return torch.backends.cpu.get_cpu_capability() if amd and both else None


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def sliced(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Give each thread whole slices of the weight, as one batched product."""
    count, rows = max(8, torch.get_num_threads()), x.reshape(-1, x.shape[-1])
    outputs, inputs = weight.shape
    if len(rows) <= 8 and not weight.is_contiguous() and inputs % count == 0:
        # With so few rows memory sets the pace, so slice the way that the weight is stored.
        slices = rows.unflatten(1, (count, -1)).transpose(0, 1)
        result = torch.bmm(slices, weight.T.unflatten(0, (count, -1))).sum(0)
    else:
        even = outputs - outputs % count
        slices = weight[:even].unflatten(0, (count, even // count)).mT
        parts = torch.bmm(rows.expand(count, -1, -1), slices).unbind()
        result = torch.cat([*parts, rows @ weight[even:].T] if even < outputs else parts, 1)
    return (result if bias is None else result.add_(bias)).reshape(*x.shape[:-1], outputs)


def widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Half-precision products add up in fp32 anyway, and torch's emulation of them is very slow."""
    wide, step = x.float(), max(WIDENED_AT_ONCE // weight.shape[1], 1)
    parts = (part.float() for part in weight.split(step))
    result = torch.cat([choose(wide, part)(wide, part, None) for part in parts], -1)
    return (result if bias is None else result.add_(bias)).to(x.dtype)
