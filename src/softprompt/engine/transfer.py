"""A pass is planned on the host, which must never wait for the device while it does so."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(
    values: ArrayLike | Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Copy a list or an array to a device, without waiting where that is safe."""
    # CUDA stages the host's memory before this returns; other devices may read it later.
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
