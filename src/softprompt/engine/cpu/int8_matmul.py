"""Multiply floats by an 8-bit matrix, after rounding each of their vectors to 8 bits too."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.cpu.prepacking import PrepackedWeight, pack

INT8_MAX = 127
UINT8_ZERO = 128
"""The unsigned byte that stands for 0."""
TINY = 1e-20
"""Keeps a scale from being zero."""
ROUNDER = 1.5 * 2**23
"""fp32 has no fractions at this size, so adding it rounds a number into the sum's lowest byte."""
MAX_COPIED_VALUES = 2**15
"""Up to this many values, it is quicker to copy their magnitudes than to make two more calls."""


@cache
def has_fast_int8() -> bool:
    """Whether torch has a fast 8-bit product on this processor. It needs x86's AVX2."""
    has_avx2 = torch.cpu.get_capabilities().get("avx2", False)
    return bool(has_avx2) and torch.backends.mkldnn.is_available()


@cache
def has_vnni() -> bool:
    """Whether the processor has AVX-512's 8-bit dot product, which `torch._int_mm` needs."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni", False))


def saturates() -> bool:
    """Whether the fast product adds neighbouring terms in 16 bits, as it does without VNNI."""
    return has_fast_int8() and not has_vnni()


def quantize_weight(weight: Tensor, limit_pairs: bool) -> tuple[Tensor, Tensor]:
    """Round an `[outputs, inputs]` weight to 8 bits.

    Args:
        weight: In fp32.
        limit_pairs: Keep the sum of any two neighbouring codes within 128. An input's code is at
            most 255, so a product that `saturates` is then exact. The usual remedy of 7-bit
            weights also ensures that, but its rounding error is a third larger.

    Returns:
        The codes, and `[outputs]` what a code of `INT8_MAX` stands for.
    """
    full_scale = weight.abs().amax(1).clamp_(min=TINY)  # [outputs]
    if limit_pairs:
        full_scale *= _largest_pair_sums(weight / full_scale[:, None]).clamp_(min=1)
    codes = weight * (INT8_MAX / full_scale[:, None])
    return codes.round_().to(torch.int8), full_scale


def _largest_pair_sums(matrix: Tensor) -> Tensor:
    """For each row, the largest magnitude of the sum of one of its entries and a neighbour.

    The forward pass pairs neighbours in a row, and the backward pass those in a column. A pair may
    start at any index, since oneDNN cuts a long sum into parts of any length.
    """
    padded = F.pad(matrix, (1, 1, 1, 1))  # [rows + 2, columns + 2]
    within_row = (padded[1:-1, 1:] + padded[1:-1, :-1]).abs_().amax(1)  # [rows]
    between_rows = (padded[1:] + padded[:-1]).abs_().amax(1)  # [rows + 1]
    with_row_above = between_rows[:-1]
    with_row_below = between_rows[1:]
    return torch.stack([within_row, with_row_above, with_row_below]).amax(0)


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
        weight: `[outputs, inputs]` codes from `quantize_weight`, or their transpose.
        scale: `[outputs]` fp32.
        prepack: Whether to keep a reordered copy of the weight, once that is of use.
        pairs_limited: A boolean: whether the weight was rounded with `limit_pairs`. It may have
            been rounded on another machine.
    """

    def __init__(self, weight: Tensor, scale: Tensor, prepack: bool, pairs_limited: Tensor) -> None:
        self._pairs_limited = pairs_limited
        self._weight = weight
        self._transposed = weight.T
        self._scale = scale
        self._zero_points = torch.zeros_like(scale, dtype=torch.int64)
        self._prepacked = PrepackedWeight() if prepack else None

    def __call__(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From `[..., inputs]`, which is overwritten, to the product and `quantize`'s `largest`."""
        if not has_fast_int8() or (saturates() and not self._pairs_limited):
            codes, largest = quantize(values)
            # Torch's own fallback is hundreds of times slower than this.
            with torch.autocast("cpu", enabled=False):
                return F.linear(codes.float(), self._weight.float()).mul_(self._scale), largest

        # The next two routines give the very same bits.
        inputs = values.shape[-1]
        weight = self._weight_for(num_tokens=values.numel() // inputs)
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

    def _weight_for(self, num_tokens: int) -> Tensor:
        """The weight as it is, for `_int_mm`, or in oneDNN's layout."""
        if has_vnni() and num_tokens <= 1:
            return self._weight  # `_int_mm` is the quicker for a single token.
        weight = self._weight if self._prepacked is None else self._prepacked.get(self._weight)
        return weight if weight.is_mkldnn or has_vnni() else pack(weight)


@cache
@torch.inference_mode(False)
def _constant(value: float, width: int) -> Tensor:
    """A whole vector, since torch vectorises an operation with at most one broadcast number."""
    return torch.full([width], value, dtype=torch.float32, device="cpu")
