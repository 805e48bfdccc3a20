"""A pass is planned on the host, which must never wait for the device while it does so."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    # CUDA stages the host's memory before this returns; other devices may read it later.
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
