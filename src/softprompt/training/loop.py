"""The loop itself."""

import math
import signal
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm.auto import tqdm

from softprompt import engine
from softprompt.errors import SoftpromptError
from softprompt.model import Batch, PromptModel
from softprompt.training.checkpoint import Checkpoint, other_run
from softprompt.training.distributed import all_reduce_gradients, deferring_signals, run_on_main
from softprompt.training.history import History
from softprompt.training.task_state import Progress, TaskState


class Diverged(SoftpromptError):
    """A loss or gradient is no longer finite."""


@dataclass
class Run:
    model: PromptModel
    accelerator: Accelerator
    task_states: list[TaskState]
    settings: dict[str, Any]
    autocast: torch.dtype | None
    accumulation: int
    checkpoint: Path | None
    checkpoint_seconds: float
    progress: bool
    history: History = field(default_factory=History)

    def __post_init__(self) -> None:
        self.device = self.model.runner.device
        # Small gradients vanish in fp16 unless the loss is scaled up first.
        halves = torch.float16 in (self.autocast, self.model.backbone.dtype)
        self.scale = 2.0**10 if halves else 1.0
        self._began = time.monotonic()

    def train(self) -> None:
        self._resume()
        first = max(task_state.progress.step for task_state in self.task_states)
        steps = max(task_state.steps for task_state in self.task_states)
        quiet = not (self.progress and self.accelerator.is_main_process)
        saved = time.monotonic()
        with (
            tqdm(
                total=steps, initial=first, unit="step", disable=quiet, mininterval=_redraw()
            ) as bar,
            deferring_signals(self.checkpoint is not None) as caught,
        ):
            while active := [task_state for task_state in self.task_states if task_state.active]:
                began = time.monotonic()
                losses, interrupted = self._step(active, bool(caught))
                rate = sum(task_state.batch_size for task_state in active) / (
                    time.monotonic() - began
                )
                bar.set_postfix_str(
                    f"loss {sum(losses) / len(losses):.3f}, {rate:.1f} rows/s", False
                )
                bar.update()
                for task_state, loss in zip(active, losses, strict=True):
                    self._note(self.history.steps, task_state, "train", {"loss": loss})
                    if task_state.due:
                        self._validate(task_state)
                if interrupted or time.monotonic() - saved >= self.checkpoint_seconds:
                    self._save()
                    saved = time.monotonic()
                if interrupted:
                    self._say(f"Stopped, and saved to {self.checkpoint}. Run it again to resume.")
                    raise (
                        KeyboardInterrupt
                        if signal.SIGINT in caught
                        else SystemExit(128 + signal.SIGTERM)
                    )

    def _step(self, active: list[TaskState], signalled: bool) -> tuple[list[float], bool]:
        """Update each task from one batch; return the losses, and whether to stop."""
        owners, rows = [], []
        for index, task_state in enumerate(active):
            batch = task_state.next_batch()
            owners += [index] * len(batch)
            rows += [(task_state.name, example) for example in batch]
        own = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        parameters = [parameter for task_state in active for parameter in task_state.parameters]
        while True:
            self.model.prompts.zero_grad()
            sums = self._backward(rows[own], owners[own], active)
            sums[-1] = signalled
            *losses, signals = all_reduce_gradients(self.accelerator, parameters, sums).tolist()
            broken = [
                task_state
                for task_state, loss in zip(active, losses, strict=True)
                if not math.isfinite(loss + task_state.gradient_norm())
            ]
            if not broken:
                break
            if self.scale == 1:
                raise Diverged(_divergence(broken[0], "loss or gradient"))
            self.scale /= 2  # It may only have overflowed, so take the same step again.
        for task_state in active:
            task_state.update(self.scale)
        self.model.prompts.zero_grad()
        return losses, signals > 0

    def _backward(
        self, rows: list[Any], owners: list[int], active: list[TaskState]
    ) -> torch.Tensor:
        """Accumulate gradients a pass at a time, and return each task's share of its mean loss."""
        sums = torch.zeros(len(active) + 1, device=self.device)
        costs = [self.model.runner.num_tokens(example) for _, example in rows]
        budget = min(self.model.runner.max_batch_tokens, math.ceil(sum(costs) / self.accumulation))
        for part in engine.split(costs, budget):
            names, examples = zip(*rows[part], strict=True)
            with self._precision():
                shares = self.model(Batch(names, examples)).losses / active[0].batch_size
            if not shares.requires_grad:
                raise SoftpromptError(
                    f"No gradient reaches the prompt of {names[0]!r}. Its method's forward must "
                    "compute the tensors from its parameters, without detaching them."
                )
            (shares.sum() * self.scale).backward()
            sums.index_add_(0, torch.tensor(owners[part], device=self.device), shares.detach())
        return sums

    def _validate(self, task_state: TaskState) -> None:
        assert task_state.validation is not None
        with self._precision():
            verdict = task_state.validation.run(self.accelerator)
        if not math.isfinite(verdict.metrics["loss"]):
            raise Diverged(_divergence(task_state, "validation loss"))
        record = self._note(self.history.validations, task_state, "validation", verdict.metrics)
        if best := task_state.consider(verdict):
            self.history.best[task_state.name] = record
        figures = ", ".join(f"{name} {value:.4g}" for name, value in verdict.metrics.items())
        self._say(
            f"{task_state.name}, step {record['step']}: validation {figures}{' (best)' * best}"
        )

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def _note(
        self,
        records: list[dict[str, Any]],
        task_state: TaskState,
        split: str,
        figures: dict[str, float],
    ) -> dict[str, Any]:
        step, seconds = task_state.progress.step, time.monotonic() - self._began
        records.append({"task": task_state.name, "step": step, "seconds": seconds, **figures})
        self.accelerator.log(
            {f"{task_state.name}/{split}/{k}": v for k, v in figures.items()}, step=step
        )
        return records[-1]

    def _say(self, message: str) -> None:
        if self.progress and self.accelerator.is_main_process:
            tqdm.write(message, file=sys.stderr)

    def _save(self) -> None:
        if self.checkpoint is None or not self.accelerator.is_main_process:
            return
        state = {
            "progress": [asdict(task_state.progress) for task_state in self.task_states],
            "history": vars(self.history),
            "scale": self.scale,
        }
        tensors = {
            f"{index}/{name}": tensor
            for index, task_state in enumerate(self.task_states)
            for name, tensor in task_state.tensors().items()
        }
        Checkpoint(self.settings, state, tensors).write(self.checkpoint)

    def _resume(self) -> None:
        path = self.checkpoint
        saved = (
            run_on_main(self.accelerator, lambda: Checkpoint.read(path, self.settings))
            if path
            else None
        )
        if saved is None:
            return
        for index, task_state in enumerate(self.task_states):
            own = f"{index}/"
            tensors = {
                k.removeprefix(own): t for k, t in saved.tensors.items() if k.startswith(own)
            }
            if not task_state.began_like(tensors):
                raise other_run(path, [f"the start of {task_state.name!r}"])
            task_state.restore(tensors, Progress(**saved.state["progress"][index]))
        self.history, self.scale = History(**saved.state["history"]), saved.state["scale"]
        self._began -= self.history.steps[-1]["seconds"]
        self._say(f"Resuming after step {self.history.steps[-1]['step']}, from {path}.")


def _redraw() -> float:
    return 0.1 if sys.stderr.isatty() else 5.0  # A log keeps every redraw.


def _divergence(task_state: TaskState, what: str) -> str:
    step = task_state.progress.step
    cause = (
        f"The learning rate, {task_state.learning_rate:g}, may be too high, or the dtype too narrow."
        if step
        else "Nothing was learned yet, so the backbone overflows: load it in bfloat16 or float32."
    )
    return f"The {what} of {task_state.name!r} is not finite after {step} steps. {cause}"
