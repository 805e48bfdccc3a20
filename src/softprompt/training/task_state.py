"""One task's share of a run: its data, optimiser, schedule and best step."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from softprompt.encoders import PromptEncoder
from softprompt.encoders.reparameterization import Reparameterized
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks import Example
from softprompt.training.sampler import Sampler
from softprompt.training.validation import EvalResult, Validation
from softprompt.training.whitened import Whitened

WARM_UP_STEPS = 10
BETAS = (0.8, 0.95)
"""Runs are short, and learn faster with a shorter memory than Adam usually has."""


@dataclass
class Progress:
    """The part of a learner's state that isn't tensors."""

    step: int = 0
    best_rank: list[float] | None = None
    only_label: Any = None
    setbacks: int = 0
    stopped: bool = False


@dataclass
class TaskState:
    name: str
    encoder: PromptEncoder
    sampler: Sampler
    validation: Validation | None
    steps: int
    batch_size: int
    learning_rate: float
    validate_every: int
    patience: int | None
    progress: Progress = field(default_factory=Progress)
    best: dict[str, Tensor] = field(default_factory=dict)
    """The best validated state."""
    sound: dict[str, Tensor] = field(default_factory=dict)
    """The last state that gave a finite loss."""
    _examples: Iterator[Example] | None = None

    def __post_init__(self) -> None:
        self.parameters = [p for p in self.encoder.parameters() if p.requires_grad]
        tokens = list(self.encoder.token_parameters())
        if not all(isinstance(p, nn.Parameter) and p.ndim in (2, 5) for p in tokens):
            raise SoftpromptError(
                f"{self.encoder.method}.token_parameters must return parameters that are shaped "
                f"as embeddings or as a prefix, but returned {short_repr(tokens)}."
            )
        tokens = [p for p in tokens if p.requires_grad]
        others = [p for p in self.parameters if all(p is not token for token in tokens)]
        self.optimizers: dict[str, torch.optim.Optimizer] = {}
        if tokens:
            self.optimizers["whitened"] = Whitened(tokens, self.learning_rate)
        if others:
            # The usual epsilon would blow a gradient's rounding error up into a step.
            self.optimizers["adam"] = torch.optim.Adam(others, betas=BETAS, eps=1e-6, fused=True)
        self.sound = self.snapshot()

    @property
    def active(self) -> bool:
        return self.progress.step < self.steps and not self.progress.stopped

    @property
    def due(self) -> bool:
        step = self.progress.step
        # A validation just before the last would tell little.
        early = step % self.validate_every == 0 and self.steps - step >= self.validate_every / 2
        return self.validation is not None and (early or step == self.steps)

    def next_batch(self) -> list[Example]:
        if self._examples is None:
            self._examples = self.sampler.examples(skip=self.progress.step * self.batch_size)
        return list(islice(self._examples, self.batch_size))

    def gradient_norm(self) -> float:
        return torch.nn.utils.get_total_norm(self._gradients()).item()

    def update(self, loss_scale: float) -> None:
        """Take a step. The rate warms up, holds, and falls to zero over the second half."""
        for gradient in self._gradients():
            gradient /= loss_scale
        self.sound = self.snapshot()
        step = self.progress.step
        warm_up = min(WARM_UP_STEPS, math.ceil(self.steps / 10))
        factor = min((step + 1) / warm_up, 1, 2 * (self.steps - step) / self.steps)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = self.learning_rate * factor
            optimizer.step()
        self.progress.step += 1

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def consider(self, verdict: EvalResult) -> bool:
        """Keep this step if it is the best so far, and say whether it was."""
        progress = self.progress
        if progress.best_rank is None or verdict.rank > progress.best_rank:
            progress.best_rank, progress.only_label = verdict.rank, verdict.only_label
            progress.setbacks = 0
            self.best = self.snapshot()
            return True
        progress.setbacks += 1
        progress.stopped = self.patience is not None and progress.setbacks >= self.patience
        return False

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.encoder.state_dict().items()}

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint needs beside `progress`."""
        parts = {"now": self.snapshot(), "best": self.best}
        for kind, optimizer in self.optimizers.items():
            parts |= {f"{kind}.{n}": state for n, state in optimizer.state_dict()["state"].items()}
        return {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()}

    def began_like(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether a checkpoint's prompt had this start, which repeats only up to rounding."""
        return all(
            module.origin.cpu().dist(tensors[f"now/{name}.origin"])
            <= 0.05 * module.origin.norm().item()
            for name, module in self.encoder.named_modules()
            if isinstance(module, Reparameterized)
        )

    def restore(self, tensors: Mapping[str, Tensor], progress: Progress) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        self.progress = progress
        self.sound, self.best = parts.pop("now"), parts.pop("best", {})
        self.encoder.load_state_dict(self.sound)
        for kind, optimizer in self.optimizers.items():
            own = {int(k.split(".")[1]): state for k, state in parts.items() if k.startswith(kind)}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": own})
