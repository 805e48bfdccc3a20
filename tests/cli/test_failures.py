"""A command that fails says why, and loses nothing."""

import json
import os
import subprocess
from argparse import ArgumentTypeError
from pathlib import Path

import pytest
import tiny
import torch
from child_process import CAPPED, linux_only, python

import softprompt as sp
from softprompt.cli import options

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


TRAIN = "train --model gpt2 --data data.csv --steps 2 --output p"


@pytest.mark.parametrize("command", ["train --model gpt2", "predict --prompt p"])
@pytest.mark.parametrize("content", ["", "text,label\n", "text,label\n" + "a,up\n" * 1100 + '"a'])
def test_a_failed_run_leaves_the_earlier_output(command, content, run):
    run(TRAIN)
    Path("bad.csv").write_text(content)
    Path("out").write_bytes(earlier := Path("p").read_bytes())
    before = set(Path().iterdir())
    assert "bad.csv" in run(f"{command} --data bad.csv --output out", 1).err.splitlines()[-1]
    assert Path("out").read_bytes() == earlier and set(Path().iterdir()) == before


def test_odd_cells_are_answered_in_order(run):
    texts = ["", "a cat " * 200_000, "🙂👩‍👩‍👧", "猫がいる", "قطة", "a\nb"]
    tiny.write(Path("data.csv"), [{"text": t, "label": g} for t in texts for g in ("up", "down")])
    assert "cut" in run(TRAIN).err
    lines = run("predict --prompt p --data data.csv").out.splitlines()
    assert [json.loads(line)["text"] for line in lines[::2]] == texts


def test_running_out_of_memory_is_one_line(run, monkeypatch):
    monkeypatch.setattr(sp.Trainer, "fit", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run(TRAIN, 1).err.splitlines()[-1].startswith("error: Out of memory")


@linux_only
def test_a_full_disk_under_standard_output_is_one_line(run):
    run(TRAIN)
    with Path("/dev/full").open("w") as full:
        done = python(CAPPED, "inspect", "p", stdout=full)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr


WITHOUT_TORCH = """
import contextlib, sys
from softprompt.cli import main
from softprompt.cli.parser import COMMANDS
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "torch" not in sys.modules, command
for command in ("train", "write", "search"):
    assert main([command, "--model", "m", "--data", "a.csv", "--output", "p"]) == 1
    assert "torch" not in sys.modules, command
"""


def test_help_and_doubts_come_before_torch_is_imported(tmp_path):
    (tmp_path / "a.csv").write_text("en,fr\ncat,chat\ndog,chien\n")
    done = python(WITHOUT_TORCH, cwd=tmp_path, stdout=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("--target fr") == 3


@pytest.mark.parametrize("path", ["prompts/", "prompts\\"])
def test_an_output_that_names_a_folder_is_refused_on_windows(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ArgumentTypeError, match="a folder"):
        patch.setattr(os, "sep", "\\")
        options.file_path(path)
