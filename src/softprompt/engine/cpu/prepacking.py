"""Keep frozen weights in oneDNN's own layout, which it would otherwise rebuild at every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

MAX_PREPACKED_BYTES = 2**30
"""What the copies may take. The forward pass's has first claim, and then the backward pass's."""
TYPICAL_ROWS = 64
"""oneDNN chooses the layout for this many rows. It is correct for any number."""
NUM_SAMPLES = 16

_keeps_copies = ContextVar("keeps_copies", default=True)


@contextmanager
def no_new_copies() -> Iterator[None]:
    """For a pass that runs once, such as the probe's backward pass on a model that never trains."""
    token = _keeps_copies.set(False)
    try:
        yield
    finally:
        _keeps_copies.reset(token)


class _Entry(NamedTuple):
    packed: Tensor
    version: tuple[int, int]
    """The weight's address and its count of changes in place."""
    sample_view: Tensor
    """A few of the weight's values, as a view that follows it."""
    sample_copy: Tensor
    """The same values when the weight was packed."""


class PrepackedWeight:
    """One layer's packed weight, made on first use and again if the weight changes."""

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # oneDNN's tensors can't be copied or pickled, so a model's copy packs its own.
        return PrepackedWeight, ()

    def get(self, weight: Tensor) -> Tensor:
        """The packed form of an `[outputs, inputs]` weight as it is now.

        Under `no_new_copies`, this may be the weight itself.
        """
        version = (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        entry = self._entry
        # A change through `.data`, as when a LoRA is merged, isn't counted, but shows in values.
        if (
            entry is None
            or entry.version != version
            or not entry.sample_view.equal(entry.sample_copy)
        ):
            if not _keeps_copies.get():
                return weight
            entry = self._entry = _new_entry(weight.detach(), version)
        return entry.packed


def pack(weight: Tensor) -> Tensor:
    """A copy of an `[outputs, inputs]` weight in oneDNN's layout."""
    if weight.dtype == torch.int8:
        input_shape = [TYPICAL_ROWS, weight.shape[1]]
        return torch.ops.onednn.qlinear_prepack(weight.contiguous(), input_shape)
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)


@torch.inference_mode(False)
def _new_entry(weight: Tensor, version: tuple[int, int]) -> _Entry:
    row_step = max(weight.shape[0] // NUM_SAMPLES, 1)
    sample = weight[::row_step].diagonal()  # [samples]
    return _Entry(pack(weight), version, sample, sample.clone())
