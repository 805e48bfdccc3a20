"""Training in processes of its own."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import write

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


def launch(line):
    """Run a command as the manual does on GPUs."""
    options = "--multi_gpu --num_processes 2 --main_process_port 0 -m softprompt"
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *options.split()]
    command = [*launcher, *line.split(), "--device", "cpu"]
    return subprocess.check_output(command, timeout=300, text=True)


UNEVEN = (
    "train --model gpt2 --data data.csv --validation data.csv --batch-size 5 --steps 6 --generate"
    " --bits 32"
)


def test_two_processes_train_the_prompt_that_one_does(run, tmp_path):
    write(
        tmp_path / "data.csv", [{"text": r["label"], "target": r["text"]} for r in tiny.moods(23)]
    )
    alone = json.loads(run(f"{UNEVEN} --output one").out)
    together = json.loads(launch(f"{UNEVEN} --output two"))
    assert together["best"] == pytest.approx(alone["best"], abs=1e-4)
    torch.testing.assert_close(load_file("two"), load_file("one"), atol=1e-4, rtol=0)
