"""Multiply floats by an 8-bit matrix, after rounding each of their vectors to 8 bits too."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.cpu.prepacking import PrepackedWeight

INT8_MAX = 127
UINT8_ZERO = 128
"""The unsigned byte that stands for 0."""
ROUNDER = 1.5 * 2**23
"""fp32 has no fractions at this size, so adding it rounds a number into the sum's lowest byte."""
MAX_COPIED_VALUES = 2**15
"""Up to this many values, it is quicker to copy their magnitudes than to make two more calls."""


@cache
def has_fast_int8() -> bool:
    """Whether torch has a fast 8-bit product on this processor. It needs AVX-512 with VNNI."""
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni", False)
    return bool(has_vnni) and torch.backends.mkldnn.is_available()


def quantize(values: Tensor, code_type: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Round each vector of fp32 `[..., width]` values to 8 bits.

    `values` is overwritten, because filling a new tensor takes longer than this arithmetic.

    Returns:
        The codes, with `UINT8_ZERO` added if they are unsigned, and each vector's `[..., 1]`
        largest magnitude. A value is about `code * largest / INT8_MAX`, so it doesn't matter
        which codes a vector of zeros gets.
    """
    if values.numel() <= MAX_COPIED_VALUES:
        largest = values.abs().amax(-1, True)
    else:
        largest = torch.maximum(values.amax(-1, True), values.amin(-1, True).neg_())
    offset = ROUNDER + UINT8_ZERO if code_type == torch.uint8 else ROUNDER
    offsets = _constant(offset, values.shape[-1])
    torch.addcdiv(offsets, values, largest, value=INT8_MAX, out=values)
    return values.view(torch.int32).to(code_type), largest


class Int8Matmul:
    """`F.linear(codes, weight) * scale`, where the codes are those of a float input.

    Args:
        weight: `[outputs, inputs]` int8.
        scale: `[outputs]` fp32.
        prepack: Whether to keep a reordered copy of the weight, once that is of use.
    """

    def __init__(self, weight: Tensor, scale: Tensor, prepack: bool) -> None:
        self._weight = weight
        self._transposed = weight.T
        self._scale = scale
        self._zero_points = torch.zeros_like(scale, dtype=torch.int64)
        self._prepacked = PrepackedWeight() if prepack else None

    def __call__(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From `[..., inputs]`, which is overwritten, to the product and `quantize`'s `largest`."""
        if not has_fast_int8():
            codes, largest = quantize(values)
            # Torch's own fallback is hundreds of times slower than this.
            with torch.autocast("cpu", enabled=False):
                return F.linear(codes.float(), self._weight.float()).mul_(self._scale), largest

        # The next two routines give the very same bits. The first is quicker for a single token.
        inputs = values.shape[-1]
        weight = self._weight
        if self._prepacked is not None and values.numel() > inputs:
            weight = self._prepacked.get(weight)
        if not weight.is_mkldnn:
            codes, largest = quantize(values)
            product = torch._int_mm(codes.reshape(-1, inputs), self._transposed)
            product = product.view(*codes.shape[:-1], product.shape[1])
            return product * self._scale, largest

        # With signed codes, this routine is thousands of times slower.
        codes, largest = quantize(values, torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise.default(
            qx=codes,
            x_scale=1.0,
            x_zero_point=UINT8_ZERO,
            qw=weight,
            w_scale=self._scale,
            w_zero_point=self._zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return product, largest


@cache
@torch.inference_mode(False)
def _constant(value: float, width: int) -> Tensor:
    """A whole vector, since torch vectorises an operation with at most one broadcast number."""
    return torch.full([width], value, dtype=torch.float32, device="cpu")
