"""One task's part of a run: its data, its optimiser and its best step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from softprompt.bound_task import BoundTask
from softprompt.encoders import PromptEncoder
from softprompt.encoders.reparameterization import Reparameterized
from softprompt.files import rounding
from softprompt.tasks import Label
from softprompt.training import few_shot
from softprompt.training.label_start import refit_label_vectors
from softprompt.training.optimizer import PromptOptimizer
from softprompt.training.sampler import RowExamples, Sampler
from softprompt.training.validation import BestStep, EvalResult, Validation

START_TOLERANCE = 0.05
"""A prefix's start is computed by the backbone, so it repeats only up to rounding."""


@dataclass
class Progress:
    """The part of a task's state that a checkpoint holds as JSON.

    Attributes:
        step: How many steps have been taken.
        validated_step: The last step that was validated.
        best_rank: The rank of the best step.
        only_label: The label that the best step predicted for every row, if it did so.
        best_trained_rank: The rank of the best step after step 0.
        validations_without_gain: How many validations in a row have not beaten that.
    """

    step: int = 0
    validated_step: int | None = None
    best_rank: list[float] | None = None
    only_label: Label | None = None
    best_trained_rank: list[float] | None = None
    validations_without_gain: int = 0


@dataclass
class TaskState:
    """Tasks share a run's forward passes and nothing else, so each learns what it would alone."""

    name: str
    bound_task: BoundTask
    encoder: PromptEncoder
    sampler: Sampler
    validation: Validation | None
    steps: int
    batch_size: int
    learning_rate: float
    validate_every: int
    patience: int | None
    bits: int
    calibrates: bool
    given_weights: dict[str, Tensor]
    progress: Progress = field(default_factory=Progress)
    best: BestStep = field(default_factory=BestStep)

    def __post_init__(self) -> None:
        self._is_few_shot = self.sampler.is_few_shot
        whiten = not (self._is_few_shot and few_shot.uses_adam(self.bound_task.runner.kind))
        self.optimizer = PromptOptimizer(self.encoder, self.learning_rate, self.steps, whiten)
        self.last_finite_weights = self.copy_weights()
        self._start_is_untrained = self.bound_task.is_untrained
        self._start_rounding = rounding.get_rounding(self.encoder)
        self._examples: Iterator[RowExamples] | None = None

    @property
    def is_active(self) -> bool:
        """Whether it has steps left to take."""
        if self.patience is not None and self.progress.validations_without_gain >= self.patience:
            return False
        return self.progress.step < self.steps

    @property
    def fits_labels(self) -> bool:
        """Whether `start_label_vectors` fits the task's label vectors."""
        head = self.encoder.label_head
        return head is not None and head.bias is not None

    @property
    def needs_validation(self) -> bool:
        step = self.progress.step
        if self.validation is None or step == self.progress.validated_step:
            return False
        if step in (0, self.steps):
            return True
        # A validation just before the last would tell little.
        return step % self.validate_every == 0 and self.steps - step >= self.validate_every / 2

    def next_batch(self) -> list[RowExamples]:
        if self._examples is None:
            self._examples = self.sampler.examples(skip=self.progress.step * self.batch_size)
        return list(islice(self._examples, self.batch_size))

    def take_step(self, loss: float, loss_scale: float) -> None:
        """Update the prompt from its gradients, which have been found to be finite."""
        self.last_finite_weights = self.copy_weights()
        rate_factor = 1.0
        if self._is_few_shot:
            rate_factor = few_shot.rate_factor(self.bound_task.runner.kind, loss)
        self.optimizer.step(self.progress.step, loss_scale, rate_factor)
        self.progress.step += 1
        if self._is_few_shot and self.progress.step == self.steps:
            refit_label_vectors(self.bound_task, self.sampler.all_examples)

    def keeps_start(self, step: int) -> bool:
        """Whether this step is a prompt that the run was given, and so must not be altered."""
        return step == 0 and not self._start_is_untrained

    def round_prompt(self, step: int) -> None:
        """Make the prompt, whose weights are those of `step`, what a file would hold."""
        if self.keeps_start(step):
            rounding.set_rounding(self.encoder, self._start_rounding)
        else:
            rounding.round_prompt(self.bound_task, self.bits)

    @contextmanager
    def as_given(self) -> Iterator[None]:
        """At step 0, be the prompt that the run was given, though training has another start.

        Label vectors that were fitted to the training start stay with it.
        """
        if self.progress.step > 0 or self.fits_labels:
            yield
            return
        training_start = self.copy_weights()
        self.encoder.load_state_dict(self.given_weights)
        try:
            yield
        finally:
            self.encoder.load_state_dict(training_start)

    @contextmanager
    def rounded(self) -> Iterator[None]:
        """Round the current step's prompt for a while. Training goes on from the exact one."""
        self.round_prompt(self.progress.step)
        try:
            yield
        finally:
            rounding.set_rounding(self.encoder, self._start_rounding)

    def record_validation(self, result: EvalResult) -> bool:
        """Keep this step if it is the best so far, and say whether it is."""
        progress = self.progress
        progress.validated_step = progress.step
        # Patience ignores the start, since a prompt may dip below a good one before it passes it.
        if progress.step > 0:
            if progress.best_trained_rank is None or result.rank > progress.best_trained_rank:
                progress.best_trained_rank = result.rank
                progress.validations_without_gain = 0
            else:
                progress.validations_without_gain += 1

        is_best = self.best.update(result, self.encoder)
        if is_best:
            progress.best_rank = result.rank
            progress.only_label = result.only_label
        return is_best

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.encoder.state_dict().items()}

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint holds beside `progress`, as `{"part/name": tensor}`."""
        parts = {"now": self.copy_weights(), "best": self.best.weights}
        return flatten(parts | self.optimizer.state_dict())

    def load_state_dict(self, tensors: Mapping[str, Tensor], progress: Progress) -> None:
        parts = unflatten(tensors)
        self.progress = progress
        self.best = BestStep(progress.best_rank, parts.pop("best", {}))
        self.last_finite_weights = parts.pop("now")
        self.encoder.load_state_dict(self.last_finite_weights)
        self.optimizer.load_state_dict(parts)

    def has_same_start(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether the prompt in a checkpoint's `state_dict` began where this one does."""
        for name, module in self.encoder.named_modules():
            if isinstance(module, Reparameterized):
                origin = module.origin.cpu()
                if origin.dist(tensors[f"now/{name}.origin"]) > START_TOLERANCE * origin.norm():
                    return False
        return True


def flatten(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Turn `{part: {name: tensor}}` into `{"part/name": tensor}`, which safetensors can hold."""
    return {f"{part}/{name}": t for part, tensors in parts.items() for name, t in tensors.items()}


def unflatten(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Undo `flatten`."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = tensor
    return parts
