"""The `[length, width]` `.npy` arrays of Google's prompt-tuning."""

from pathlib import Path

import numpy as np

from softprompt.errors import SoftpromptError, first_line
from softprompt.files.atomic import atomic_write
from softprompt.files.tensors import check_num_values, require_finite


def read(path: Path) -> np.ndarray:
    """Read `[length, width]` embeddings as fp32. Nothing is unpickled."""
    try:
        # Mapped, so that a header can't make us allocate more than the file holds.
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, OverflowError) as error:
        raise SoftpromptError(
            f"it is not a .npy file of numbers ({first_line(error)[:200]})."
        ) from error
    if array.dtype.kind != "f" or array.ndim != 2 or array.size == 0:
        raise SoftpromptError(
            f"expected floats of the shape [length, width], but found {array.dtype} "
            f"{list(array.shape)}."
        )
    check_num_values(array.size)
    embeddings = np.array(array, np.float32, order="C")
    require_finite("it", embeddings)
    return embeddings


def write(path: Path, embeddings: np.ndarray) -> None:
    """Write `[length, width]` embeddings, whole or not at all."""
    with atomic_write(path) as file:
        np.save(file, embeddings, allow_pickle=False)
