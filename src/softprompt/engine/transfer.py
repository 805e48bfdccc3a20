"""A pass is planned on the host, which must never wait for the device while it does so."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def to_device(
    values: ArrayLike | Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Copy a list or an array to a device, without waiting where that is safe."""
    # CUDA stages the host's memory before this returns; other devices may read it later.
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def select(tensor: Tensor, index: ArrayLike) -> Tensor:
    """`tensor[index]`, for an index on the host."""
    return tensor.index_select(0, to_device(index, tensor.device, torch.int64))


def select_cells(
    matrix: Tensor, row_index: NDArray[np.int64], column_index: NDArray[np.int64]
) -> Tensor:
    """`matrix[row_index, column_index]`, whose own backward pass isn't deterministic on a CPU."""
    return select(matrix.flatten(), row_index * matrix.shape[1] + column_index)
