"""Writes are whole or absent, leave nothing behind, and never share an output."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from softprompt import SoftpromptError
from softprompt.files.atomic import atomic_folder, atomic_write, lock_output, remove_file

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from softprompt.files.atomic import atomic_write, lock_output
output, checkpoint = map(pathlib.Path, sys.argv[1:])
with lock_output(output), atomic_write(output) as file, atomic_write(checkpoint):
    file.write(bytes(10**6))
    os.kill(os.getpid(), 9)
"""


def test_a_killed_run_loses_nothing_blocks_nothing_and_is_cleared_away(tmp_path):
    output, checkpoint = tmp_path / "output", tmp_path / "checkpoint"
    output.write_text("earlier")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, output, checkpoint])
    assert killed.returncode == -signal.SIGKILL
    assert output.read_text() == "earlier"

    with lock_output(output), atomic_write(output) as file:
        file.write(b"later")
    remove_file(checkpoint)
    assert output.read_text() == "later"
    assert list(tmp_path.iterdir()) == [output]


def test_an_output_has_one_run_at_a_time_under_any_spelling(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "output")
    with lock_output(tmp_path / "output"), lock_output(tmp_path / "other"):
        for name in ("output", "link"):
            with pytest.raises(SoftpromptError, match="Another run"), lock_output(tmp_path / name):
                pass
    assert [path.name for path in tmp_path.iterdir()] == ["link"]


def test_writers_of_one_file_take_turns(tmp_path):
    path = tmp_path / ("長" * 80)

    def write(number):
        with atomic_write(path) as file:
            for _ in range(100):
                file.write(bytes([number]) * 1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    content = path.read_bytes()
    assert content == content[:1] * 100_000
    assert list(tmp_path.iterdir()) == [path]


def test_an_empty_folder_is_replaced_where_renaming_onto_it_fails(tmp_path, monkeypatch):
    rename = Path.rename

    def rename_as_on_windows(source, destination):
        if destination.exists():
            raise FileExistsError(destination)
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    monkeypatch.setattr(Path, "replace", rename_as_on_windows)
    folder = tmp_path / "model"
    folder.mkdir()
    with atomic_folder(folder) as draft:
        (draft / "weights").write_text("new")
    assert (folder / "weights").read_text() == "new"
    assert list(tmp_path.iterdir()) == [folder]
