"""Run a command in two processes, kill the second in its third step, and run both again.

The processes are forked from this one, so that torch and transformers are imported only once. Each
works in the folder named after its rank, and leaves its standard error in `ATTEMPT-RANK.log`.
"""

import itertools
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import transformers.models.gpt2.modeling_gpt2  # noqa: F401

from softprompt.cli import main
from softprompt.training.loop import TrainingLoop


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def die_in_third_step():
    train_step, steps = TrainingLoop._train_step, itertools.count(1)

    def step_or_die(loop, states):
        if next(steps) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        train_step(loop, states)

    TrainingLoop._train_step = step_or_die


def work(attempt, rank, port):
    os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")
    with Path(f"{attempt}-{rank}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    Path(str(rank)).mkdir(exist_ok=True)
    os.chdir(str(rank))
    if (attempt, rank) == ("broken", 1):
        die_in_third_step()
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    for attempt in ("broken", "resumed"):
        port = free_port()
        processes = [context.Process(target=work, args=(attempt, rank, port)) for rank in (0, 1)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        Path(f"{attempt}.status").write_text(str(processes[0].exitcode))
