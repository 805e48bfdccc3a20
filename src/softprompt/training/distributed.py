"""What several processes, or one that can be signalled, have to agree on."""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn

from softprompt.errors import SoftpromptError

T = TypeVar("T")


def start_accelerator(log_with: Any, folder: str | None) -> Accelerator:
    # Unless told that it is on a CPU, accelerate leaves each process to train alone.
    try:
        return Accelerator(
            cpu=not torch.accelerator.is_available(), log_with=log_with, project_dir=folder
        )
    except ValueError as error:
        raise SoftpromptError(f"Can't set up accelerate: {error}") from error


def join_processes() -> PartialState:
    """The processes that were launched together, for work that needs no `Accelerator`."""
    processes = PartialState(cpu=not torch.accelerator.is_available())
    check_joined(processes)
    return processes


def check_joined(accelerator: Accelerator | PartialState) -> None:
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > accelerator.num_processes:
        raise SoftpromptError(
            f"{launched} processes were launched, but accelerate has not joined them. On a CPU, "
            "set ACCELERATE_USE_CPU=true, or create your Accelerator with cpu=True."
        )


def run_on_main(accelerator: Accelerator | PartialState, work: Callable[[], T]) -> T:
    """Do file work once, and give every process its result or its error."""
    outcome: list[Any] = [None]
    if accelerator.is_main_process:
        try:
            outcome = [work()]
        except SoftpromptError as error:
            outcome = [error]
    [result] = broadcast_object_list(outcome)
    if isinstance(result, SoftpromptError):
        raise result
    return result


def distributed_map(
    processes: PartialState, items: list[Any], work: Callable[[list[Any]], list[T]]
) -> list[T]:
    """Each process does its share, and gets every result in order, or the first error."""
    count = processes.num_processes
    outcome: list[T] | SoftpromptError
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = work(items[processes.process_index :: count])
        except SoftpromptError as error:
            outcome = error
    shares = gather_object([(outcome, [warning.message for warning in caught])])
    for share, messages in shares:
        if isinstance(share, SoftpromptError):
            raise share
        for message in messages:
            warnings.warn(message, stacklevel=2)
    return [shares[index % count][0][index // count] for index in range(len(items))]


def all_reduce_gradients(
    accelerator: Accelerator, parameters: Sequence[nn.Parameter], figures: Tensor
) -> Tensor:
    """Sum the prompts' gradients and a few figures over the processes, in one exchange."""
    for parameter in parameters:
        if parameter.grad is None:  # This process had none of the task's rows.
            parameter.grad = torch.zeros_like(parameter)
    if accelerator.num_processes == 1:
        return figures
    parts = [*(p.grad for p in parameters if p.grad is not None), figures]
    total = accelerator.reduce(torch.cat([part.flatten() for part in parts]), "sum")
    for part, summed in zip(parts, total.split([part.numel() for part in parts]), strict=True):
        part.copy_(summed.view_as(part))
    return figures


@contextmanager
def deferring_signals(enabled: bool) -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the step is saved. A second Ctrl-C acts at once."""
    caught: list[int] = []

    def note(number: int, spec: Any) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    enabled &= threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if enabled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
