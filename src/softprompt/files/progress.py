"""Keep the rows that a run of `predict` has answered, so that an interrupted one can resume."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from softprompt.data.results import json_line
from softprompt.errors import SoftpromptError

_FIRST_LINE = b'{"softprompt.progress": 1}\n'


class ProgressFile:
    """The file `OUTPUT.progress`, to which each chunk of answered rows is appended.

    After the first line, each line is one chunk: its digest, and its rows with their answers. The
    digest covers the chunk's input and all else that decides its answers, so a chunk is reused
    only where it would come out the same. A line that a crash cut short is dropped.

    Args:
        output: The run's output, on which the caller holds the lock.
        digests: The digest of each of this run's chunks, in order.
    """

    def __init__(self, output: Path, digests: Sequence[str]) -> None:
        self.path = output.with_name(f"{output.name}.progress")
        self.num_chunks = 0
        """How many of the run's leading chunks the file holds."""
        self._digests = digests
        self._size = 0  # The bytes that belong to this run. Any after them are stale.
        if self.path.exists():
            self._find_reusable_chunks()

    def append(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Add the next chunk, and wait until it is on the disk."""
        content = json_line({"digest": self._digests[self.num_chunks], "rows": rows})
        if self._size == 0:
            content = _FIRST_LINE + content
        with self._explaining_os_errors(), self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(content)
        self.num_chunks += 1

    def chunks(self) -> Iterator[list[dict[str, Any]]]:
        """The rows of each of this run's chunks so far."""
        with self._explaining_os_errors(), self.path.open("rb") as file:
            file.readline()
            for _ in range(self.num_chunks):
                yield json.loads(file.readline())["rows"]

    def _find_reusable_chunks(self) -> None:
        with self._explaining_os_errors(), self.path.open("rb") as file:
            if not _FIRST_LINE.startswith(file.read(len(_FIRST_LINE))):
                raise SoftpromptError(
                    f"predict keeps its progress in {self.path}, but that file holds something "
                    "else. Move it, or name another output."
                )
            for digest, line in zip(self._digests, file, strict=False):
                if _digest_of(line) != digest:
                    break
                self.num_chunks += 1
                self._size = file.tell()

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SoftpromptError(f"Can't use {self.path}: {error.strerror}.") from error


def _digest_of(line: bytes) -> str | None:
    """The digest in a chunk's line, or None if the line is damaged or cut short."""
    if not line.endswith(b"\n"):
        return None
    try:
        return json.loads(line)["digest"]
    except (ValueError, KeyError, TypeError):
        return None
