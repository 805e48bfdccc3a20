"""Make a model ready for a run, and put back afterwards what was changed."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from softprompt.encoders import SavedPrompt
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.training.checkpoint import Checkpoint, RunConfig
from softprompt.training.distributed import Processes, all_gather, run_on_main
from softprompt.training.task_state import TaskState

_LOCK = threading.Lock()
_CLAIMED: set[Hashable] = set()


@contextmanager
def training_mode(model: PromptModel, names: Sequence[str], processes: Processes) -> Iterator[None]:
    """Claim the tasks' encoders for one run, and turn their dropout on. Other tasks are left be."""
    with ExitStack() as cleanup:
        if processes.num_processes > 1:
            # Two threads' exchanges would reach the other processes in any order.
            refusal = (
                "Another thread is training in these processes. Give one Trainer all the tasks."
            )
            cleanup.enter_context(_claim(Processes, refusal))
            # A model on the CPU was put there on purpose, and so was one with a device map.
            if model.device.type != "cpu" and not getattr(model.backbone, "hf_device_map", None):
                model.to(processes.device)
        for name in names:
            encoder = model.encoder(name)
            refusal = f"Another Trainer is training {name!r}. Wait until its fit has returned."
            cleanup.enter_context(_claim(encoder, refusal))
            cleanup.callback(encoder.train, encoder.training)
            cleanup.callback(encoder.zero_grad)
            encoder.train()
        yield


@contextmanager
def rendering_as_saved(model: PromptModel, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Let the tasks of an interrupted run write their text as they did when it began.

    The run may be from an earlier release, or its chat template may print an earlier day's date.
    If the block fails, so that the run isn't resumed after all, the tasks are put back.
    """
    saved_tasks = checkpoint.config.tasks if checkpoint else {}
    with ExitStack() as undo:
        for name, saved in saved_tasks.items():
            task = model.tasks.get(name)
            if task is None or task.to_dict() == saved.to_dict():  # `==` ignores a chat's date.
                continue
            if task.rendered_like(saved) == saved:
                encoder = model.encoder(name)
                model.add_task(name, saved, encoder, replace=True)
                undo.callback(model.add_task, name, task, encoder, replace=True)
                encoder.train()  # `add_task` has set it to the model's mode.
        yield
        undo.pop_all()


@contextmanager
def label_vectors_as_saved(model: PromptModel, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Let a run that began in format 1 from another task's prompt have the start that it had.

    That prompt's label vectors were then always dropped. If the block fails, so that the run
    isn't resumed after all, the encoders are put back.
    """
    with ExitStack() as undo:
        if checkpoint is not None and checkpoint.config.began_in_format_1:
            for name in checkpoint.config.tasks.keys() & model.tasks.keys():
                task, encoder = model.get_task(name), model.bound_task(name).encoder
                if encoder is None or not encoder.learned_labels():
                    continue
                with torch.no_grad():
                    start = encoder().without_labels()
                if start.digest() == checkpoint.config.starting_prompt(name):
                    model.add_task(name, task, SavedPrompt(start, encoder.method), replace=True)
                    undo.callback(model.add_task, name, task, encoder, replace=True)
        yield
        undo.pop_all()


def synchronize(processes: Processes, config: RunConfig, states: list[TaskState]) -> None:
    """Check that every process was given the same run, and start them all from the same prompts."""
    if processes.num_processes == 1:
        return
    main_config, *others = all_gather(processes, RunConfig(config.settings, {}, config.backbone))
    for index, other in enumerate(others, 1):
        if changed := main_config.differences(other):
            raise SoftpromptError(
                f"Process {index} differs from process 0 in: {', '.join(changed)}. "
                "Give every machine the same command, model and data."
            )
    for state in states:
        weights = {name: tensor.cpu() for name, tensor in state.encoder.state_dict().items()}
        state.encoder.load_state_dict(run_on_main(processes, weights.copy))
        given_weights = {name: tensor.cpu() for name, tensor in state.given_weights.items()}
        state.given_weights = run_on_main(processes, given_weights.copy)


@contextmanager
def _claim(resource: Hashable, refusal: str) -> Iterator[None]:
    """Have the sole use of something until the block ends, or fail at once with `refusal`."""
    with _LOCK:
        if resource in _CLAIMED:
            raise SoftpromptError(refusal)
        _CLAIMED.add(resource)
    try:
        yield
    finally:
        with _LOCK:
            _CLAIMED.remove(resource)
