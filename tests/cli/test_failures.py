"""A command that fails says why in one line, and loses nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


TRAIN = "train --model gpt2 --data data.csv --steps 2 --output p"


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, **options)


CAPPED = """
import resource, sys
from softprompt.cli import main
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
sys.exit(main(sys.argv[1:]))
"""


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
