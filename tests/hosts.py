"""Two hosts on this machine: network namespaces joined by one link, each with its own folder.

The namespaces have no other route, so nothing that runs in them can reach any other address. Their
processes are forked from a server that has imported torch and transformers once.
"""

import ctypes
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from accelerate.commands import launch

from softprompt import cli
from softprompt.cli import predict
from softprompt.model import PromptModel
from softprompt.training import network

RANKS = (0, 1)
ADDRESSES = ("192.0.2.1", "192.0.2.2")
PORT = "29500"
LINK = "link0"
CHUNK_SIZE = 4
DEADLINE_SECONDS = 240
"""A process that takes longer has hung. softprompt's own limit for a slow peer is longer still."""
_PRELOADED = [
    "accelerate.commands.launch",
    "softprompt.training.trainer",
    "torch._dynamo",
    "transformers.models.gpt2.modeling_gpt2",
]


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Fault(NamedTuple):
    """Something that befalls a host as it starts its `call`th call of a method of the model."""

    kind: str
    rank: int
    method: str
    call: int


class Hosts:
    """Runs one command on both hosts, and returns each one's `Result`."""

    def __init__(self, namespaces, root):
        self.namespaces = namespaces
        self.folders = [root / f"host{rank}" for rank in RANKS]
        for folder in self.folders:
            folder.mkdir()

    def launch(self, line):
        """Run it as the manual does. The launcher's processes take seconds to import torch."""
        return self._on_both(_launch, line)

    def run(self, line, fault=None):
        """Run it with the variables that the launcher would set."""
        return self._on_both(_work, line, fault)

    def _on_both(self, function, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        processes = []
        for rank, namespace in enumerate(self.namespaces):
            _ip(f"-n {namespace} link set {LINK} up")
            _ip(f"-n {namespace} neighbour flush all")
            host = (namespace, self.folders[rank], function, rank, *arguments)
            processes.append(context.Process(target=_on_host, args=host))
        for process in processes:
            process.start()
        results = []
        for process, folder in zip(processes, self.folders, strict=True):
            process.join(DEADLINE_SECONDS)
            out, err = (folder.with_suffix(suffix).read_text() for suffix in (".out", ".err"))
            assert process.exitcode is not None, f"{folder.name} hangs:\n{err}"
            results.append(Result(process.exitcode, out, err))
        return results


@contextmanager
def two_hosts(root):
    """Make the hosts, or skip the test. Afterwards nothing is left of them but their folders."""
    namespaces = [f"softprompt-{os.getpid()}-{rank}" for rank in RANKS]
    with ExitStack() as cleanup:
        try:
            for namespace in namespaces:
                _ip(f"netns add {namespace}")
                cleanup.callback(_delete, namespace)
            first, second = namespaces
            _ip(f"-n {first} link add name {LINK} type veth peer name {LINK} netns {second}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for namespace, address in zip(namespaces, ADDRESSES, strict=True):
            _ip(f"-n {namespace} link set lo up")
            _ip(f"-n {namespace} address add {address}/30 dev {LINK}")
        yield Hosts(namespaces, root)


def _ip(line):
    return subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True).stdout


def _delete(namespace):
    for pid in _ip(f"netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _ip(f"netns delete {namespace}")


def _on_host(namespace, folder, function, *arguments):
    with Path("/var/run/netns", namespace).open() as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0  # `os.setns` needs Python 3.12.
    for stream, suffix in [(sys.stdout, ".out"), (sys.stderr, ".err")]:
        with folder.with_suffix(suffix).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    function(*arguments)


def _launch(rank, line):
    options = (
        f"--multi_gpu --num_machines 2 --num_processes 2 --machine_rank {rank} "
        f"--main_process_ip {ADDRESSES[0]} --main_process_port {PORT} -m softprompt {line}"
    )
    launch.launch_command(launch.launch_command_parser().parse_args(options.split()))


def _work(rank, line, fault):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR=ADDRESSES[0], MASTER_PORT=PORT)
    network.UNREACHABLE_SECONDS = 2
    predict.CHUNK_SIZE = CHUNK_SIZE
    if fault is not None and fault.rank == rank:
        _arrange(fault)
    sys.exit(cli.main(line.split()))


def _arrange(fault):
    method = getattr(PromptModel, fault.method)
    calls = itertools.count(1)

    def with_fault(*arguments, **options):
        if next(calls) == fault.call:
            _FAULTS[fault.kind]()
        return method(*arguments, **options)

    setattr(PromptModel, fault.method, with_fault)


_FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    # With the link down, neither a reset nor anything else reaches the other host.
    "cut off": lambda: _ip(f"link set {LINK} down"),
    # The wait is longer than a host may be unreachable for.
    "slow": lambda: time.sleep(network.UNREACHABLE_SECONDS + 1.5),
}
