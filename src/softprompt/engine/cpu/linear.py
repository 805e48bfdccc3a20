"""Run a frozen linear layer by whichever of torch's matrix routines this processor runs best.

The choice goes by the processor and not by a timing, so that a run repeats bit for bit.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.prepacking import PrepackedWeight

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A routine with the arguments of `F.linear`: input, `[outputs, inputs]` weight, and bias."""

MIN_WEIGHT_ELEMENTS = 2**17
MIN_MULTIPLICATIONS = 2**23
"""Below both of these, the cost of calling another routine outweighs its gain."""
MAX_SLICED_ROWS = 192
UPCAST_CHUNK_ELEMENTS = 2**22


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer with ordinary weights, and not a quantised one."""
    return type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter


def linear_weight(module: nn.Linear | Conv1D) -> Tensor:
    """A layer's weight as `[outputs, inputs]`. GPT-2's `Conv1D` stores it the other way round."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


class PrepackedCopies(NamedTuple):
    """Where a layer may keep its weight reordered, for the forward pass and for the backward."""

    forward: PrepackedWeight | None = None
    backward: PrepackedWeight | None = None


def linear(module: nn.Linear | Conv1D, copies: PrepackedCopies, x: Tensor) -> Tensor:
    """Stands in for a layer's `forward`."""
    weight = linear_weight(module)
    bias = module.bias
    if x.is_cpu and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        if bias is not None:
            bias = bias.to(dtype)
        with torch.autocast("cpu", enabled=False):
            return _frozen_linear(x.to(dtype), weight.to(dtype), bias, PrepackedCopies())
    return _frozen_linear(x, weight, bias, copies)


def _frozen_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, copies: PrepackedCopies
) -> Tensor:
    matmul = choose_matmul(x, weight)
    if matmul is F.linear:
        return F.linear(x, weight, bias)
    forward_weight = _for_routine(matmul, weight, copies.forward)
    if not x.requires_grad:
        return matmul(x, forward_weight, bias)
    return _FrozenLinear.apply(x, (matmul, forward_weight, bias, weight, copies.backward))


def _for_routine(matmul: Matmul, weight: Tensor, prepacked: PrepackedWeight | None) -> Tensor:
    if matmul is onednn_matmul and prepacked is not None:
        return prepacked.get(weight)
    return weight


class _FrozenLinear(torch.autograd.Function):
    """With no gradient for the weight, the backward pass is one more product of the same kind.

    The constants are passed as one tuple, since autograd inspects each argument.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        constants: tuple[Matmul, Tensor, Tensor | None, Tensor, PrepackedWeight | None],
    ) -> Tensor:
        matmul, forward_weight, bias, ctx.weight, ctx.prepacked = constants
        return matmul(x, forward_weight, bias)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None]:
        transposed = ctx.weight.T
        matmul = choose_matmul(grad_output, transposed)
        return matmul(grad_output, _for_routine(matmul, transposed, ctx.prepacked), None), None


def choose_matmul(x: Tensor, weight: Tensor) -> Matmul:
    """The fastest routine for this input and `[outputs, inputs]` weight."""
    if not x.is_cpu or x.dtype != weight.dtype:
        return F.linear
    rows = x.numel() // x.shape[-1]
    is_small = weight.numel() < MIN_WEIGHT_ELEMENTS and rows * weight.numel() < MIN_MULTIPLICATIONS
    if rows == 0 or is_small:
        return F.linear
    if emulated(x.dtype):
        # Torch has a fast path of its own for a matrix times a vector.
        if rows <= 2 and weight.is_contiguous():
            return F.linear
        return upcast_matmul
    if x.dtype == torch.bfloat16:
        return onednn_matmul
    if x.dtype != torch.float32:
        return F.linear

    # On AMD's processors MKL doesn't use AVX-512, and shares few rows out badly among threads.
    instruction_set = _amd_instruction_set()
    if instruction_set == "AVX512":
        return onednn_matmul
    if instruction_set is not None and rows <= MAX_SLICED_ROWS and torch.get_num_threads() > 1:
        return sliced_matmul
    return F.linear


@cache
def emulated(dtype: torch.dtype) -> bool:
    """Whether this is a half precision for which the CPU has no instructions."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def has_slow_bf16_attention() -> bool:
    """Torch's fused attention multiplies small bf16 matrices with MKL, which is slow on AMD."""
    return _amd_instruction_set() is not None


@cache
def _amd_instruction_set() -> str | None:
    """Such as "AVX2", or None unless this is an AMD processor and torch has MKL and oneDNN."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    if is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        return torch.backends.cpu.get_cpu_capability()
    return None


def onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply with oneDNN. The weight may be a prepacked one."""
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def sliced_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Give each thread whole slices of the weight, as one batched product."""
    num_slices = max(8, torch.get_num_threads())
    outputs, inputs = weight.shape
    rows = x.reshape(-1, inputs)  # [rows, inputs]
    if len(rows) <= 8 and not weight.is_contiguous() and inputs % num_slices == 0:
        # With so few rows memory sets the pace, so slice the way that the weight is stored.
        row_slices = rows.unflatten(1, (num_slices, -1)).transpose(0, 1)  # [slices, rows, slice]
        weight_slices = weight.T.unflatten(0, (num_slices, -1))  # [slices, slice, outputs]
        result = torch.bmm(row_slices, weight_slices).sum(0)
    else:
        slice_size = outputs // num_slices
        sliced_outputs = slice_size * num_slices
        weight_slices = weight[:sliced_outputs].unflatten(0, (num_slices, slice_size))
        repeated_rows = rows.expand(num_slices, -1, -1)  # [slices, rows, inputs]
        parts = list(torch.bmm(repeated_rows, weight_slices.mT))  # each [rows, slice]
        if sliced_outputs < outputs:
            parts.append(rows @ weight[sliced_outputs:].T)
        result = torch.cat(parts, 1)
    if bias is not None:
        result += bias
    return result.reshape(*x.shape[:-1], outputs)


def upcast_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply half-precision tensors in fp32, and round once.

    Their products add up in fp32 anyway, and torch's emulation of them is very slow.
    """
    x_fp32 = x.float()
    chunk_rows = max(UPCAST_CHUNK_ELEMENTS // weight.shape[1], 1)
    parts = []
    for chunk in weight.split(chunk_rows):
        chunk_fp32 = chunk.float()
        matmul = choose_matmul(x_fp32, chunk_fp32)
        parts.append(matmul(x_fp32, chunk_fp32, None))
    result = torch.cat(parts, -1)
    if bias is not None:
        result += bias
    return result.to(x.dtype)
