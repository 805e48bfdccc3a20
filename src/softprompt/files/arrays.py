"""The `[length, width]` `.npy` arrays of Google's prompt-tuning."""

from pathlib import Path

import numpy as np

from softprompt.errors import SoftpromptError, first_line
from softprompt.files.atomic import atomic_write
from softprompt.files.prompt_file import MOST_BYTES, finite


def read(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header can't make us allocate more than the file holds.
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, OverflowError) as error:
        raise SoftpromptError(
            f"it is not a .npy file of numbers ({first_line(error)[:200]})."
        ) from error
    if array.dtype.kind != "f" or array.ndim != 2 or not 0 < array.nbytes <= MOST_BYTES:
        raise SoftpromptError(
            f"expected floats of the shape [length, width], but found {array.dtype} "
            f"{list(array.shape)}."
        )
    return finite("it", np.array(array, np.float32))


def write(path: Path, embeddings: np.ndarray) -> None:
    with atomic_write(path) as file:
        np.save(file, embeddings, allow_pickle=False)
