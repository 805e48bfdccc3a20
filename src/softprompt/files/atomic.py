"""Write a file whole or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError

from softprompt.errors import SoftpromptError, first_line


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once the block has ended and it is on the disk."""
    check_writable(path)
    path = path.resolve()
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise SoftpromptError(f"Can't write {path}: {error.strerror}. It is as it was.") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that appears at `path` only once the block has filled it."""
    check_new_folder(path)
    try:
        with tempfile.TemporaryDirectory(".part", ".", path.resolve().parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            draft.replace(path.resolve())
    except (OSError, SafetensorError) as error:
        raise SoftpromptError(f"Can't write {path}: {first_line(error)}") from error


def check_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SoftpromptError(f"{path} already exists, and would be lost. Name a new folder.")
    check_writable(path.resolve().with_name(secrets.token_hex(8)))


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    if any(path and path.resolve() == output.resolve() for path in inputs):
        raise SoftpromptError(f"The output would overwrite the input {output}. Name another file.")
    check_writable(output)


def check_writable(path: Path) -> None:
    """Make the path's folder, and fail now if writing there would fail later."""
    try:
        if path.exists() and not path.is_file():
            raise SoftpromptError(f"Can't write {path}: it is a folder or a device. Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise SoftpromptError(
            f"Can't write {path}: {error.strerror}. Choose another path."
        ) from error
