"""Round a tensor to 8 or 4 bits a value, with one scale for each vector along its last axis.

A value is `code * scale`, where the code is a small signed integer. A scale has only the 8
significant bits of a bfloat16, so that product is exact in fp32, and the largest code of a vector
is always the largest that there is. The codes and scales can therefore be recovered from the
rounded values alone: rounding twice changes nothing, and a file can store a rounded tensor in few
bits without being told that it was rounded.
"""

from dataclasses import dataclass

import numpy as np

from softprompt.errors import SoftpromptError, short_repr

BIT_WIDTHS = (4, 8)
# Outside this range, a scale would lose significant bits or a value would overflow.
_MIN_SCALE = np.finfo(np.float32).smallest_normal
_MAX_SCALE = np.float32(2**120)


@dataclass(frozen=True)
class Quantized:
    """A tensor as integer codes and the scales that they are multiplied by."""

    codes: np.ndarray
    """`[..., width]`, int8."""
    scales: np.ndarray
    """`[...]`, uint16: the bits of bfloat16 numbers, for which NumPy has no type."""

    def dequantize(self) -> np.ndarray:
        """The `[..., width]` fp32 values."""
        # A damaged file's scales may be anything. Its reader refuses values that aren't finite.
        with np.errstate(over="ignore", invalid="ignore"):
            return self.codes * _from_bfloat16(self.scales)[..., None]


def round_to_bits(tensor: np.ndarray, bits: int) -> np.ndarray:
    """Round a finite tensor to the fp32 values that a file can store in `bits` bits each.

    Args:
        tensor: `[..., width]`. Each vector along the last axis gets its own scale.
        bits: 8 or 4.

    Returns:
        An fp32 tensor of the same shape, which rounding again leaves as it is.
    """
    return quantize(tensor, bits).dequantize()


def quantize(tensor: np.ndarray, bits: int) -> Quantized:
    """The codes and scales that come nearest to a finite `[..., width]` tensor."""
    if bits not in BIT_WIDTHS:
        raise SoftpromptError(f"A prompt rounds to 8 or 4 bits, but bits is {short_repr(bits)}.")
    max_code = 2 ** (bits - 1) - 1
    values = np.asarray(tensor, np.float32)
    ideal_scales = np.abs(values).max(axis=-1, keepdims=True) / np.float32(max_code)  # [..., 1]
    is_zero = ideal_scales < _MIN_SCALE
    scale_bits = _to_bfloat16(np.where(is_zero, 1, np.minimum(ideal_scales, _MAX_SCALE)))
    codes = np.rint(values / _from_bfloat16(scale_bits)).clip(-max_code, max_code)
    return Quantized(codes.astype(np.int8), scale_bits[..., 0])


def quantize_exactly(tensor: np.ndarray, bits: int) -> Quantized | None:
    """The codes and scales that give back every bit of an fp32 tensor, if there are any."""
    first_vector = tensor[(0,) * (tensor.ndim - 1)]
    if not _same_bits(round_to_bits(first_vector, bits), first_vector):
        return None  # This settles it at once for a tensor that was never rounded.
    quantized = quantize(tensor, bits)
    return quantized if _same_bits(quantized.dequantize(), tensor) else None


def pack_4_bits(codes: np.ndarray) -> np.ndarray:
    """From `[..., width]` int8 codes to `[..., width / 2]` bytes, the earlier code's bits low."""
    nibbles = (codes + 8).astype(np.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_4_bits(packed: np.ndarray) -> np.ndarray:
    """The inverse of `pack_4_bits`."""
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1)  # [..., width / 2, 2]
    return nibbles.reshape(*packed.shape[:-1], -1).astype(np.int8) - 8


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    half_of_last_place = 0x8000
    return ((values.view(np.uint32) + half_of_last_place) >> 16).astype(np.uint16)


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first.view(np.uint32), second.view(np.uint32))
