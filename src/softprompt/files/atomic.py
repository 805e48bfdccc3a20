"""Write a file or folder whole or not at all, and keep two runs from writing one output."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from softprompt.errors import SoftpromptError, first_line

_WAIT_FOREVER = -1


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Claim an output file for the length of a run, or fail at once if another run has it.

    The operating system frees the lock when its process dies, so a killed run never blocks the
    next. Where several processes share a run, only one of them takes the lock.
    """
    check_writable(path)
    with _lock(path, "lock", timeout=0):
        yield


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes `path`'s place only once the block has ended and it is on the disk."""
    check_writable(path)
    try:
        with _draft_of(path) as draft:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
    except OSError as error:
        raise SoftpromptError(f"Can't write {path}: {error.strerror}. It is as it was.") from error


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Make a folder that appears at `path` only once the block has filled it."""
    check_new_folder(path)
    destination = path.resolve()
    try:
        with _draft_of(destination) as draft:
            draft.mkdir()
            yield draft
            if destination.is_dir():
                # Windows can't rename onto a folder. This fails unless the folder is still empty.
                destination.rmdir()
            draft.rename(destination)
    except (OSError, SafetensorError) as error:
        raise SoftpromptError(f"Can't write {path}: {first_line(error)}") from error


def remove_file(path: Path) -> None:
    """Delete a file, if it exists, and whatever a killed `atomic_write` left beside it."""
    with _draft_of(path):
        path.unlink(missing_ok=True)


def hidden_sibling(path: Path, suffix: str) -> Path:
    """The hidden file beside `path` that every run uses for the purpose named by `suffix`."""
    path = path.resolve()
    # The name is cut so that it fits any file system, and the checksum keeps it distinct.
    checksum = zlib.crc32(os.fsencode(path.name))
    return path.with_name(f".{path.name[:50]}.{checksum:08x}.{suffix}")


def check_new_folder(path: Path) -> None:
    """Fail now unless a folder can be made at `path` without losing anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SoftpromptError(f"{path} already exists, and would be lost. Name a new folder.")
    _prepare_parent(path)


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    """Fail now if `output` is one of the `inputs`, or can't be written."""
    if any(path and path.resolve() == output.resolve() for path in inputs):
        raise SoftpromptError(f"The output would overwrite the input {output}. Name another file.")
    check_writable(output)


def check_writable(path: Path) -> None:
    """Make the file's folder, and fail now if writing the file would fail later."""
    with _explaining_os_errors(path):
        if path.exists() and not path.is_file():
            raise SoftpromptError(f"Can't write {path}: it is a folder or a device. Name a file.")
    _prepare_parent(path)


def _prepare_parent(path: Path) -> None:
    with _explaining_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


@contextmanager
def _explaining_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SoftpromptError(
            f"Can't write {path}: {error.strerror}. Choose another path."
        ) from error


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A free name at which to prepare `path`.

    It is the same name every time, so each write clears away what a killed one left. Writers of
    one path therefore take turns.
    """
    draft = hidden_sibling(path, "part")
    with _lock(path, "part.lock", timeout=_WAIT_FOREVER):
        _delete(draft)
        try:
            yield draft
        finally:
            _delete(draft)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _lock(path: Path, suffix: str, timeout: float) -> Iterator[None]:
    lock_path = hidden_sibling(path, suffix)
    lock = FileLock(lock_path, thread_local=False)
    with _explaining_os_errors(path):
        try:
            lock.acquire(timeout)
        except Timeout:
            raise SoftpromptError(
                f"Another run is writing {path}. Wait for it to end, or name another output."
            ) from None
    try:
        yield
    finally:
        # Deleted while it is still held, so that it can't be the next holder's file. Windows
        # refuses that, and there filelock deletes it on release.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
