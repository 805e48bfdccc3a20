"""The tensors that a prompt file may hold, and how they are laid out in safetensors."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.files import quantization
from softprompt.tasks.template import MAX_SOFT_TOKENS

Tensors = Mapping[str, np.ndarray]
"""One prompt's fp32 tensors, by name."""

_PREFIX_AXES = ("layers", "keys and values", "length", "heads", "head size")
AXES: dict[str, tuple[str, ...]] = {
    "embeddings": ("length", "width"),
    "label_vectors": ("labels", "features"),
    "label_bias": ("labels",),
    "prefix.encoder": _PREFIX_AXES,
    "prefix.decoder": _PREFIX_AXES,
    "prefix.cross": _PREFIX_AXES,
}
"""Every tensor that a prompt file may hold, with its axes. A new tensor needs only a line here."""

MAX_TENSOR_BYTES = 2**30
"""The limit on a file's tensors once they are in fp32, however few bits they are stored in."""
_SCALES = ".scales"


class _Storage(NamedTuple):
    values_per_element: int
    has_scales: bool


_STORAGE_BY_DTYPE = {"F32": _Storage(1, False), "I8": _Storage(1, True), "U8": _Storage(2, True)}


def encode(members: Sequence[Tensors]) -> dict[str, np.ndarray]:
    """What to store for one prompt, or an ensemble's: each tensor in the fewest exact bits."""
    stored: dict[str, np.ndarray] = {}
    for name in members[0]:
        tensor = np.stack([member[name] for member in members], dtype=np.float32)
        if len(members) == 1:
            tensor = tensor[0]  # Only an ensemble's file has an axis for the members.
        stored |= _encode_tensor(name, tensor)
    # safetensors writes an array's memory as it lies, whatever its strides.
    return {name: np.asarray(tensor, order="C") for name, tensor in stored.items()}


def _encode_tensor(name: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
    if len(AXES[name]) < 2:  # A lone vector or number is too small to gain anything.
        return {name: tensor}
    for bits in quantization.BIT_WIDTHS:
        quantized = quantization.quantize_exactly(tensor, bits)
        if quantized is None:
            continue
        codes = quantized.codes
        if bits == 4 and codes.shape[-1] % 2 == 0:
            codes = quantization.pack_4_bits(codes)
        return {name: codes, name + _SCALES: quantized.scales}
    return {name: tensor}


def read_shapes(file: safe_open, num_members: int) -> dict[str, tuple[int, ...]]:
    """Check a file's tensors without reading them, and return their shapes for one member."""
    names = [name for name in file.keys() if name in AXES]
    with_scales = [name for name in names if file.get_slice(name).get_dtype() != "F32"]
    unknown = set(file.keys()) - set(names) - {name + _SCALES for name in with_scales}
    if unknown:
        raise SoftpromptError(f"it has tensors that no prompt has: {format_list(sorted(unknown))}.")
    shapes = {name: _read_shape(file, name, num_members) for name in names}
    check_num_values(num_members * sum(map(math.prod, shapes.values())))
    return shapes


def _read_shape(file: safe_open, name: str, num_members: int) -> tuple[int, ...]:
    dtype, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
    axes = AXES[name]
    member_axis = [num_members] if num_members > 1 else []
    rank = len(member_axis) + len(axes)
    storage = _STORAGE_BY_DTYPE.get(dtype)
    has_member_axis = shape[: len(member_axis)] == member_axis
    if storage is None or len(shape) != rank or not has_member_axis or 0 in shape:
        raise SoftpromptError(
            f"expected {name} to be F32, I8 or U8 with {rank} dimensions, none empty, but found "
            f"{dtype} {short_repr(shape)}."
        )
    if storage.has_scales:
        _check_scales(file, name, shape[:-1])
        shape = [*shape[:-1], shape[-1] * storage.values_per_element]
    member_shape = tuple(shape[len(member_axis) :])
    if "length" in axes:
        require_count("its length", member_shape[axes.index("length")], 1, MAX_SOFT_TOKENS)
    return member_shape


def _check_scales(file: safe_open, name: str, shape: list[int]) -> None:
    if shape and name + _SCALES in file.keys():
        scales = file.get_slice(name + _SCALES)
        if scales.get_dtype() == "U16" and scales.get_shape() == shape:
            return
    raise SoftpromptError(
        f"{name} holds integers, so expected {name}{_SCALES} to be U16 {short_repr(shape)}. "
        "Get a fresh copy."
    )


def read_members(file: safe_open, num_members: int) -> list[Tensors]:
    """Each member's fp32 tensors, from a file that has passed `read_shapes`."""
    members: list[dict[str, np.ndarray]] = [{} for _ in range(num_members)]
    for name in file.keys():
        if name not in AXES:
            continue  # Scales are read with their codes.
        tensor = _decode_tensor(file, name)
        require_finite(name, tensor)
        stacked = tensor if num_members > 1 else tensor[None]  # [members, ...]
        for member, values in zip(members, stacked, strict=True):
            member[name] = np.array(values)  # A copy, as the mapped file may change.
    return list(members)


def _decode_tensor(file: safe_open, name: str) -> np.ndarray:
    stored = file.get_tensor(name)
    if stored.dtype == np.float32:
        return stored
    codes = quantization.unpack_4_bits(stored) if stored.dtype == np.uint8 else stored
    return quantization.Quantized(codes, file.get_tensor(name + _SCALES)).dequantize()


def check_num_values(num_values: int) -> None:
    """Refuse tensors that hold more values in all than a prompt may."""
    if 4 * num_values > MAX_TENSOR_BYTES:
        raise SoftpromptError(
            f"its tensors take {4 * num_values:,} bytes in fp32, which is over the limit of "
            f"{MAX_TENSOR_BYTES // 2**30} GiB. Use a shorter prompt."
        )


def require_finite(name: str, tensor: np.ndarray) -> None:
    """Refuse a tensor from a file if it holds NaN or infinity."""
    if not np.isfinite(tensor).all():
        raise SoftpromptError(f"{name} holds NaN or infinity. Get a fresh copy, or train it again.")
