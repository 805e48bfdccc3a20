"""Training in processes of its own."""

import json
import socket
import subprocess
import sys
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import write

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


TRAIN = "train --model gpt2 --data data.csv --steps 3"


def torchrun(line):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port} -m softprompt {line}"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "--device", "cpu"]
    return subprocess.check_output(command, timeout=300, text=True)


UNEVEN = (
    "train --model gpt2 --data data.csv --validation data.csv --batch-size 5 --steps 6 --generate"
)


def test_two_processes_train_the_prompt_that_one_does(run, tmp_path):
    write(
        tmp_path / "data.csv", [{"text": r["label"], "target": r["text"]} for r in tiny.moods(23)]
    )
    alone = json.loads(run(f"{UNEVEN} --output one").out)
    together = json.loads(torchrun(f"{UNEVEN} --output two"))
    assert together["best"] == pytest.approx(alone["best"], abs=1e-4)
    torch.testing.assert_close(load_file("two"), load_file("one"), atol=1e-4, rtol=0)


def test_a_killed_run_resumes_to_the_same_prompt(run, tmp_path):
    line = f"{TRAIN} --steps 150 --batch-size 2 --checkpoint-seconds 0 --output"
    process = subprocess.Popen([sys.executable, "-m", "softprompt", *line.split(), "killed"])
    while process.poll() is None and not (tmp_path / "killed.checkpoint").exists():
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert "Resuming" in run(f"{line} killed").err
    run(f"{line} whole")
    torch.testing.assert_close(load_file("killed"), load_file("whole"), atol=0, rtol=0)
