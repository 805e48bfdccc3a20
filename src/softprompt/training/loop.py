"""The training loop. `TrainingLoop.run` is all of it, from top to bottom."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from softprompt import engine
from softprompt.batch import Batch
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.tasks import Example
from softprompt.training.checkpoint import Checkpoint, RunConfig
from softprompt.training.distributed import PeerLost, Processes, all_reduce_sum, any_process
from softprompt.training.logger import Logger
from softprompt.training.sampler import RowExamples
from softprompt.training.signals import deferred_signals, interruption
from softprompt.training.task_state import TaskState


class Diverged(SoftpromptError):
    """A loss or a gradient is no longer finite."""


class _LossTerm(NamedTuple):
    """One example of a row, whose loss is the mean of its examples'."""

    task: str
    example: Example
    examples_in_row: int


@dataclass
class TrainingLoop:
    """Trains the tasks in `states` until each has taken its steps or run out of patience.

    Other threads may be using the model, so the loop changes nothing but its own tasks' encoders.
    """

    model: PromptModel
    states: list[TaskState]
    processes: Processes
    logger: Logger
    config: RunConfig
    autocast_dtype: torch.dtype | None
    loss_scale: float
    accumulation: int
    gradient_checkpointing: bool
    checkpoint_path: Path | None
    checkpoint_seconds: float

    def run(self) -> None:
        last_saved = time.monotonic()
        with (
            self.logger.progress_bar(self.states),
            deferred_signals(enabled=self.checkpoint_path is not None) as signals,
            engine.deterministic(self.model.device),
            torch.enable_grad(),
        ):
            try:
                while True:
                    for state in self.states:
                        if state.needs_validation:
                            self._validate(state)

                    if any_process(self.processes, bool(signals)):
                        self._save_before_stopping()
                        raise interruption(signals)
                    if time.monotonic() - last_saved >= self.checkpoint_seconds:
                        self._save_checkpoint()
                        last_saved = time.monotonic()

                    active = [state for state in self.states if state.is_active]
                    if not active:
                        return
                    self._train_step(active)
            except PeerLost:
                self._save_before_stopping()  # No prompt changes until its exchange is complete.
                raise

    def check_not_replaced(self) -> None:
        """Refuse to go on if a name no longer stands for the task that is being trained."""
        for state in self.states:
            name = state.name
            if name not in self.model.tasks or self.model.bound_task(name) is not state.bound_task:
                self._save_before_stopping()
                raise SoftpromptError(
                    f"The task {name!r} was replaced or removed while it was being trained. "
                    "Leave it in the model until fit has returned."
                )

    def autocast(self) -> torch.autocast:
        """The run's mixed precision."""
        enabled = self.autocast_dtype is not None
        return torch.autocast(self.model.device.type, self.autocast_dtype, enabled=enabled)

    def _train_step(self, states: list[TaskState]) -> None:
        """Update each task's prompt from one batch of its rows."""
        start_time = time.perf_counter()
        rows = [(state, examples) for state in states for examples in state.next_batch()]
        while True:
            losses = self._compute_gradients(states, self.processes.shard(rows))
            overflowed = [
                state
                for state, loss in zip(states, losses, strict=True)
                if not math.isfinite(loss + _gradient_norm(state))
            ]
            if not overflowed:
                break
            if self.loss_scale == 1:
                raise _diverged(overflowed[0], "loss or gradient")
            self.loss_scale /= 2  # The scale may be to blame, so try the same batch again.

        for state, loss in zip(states, losses, strict=True):
            state.take_step(loss, self.loss_scale)
        self.logger.log_step(states, losses, time.perf_counter() - start_time)

    def _compute_gradients(
        self, states: list[TaskState], rows: list[tuple[TaskState, RowExamples]]
    ) -> list[float]:
        """Leave each prompt with its gradient over all processes, and return each task's loss."""
        self.check_not_replaced()
        for state in states:
            state.optimizer.zero_grad()
        with torch.no_grad():
            prompts = {state.name: state.bound_task.prompt() for state in states}
        # A long row's windows may not fit in one pass, so passes are made of examples.
        terms = []
        for state, examples in rows:
            terms += [_LossTerm(state.name, example, len(examples)) for example in examples]
        inputs = [engine.ModelInput(prompts[term.task], term.example) for term in terms]
        order = engine.sharing_order(self.model.runner, inputs)
        terms = [terms[index] for index in order]
        inputs = [inputs[index] for index in order]

        losses = torch.zeros(len(states), device=self.model.device)  # [tasks]
        for micro_batch in engine.split_rows(self.model.runner, inputs, self.accumulation):
            losses += self._backward(states, terms[micro_batch])

        gradients = [gradient for state in states for gradient in state.optimizer.gradients()]
        all_reduce_sum(self.processes, [*gradients, losses])
        return losses.tolist()

    def _backward(self, states: list[TaskState], terms: list[_LossTerm]) -> Tensor:
        """Run one pass forward and back. Return `[tasks]`: its part of each task's mean loss."""
        names = [term.task for term in terms]
        batch = Batch(names, [(term.example,) for term in terms])
        with self.autocast():
            output = self.model(batch, gradient_checkpointing=self.gradient_checkpointing)
        self.check_not_replaced()
        divisors = [term.examples_in_row * states[0].batch_size for term in terms]
        losses = output.losses / output.losses.new_tensor(divisors)  # [examples]
        if not losses.requires_grad:
            raise SoftpromptError(
                f"No gradient reaches the prompt of {names[0]!r}. Its method's forward must "
                "compute the tensors from its parameters, without detaching them."
            )
        (losses.sum() * self.loss_scale).backward()

        # Unlike `index_add`, a sum is deterministic.
        in_task = [[name == state.name for name in names] for state in states]  # [tasks, examples]
        return losses.detach().where(to_device(in_task, losses.device), 0).sum(1)

    def _validate(self, state: TaskState) -> None:
        assert state.validation is not None
        with state.as_given():
            with self.autocast(), state.rounded():
                result = state.validation.run(self.processes)
            if not math.isfinite(result.metrics["loss"]):
                raise _diverged(state, "validation loss")
            is_best = state.record_validation(result)
        self.logger.log_validation(state, result.metrics, is_best)

    def _save_checkpoint(self) -> bool:
        """Write the checkpoint if there is anything to keep, and say whether this process did."""
        history = self.logger.history
        if self.checkpoint_path is None or not history.steps or not self.processes.is_main_process:
            return False
        progress = [state.progress for state in self.states]
        tensors = [state.state_dict() for state in self.states]
        path = self.checkpoint_path
        Checkpoint(path, self.config, history, self.loss_scale, progress, tensors).write()
        return True

    def _save_before_stopping(self) -> None:
        if self._save_checkpoint():
            self.logger.say(
                f"Stopped, and saved to {self.checkpoint_path}. Run it again to resume."
            )


def _gradient_norm(state: TaskState) -> float:
    return torch.nn.utils.get_total_norm(state.optimizer.gradients()).item()


def _diverged(state: TaskState, quantity: str) -> Diverged:
    step = state.progress.step
    if step == 0:
        cause = "Nothing was learned yet, so the backbone overflows: load it in bfloat16 or float32"
    else:
        cause = (
            f"The learning rate, {state.learning_rate:g}, may be too high, or the dtype too narrow"
        )
    return Diverged(f"The {quantity} of {state.name!r} is not finite after {step} steps. {cause}.")
