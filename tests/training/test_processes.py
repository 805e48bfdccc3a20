"""Training in processes of its own."""

import json
import subprocess
import sys
from pathlib import Path

import lost_peer
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import write

from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


def launch(line):
    """Run a command as the manual does on GPUs."""
    options = (
        f"--multi_gpu --num_processes 2 --main_process_port {lost_peer.free_port()} -m softprompt"
    )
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


def test_a_lost_process_ends_the_run_which_resumes_with_no_shared_folder(run, tmp_path):
    line = f"train --model {tmp_path / 'gpt2'} --data {tmp_path / 'data.csv'} --device cpu"
    line += " --steps 6 --batch-size 2 --bits 32 --output out"
    line += f" --validation {tmp_path / 'data.csv'}"
    subprocess.run([sys.executable, lost_peer.__file__, *line.split()], check=True, timeout=300)
    error = Path("broken-0.log").read_text()
    assert Path("broken.status").read_text() != "0"
    assert "Lost contact" in error and "Traceback" not in error

    assert "Resuming after step 2" in Path("resumed-0.log").read_text()
    assert not any(Path("1").iterdir())
    run(line)
    torch.testing.assert_close(load_file("0/out"), load_file("out"), atol=1e-3, rtol=0)
    temperatures = [PromptFile.read(Path(name)).temperature for name in ("0/out", "out")]
    assert 1 != temperatures[0] == pytest.approx(temperatures[1], abs=0.02)
