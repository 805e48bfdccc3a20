"""Training in processes of its own."""

import json
import os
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch(line):
    """Run a command as the manual does on GPUs."""
    options = f"--multi_gpu --num_processes 2 --main_process_port {free_port()} -m softprompt"
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *options.split()]
    command = [*launcher, *line.split(), "--device", "cpu"]
    return subprocess.check_output(command, timeout=300, text=True)


UNEVEN = (
    "train --model gpt2 --data data.csv --validation data.csv --batch-size 5 --steps 6 --generate"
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
    line += " --steps 60 --batch-size 2 --checkpoint-seconds 0 --output out"
    folders = [tmp_path / "first", tmp_path / "second"]

    def start():
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        processes = []
        for rank, folder in enumerate(folders):
            folder.mkdir(exist_ok=True)
            env = os.environ | group | {"RANK": str(rank), "LOCAL_RANK": "0"}
            command = [sys.executable, "-m", "softprompt", *line.split()]
            processes.append(
                subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
            )
        return processes

    main, peer = start()
    while main.poll() is None and not (folders[0] / "out.checkpoint").exists():
        time.sleep(0.005)
    peer.kill()
    peer.communicate()
    error = main.communicate(timeout=60)[1]
    assert main.returncode and "Lost contact" in error and "Traceback" not in error

    errors = [process.communicate(timeout=300)[1] for process in start()]
    assert "Resuming" in errors[0] and not any(folders[1].iterdir())
    run(line)
    torch.testing.assert_close(load_file("first/out"), load_file("out"), atol=1e-3, rtol=0)
