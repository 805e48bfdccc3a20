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
from softprompt.processes import add_up, deferring_signals, on_main
from softprompt.training.checkpoint import Checkpoint, other_run
from softprompt.training.history import History
from softprompt.training.learner import Learner, Progress


class Diverged(SoftpromptError):
    """A loss or gradient is no longer finite."""


@dataclass
class Run:
    model: PromptModel
    accelerator: Accelerator
    learners: list[Learner]
    settings: dict[str, Any]
    autocast: torch.dtype | None
    accumulation: int
    checkpoint: Path | None
    checkpoint_seconds: float
    progress: bool
    history: History = field(default_factory=History)

    def __post_init__(self) -> None:
        self.device = self.model.engine.device
        # Small gradients vanish in fp16 unless the loss is scaled up first.
        halves = torch.float16 in (self.autocast, self.model.backbone.dtype)
        self.scale = 2.0**10 if halves else 1.0
        self._began = time.monotonic()

    def train(self) -> None:
        self._resume()
        first = max(learner.progress.step for learner in self.learners)
        steps = max(learner.steps for learner in self.learners)
        quiet = not (self.progress and self.accelerator.is_main_process)
        saved = time.monotonic()
        with (
            tqdm(
                total=steps, initial=first, unit="step", disable=quiet, mininterval=_redraw()
            ) as bar,
            deferring_signals(self.checkpoint is not None) as caught,
        ):
            while active := [learner for learner in self.learners if learner.active]:
                began = time.monotonic()
                losses, interrupted = self._step(active, bool(caught))
                rate = sum(learner.batch_size for learner in active) / (time.monotonic() - began)
                bar.set_postfix_str(
                    f"loss {sum(losses) / len(losses):.3f}, {rate:.1f} rows/s", False
                )
                bar.update()
                for learner, loss in zip(active, losses, strict=True):
                    self._note(self.history.steps, learner, "train", {"loss": loss})
                    if learner.due:
                        self._validate(learner)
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

    def _step(self, active: list[Learner], signalled: bool) -> tuple[list[float], bool]:
        """Update each task from one batch; return the losses, and whether to stop."""
        owners, rows = [], []
        for index, learner in enumerate(active):
            batch = learner.next_batch()
            owners += [index] * len(batch)
            rows += [(learner.name, example) for example in batch]
        own = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        parameters = [parameter for learner in active for parameter in learner.parameters]
        while True:
            self.model.prompts.zero_grad()
            sums = self._backward(rows[own], owners[own], active)
            sums[-1] = signalled
            *losses, signals = add_up(self.accelerator, parameters, sums).tolist()
            broken = [
                learner
                for learner, loss in zip(active, losses, strict=True)
                if not math.isfinite(loss + learner.gradient_norm())
            ]
            if not broken:
                break
            if self.scale == 1:
                raise Diverged(_divergence(broken[0], "loss or gradient"))
            self.scale /= 2  # It may only have overflowed, so take the same step again.
        for learner in active:
            learner.update(self.scale)
        self.model.prompts.zero_grad()
        return losses, signals > 0

    def _backward(self, rows: list[Any], owners: list[int], active: list[Learner]) -> torch.Tensor:
        """Accumulate gradients a pass at a time, and return each task's share of its mean loss."""
        sums = torch.zeros(len(active) + 1, device=self.device)
        costs = [self.model.engine.cost(example) for _, example in rows]
        budget = min(self.model.engine.pass_tokens, math.ceil(sum(costs) / self.accumulation))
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

    def _validate(self, learner: Learner) -> None:
        assert learner.validation is not None
        with self._precision():
            verdict = learner.validation.run(self.accelerator)
        if not math.isfinite(verdict.figures["loss"]):
            raise Diverged(_divergence(learner, "validation loss"))
        record = self._note(self.history.validations, learner, "validation", verdict.figures)
        if best := learner.consider(verdict):
            self.history.best[learner.name] = record
        figures = ", ".join(f"{name} {value:.4g}" for name, value in verdict.figures.items())
        self._say(f"{learner.name}, step {record['step']}: validation {figures}{' (best)' * best}")

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def _note(
        self, records: list[dict[str, Any]], learner: Learner, split: str, figures: dict[str, float]
    ) -> dict[str, Any]:
        step, seconds = learner.progress.step, time.monotonic() - self._began
        records.append({"task": learner.name, "step": step, "seconds": seconds, **figures})
        self.accelerator.log(
            {f"{learner.name}/{split}/{k}": v for k, v in figures.items()}, step=step
        )
        return records[-1]

    def _say(self, message: str) -> None:
        if self.progress and self.accelerator.is_main_process:
            tqdm.write(message, file=sys.stderr)

    def _save(self) -> None:
        if self.checkpoint is None or not self.accelerator.is_main_process:
            return
        state = {
            "progress": [asdict(learner.progress) for learner in self.learners],
            "history": vars(self.history),
            "scale": self.scale,
        }
        tensors = {
            f"{index}/{name}": tensor
            for index, learner in enumerate(self.learners)
            for name, tensor in learner.tensors().items()
        }
        Checkpoint(self.settings, state, tensors).write(self.checkpoint)

    def _resume(self) -> None:
        path = self.checkpoint
        saved = (
            on_main(self.accelerator, lambda: Checkpoint.read(path, self.settings))
            if path
            else None
        )
        if saved is None:
            return
        for index, learner in enumerate(self.learners):
            own = f"{index}/"
            tensors = {
                k.removeprefix(own): t for k, t in saved.tensors.items() if k.startswith(own)
            }
            if not learner.began_like(tensors):
                raise other_run(path, [f"the start of {learner.name!r}"])
            learner.restore(tensors, Progress(**saved.state["progress"][index]))
        self.history, self.scale = History(**saved.state["history"]), saved.state["scale"]
        self._began -= self.history.steps[-1]["seconds"]
        self._say(f"Resuming after step {self.history.steps[-1]['step']}, from {path}.")


def _redraw() -> float:
    return 0.1 if sys.stderr.isatty() else 5.0  # A log keeps every redraw.


def _divergence(learner: Learner, what: str) -> str:
    step = learner.progress.step
    cause = (
        f"The learning rate, {learner.learning_rate:g}, may be too high, or the dtype too narrow."
        if step
        else "Nothing was learned yet, so the backbone overflows: load it in bfloat16 or float32."
    )
    return f"The {what} of {learner.name!r} is not finite after {step} steps. {cause}"
