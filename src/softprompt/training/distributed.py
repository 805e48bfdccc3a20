"""Work with the other processes that `accelerate launch` or `torchrun` started.

A lone process never touches accelerate's state. That state is global and can be set only once, so
setting it here would decide the device and the precision for the rest of the user's program.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import get_int_from_env, parse_flag_from_env
from torch import Tensor

from softprompt.errors import SoftpromptError, first_line
from softprompt.training import network

PEER_TIMEOUT = timedelta(minutes=10)
"""How long to wait for a process that is slow or stuck. One that has died is noticed at once, and
one whose machine is off the network after `network.UNREACHABLE_SECONDS`."""
_WORLD_SIZE_VARIABLES = ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]


class PeerLost(SoftpromptError):
    """Another process of the run has died, or can't be reached."""


@dataclass(frozen=True)
class Processes:
    """The processes that were launched together, and this one's place among them."""

    process_index: int = 0
    num_processes: int = 1
    device: torch.device | None = None
    """Where tensors must be for an exchange. A lone process has no such device."""

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    def shard[T](self, items: Sequence[T]) -> list[T]:
        """Return this process's part of the items."""
        return list(items[self.process_index :: self.num_processes])


def join_processes(
    device: torch.device | str | None = None, accelerator: Accelerator | None = None
) -> Processes:
    """Connect to the processes that were launched with this one, if there are any.

    Args:
        device: Where the model runs, by default on a GPU if there is one. On a CPU, the
            processes are joined over gloo and leave any GPU alone.
        accelerator: The user's own, which has joined them already.
    """
    launched = get_int_from_env(_WORLD_SIZE_VARIABLES, 1)
    if launched == 1 and not (dist.is_available() and dist.is_initialized()):
        return Processes()
    try:
        state = accelerator or _connect(device)
    except (ValueError, RuntimeError) as error:
        raise SoftpromptError(
            f"Can't join the {launched} processes that were launched: {first_line(error)}"
        ) from error
    if int(os.environ.get("WORLD_SIZE", 1)) > state.num_processes:
        raise SoftpromptError(
            f"{launched} processes were launched, but accelerate has not joined them. On a CPU, "
            "set ACCELERATE_USE_CPU=true, or create your Accelerator with cpu=True."
        )
    return Processes(state.process_index, state.num_processes, state.device)


def _connect(device: torch.device | str | None) -> PartialState:
    network.choose_gloo_interface()
    with network.keeping_alive():
        return PartialState(cpu=_runs_on_cpu(device), timeout=PEER_TIMEOUT)


def _runs_on_cpu(device: torch.device | str | None) -> bool:
    # `PartialState` doesn't read the variable, and unless it is told that it is on a CPU, it
    # leaves each process to work alone.
    if parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available():
        return True
    return str(device).startswith("cpu")


def run_on_main[T](processes: Processes, work: Callable[[], T]) -> T:
    """Do some work in the main process only, and give every process its result or its error."""
    if processes.num_processes == 1:
        return work()
    outcome: list[T | SoftpromptError | None] = [None]
    if processes.is_main_process:
        try:
            outcome = [work()]
        except SoftpromptError as error:
            outcome = [error]
    with _exchange():
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], SoftpromptError):
        raise outcome[0]
    return cast(T, outcome[0])


def all_gather[T](processes: Processes, value: T) -> list[T]:
    """Return every process's `value`, in the order of the processes."""
    values = [value] * processes.num_processes
    if processes.num_processes > 1:
        with _exchange():
            dist.all_gather_object(values, value)
    return values


def distributed_map[Item, T](
    processes: Processes, items: Sequence[Item], work: Callable[[list[Item]], list[T]]
) -> list[T]:
    """Let each process `work` on its shard, and give all of them every result, in order.

    A warning or a `SoftpromptError` from any process is raised in all of them.
    """
    if processes.num_processes == 1:
        return work(list(items))
    outcome: list[T] | SoftpromptError
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = work(processes.shard(items))
        except SoftpromptError as error:
            outcome = error
    shards = []
    for shard, messages in all_gather(processes, (outcome, [w.message for w in caught])):
        if isinstance(shard, SoftpromptError):
            raise shard
        for message in messages:
            warnings.warn(message, stacklevel=2)
        shards.append(shard)
    count = processes.num_processes
    return [shards[index % count][index // count] for index in range(len(items))]


def all_reduce_sum(processes: Processes, tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, in one exchange."""
    if processes.num_processes == 1:
        return
    # The copy is contiguous, as NCCL demands, even where a tensor isn't.
    flat = torch.cat([tensor.flatten() for tensor in tensors]).to(processes.device)
    with _exchange():
        dist.all_reduce(flat)
    sums = flat.split([tensor.numel() for tensor in tensors])
    for tensor, summed in zip(tensors, sums, strict=True):
        tensor.copy_(summed.view(tensor.shape))


def any_process(processes: Processes, condition: bool) -> bool:
    """Whether the condition holds in at least one process."""
    count = torch.tensor([float(condition)])
    all_reduce_sum(processes, [count])
    return count.item() > 0


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no class of its own for a closed connection.
        raise PeerLost(
            f"Lost contact with another process of this run ({_cause(error)}). "
            "See that process's own output, and then launch them all again."
        ) from error


def _cause(error: Exception) -> str:
    """The error's first sentence, without the place in gloo's source that it may begin with."""
    message = re.sub(r"^\[\S+:\d+\] ", "", first_line(error))
    return message.partition(". ")[0][:300]
