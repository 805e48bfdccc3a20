"""Serve a folder of prompt files, and follow its changes."""

import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from softprompt.bound_task import BoundTask
from softprompt.errors import SoftpromptError, first_line
from softprompt.files.prompt_file import (
    MAX_HEADER_BYTES,
    MAX_TENSOR_BYTES,
    PromptFile,
    prompt_paths,
)
from softprompt.model import PromptModel
from softprompt.serve.openmp import release_thread_pool
from softprompt.serve.registry import VERSION_LENGTH, ServedTask

log = logging.getLogger("softprompt.serve")

POLL_SECONDS = 0.5
"""The folder is polled, since network drives and mounted volumes don't announce their changes."""


class _FileState(NamedTuple):
    """Changes whenever a file is written to or replaced, or a link to it is moved."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class PromptFolder:
    """A task for each usable `.safetensors` file in a folder, named after the file.

    A new version is loaded and tried on a row before it takes the place of the old one, in one
    assignment. So no request sees half of a change, and a bad file leaves the old version live.

    Args:
        model: The backbone that the files are loaded on. Its own tasks are not served.
        folder: It is read now, and again twice a second within `watching`.
    """

    def __init__(self, model: PromptModel, folder: str | os.PathLike[str]) -> None:
        self._model = model
        self._folder = Path(folder)
        self._tasks: dict[Path, ServedTask] = {}
        self._by_name: dict[str, ServedTask] = {}
        self._skipped: set[Path] = set()
        self._applied: dict[Path, _FileState] = {}  # The files as they were last acted on.
        self._last_seen = self._scan()
        self.refresh()

    @property
    def num_skipped(self) -> int:
        return len(self._skipped)

    def names(self) -> list[str]:
        return sorted(self._by_name)

    def find(self, name: str) -> ServedTask | None:
        return self._by_name.get(name)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the folder's changes, in a thread, until the block ends."""
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(POLL_SECONDS):
                # While the folder is out of reach, as a network drive may be, its tasks stay.
                with suppress(SoftpromptError, OSError):
                    self.refresh()
                release_thread_pool()

        thread = threading.Thread(target=watch, name="softprompt-folder", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def refresh(self) -> None:
        """Act on each change that has held since the last look, and so is likely to be whole."""
        before, now = self._last_seen, self._scan()
        self._last_seen = now
        for path in sorted({*now, *self._applied}):
            state = now.get(path)
            if state != before.get(path) or state == self._applied.get(path):
                continue
            if state is None:
                self._remove(path)
            else:
                self._update(path, state)
            self._by_name = {task.name: task for task in self._tasks.values()}

    def _scan(self) -> dict[Path, _FileState]:
        states = {path: _read_state(path) for path in prompt_paths(self._folder)}
        return {path: state for path, state in states.items() if state is not None}

    def _remove(self, path: Path) -> None:
        del self._applied[path]
        self._skipped.discard(path)
        if self._tasks.pop(path, None) is not None:
            log.info("Removed %r.", path.stem)

    def _update(self, path: Path, state: _FileState) -> None:
        self._applied[path] = state
        live = self._tasks.get(path)
        try:
            task = self._load(path)
        except Exception as error:  # No file may end the watching.
            self._skipped.add(path)
            reason = str(error)
            if not isinstance(error, SoftpromptError):
                reason = f"Can't use {path}: {first_line(error)}"
            kept = f" Version {live.version} is still served." if live else ""
            log.warning("Skipped: %s%s", reason, kept)
            return
        if _read_state(path) != state:
            return  # It changed as it was read, and a later look will load it again.
        self._skipped.discard(path)
        if live is None or live.version != task.version:
            self._tasks[path] = task
            log.info("Loaded %r, version %s.", task.name, task.version)

    def _load(self, path: Path) -> ServedTask:
        if path.stat().st_size > MAX_TENSOR_BYTES + MAX_HEADER_BYTES:
            PromptFile.read(path)  # This refuses it, at no cost of a copy.
        # A prompt file is mapped into memory, and one that is overwritten meanwhile would end the
        # process. With a private copy, the version is also that of the very bytes that were loaded.
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copyfile(path, Path(scratch, path.name)))
            with copy.open("rb") as file:
                version = hashlib.file_digest(file, "sha256").hexdigest()[:VERSION_LENGTH]
            try:
                bound_task = self._bind(copy)
            except SoftpromptError as error:
                raise SoftpromptError(str(error).replace(str(copy), str(path))) from None
        return ServedTask(path.stem, bound_task, version, int(time.time()))

    def _bind(self, path: Path) -> BoundTask:
        """Finite tensors can still overflow, which one row shows. It fills the cache too."""
        model = self._model
        name = model.load_task(PromptFile.read(path), str(path))
        try:
            row = model.get_task(name).sample_row()
            model.predict([row], name, max_new_tokens=1, min_new_tokens=0)
            return model.bound_task(name)
        except SoftpromptError as error:
            raise SoftpromptError(f"Can't use {path}: {error}") from None
        finally:
            model.remove_task(name)


def _read_state(path: Path) -> _FileState | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _FileState(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
