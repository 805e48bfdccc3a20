"""`Trainer`: check a run's options and data, choose what was left open, and keep the result."""

import math
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast

from softprompt.errors import SoftpromptError, SoftpromptWarning, brief, listing, require_count
from softprompt.files.prompt_file import check_prompt_output
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.processes import check_joined, on_main, start_accelerator
from softprompt.tasks import Notes
from softprompt.training.feeds import Feed
from softprompt.training.history import History
from softprompt.training.learner import Learner
from softprompt.training.run import Diverged, Run
from softprompt.training.validation import Validation

_PRECISIONS = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Trainer:
    """Train the prompts of one task or several, in one process or many.

    Attributes:
        tasks: A task's name, or several. Each step takes a batch from each.
        steps: By default three passes over a task's data, kept between 100 and 1,000 steps.
        batch_size: Rows per task and step, over all processes together.
        seed: Fixes the order of the rows.
        output: The prompt file to write or, for several tasks, a folder. Until the run ends, a
            checkpoint lies beside it. Without it nothing is written.
        learning_rate: By default the method's own.
        metrics: What to measure on the validation data. The first picks the best step.
        validate_every: By default as often as keeps validation to a fifth of the time.
        patience: Stop a task after this many validations with no new best; None never stops.
        accumulation: Split each batch into at least this many passes, to save memory.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        mixed_precision: `"no"`, `"bf16"` or `"fp16"`; by default as accelerate was launched.
        checkpoint_seconds: The time between checkpoints.
        log_with: accelerate's trackers, such as `"tensorboard"`, which write to `log_dir`.
        accelerator: Your own, if you have one.
    """

    model: PromptModel
    tasks: str | Sequence[str]
    steps: int | None = None
    batch_size: int = 16
    seed: int = 0
    output: str | os.PathLike[str] | None = None
    _: KW_ONLY
    learning_rate: float | None = None
    metrics: Metric | None = None
    validate_every: int | None = None
    patience: int | None = 5
    accumulation: int = 1
    gradient_checkpointing: bool = False
    mixed_precision: str | None = None
    checkpoint_seconds: float = 30.0
    log_with: Any = None
    log_dir: str = "runs"
    progress: bool = True
    accelerator: Accelerator | None = None

    def __post_init__(self) -> None:
        names = [self.tasks] if isinstance(self.tasks, str) else self.tasks
        self._names = list(dict.fromkeys(names))
        if not isinstance(self.model, PromptModel) or not self._names:
            raise SoftpromptError(
                "Expected Trainer(model, tasks), with a PromptModel and a task's name."
            )
        for name in self._names:
            self.model.encoder(name)
            self.model.binding(name).prompt()  # An ensemble refuses.
        self.seed = require_count("seed", self.seed, 0, 2**63)
        self.batch_size = require_count("batch_size", self.batch_size, most=10**6)
        require_count("accumulation", self.accumulation)
        for option in ("steps", "validate_every", "patience"):
            if getattr(self, option) is not None:
                setattr(self, option, require_count(option, getattr(self, option)))
        if not isinstance(self.checkpoint_seconds, Real):
            raise SoftpromptError(
                f"checkpoint_seconds must be a number, but is {brief(self.checkpoint_seconds)}. "
                "With math.inf, only an interruption is saved."
            )
        if isinstance(self.metrics, Mapping) and (odd := self.metrics.keys() - {*self._names}):
            raise SoftpromptError(
                f"metrics names {listing(odd)}, but the tasks are {listing(self._names)}."
            )
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
            raise SoftpromptError(f"learning_rate must be a number above 0, but is {brief(rate)}.")

    def fit(self, train: Any, validation: Any = None) -> History:
        """Train, leaving each task's best step in the model. Several tasks take `{name: data}`."""
        accelerator = self.accelerator or start_accelerator(self.log_with, self._log_folder())
        check_joined(accelerator)
        placed = getattr(self.model.backbone, "hf_device_map", None)
        if accelerator.num_processes > 1 and not placed:
            self.model.to(accelerator.device)
        outputs, checkpoint = self._outputs()
        train, validation = (
            self._by_task(train, "training"),
            self._by_task(validation, "validation"),
        )
        given = [*train.values(), *validation.values()]
        inputs = [Path(data) for data in given if isinstance(data, str | os.PathLike)]
        for path in outputs.values():
            on_main(accelerator, partial(check_prompt_output, path, inputs))
        run = self._prepare(accelerator, train, validation, checkpoint)

        backbone, was_training = self.model.engine, self.model.training
        if self.log_with:
            on_main(accelerator, lambda: _start_trackers(accelerator, self.log_with))
        try:
            backbone.checkpointing = self.gradient_checkpointing
            self.model.train()
            with torch.enable_grad():
                run.train()
        except Diverged as error:
            raise SoftpromptError(f"{error} {self._rescue(run, outputs)}") from None
        finally:
            backbone.checkpointing = False
            self.model.train(was_training)
            for tracker in accelerator.trackers if self.log_with else ():
                tracker.finish()

        for learner in run.learners:
            if learner.best:
                learner.encoder.load_state_dict(learner.best)
            self._record(learner, run.history)
        on_main(accelerator, lambda: self._save(outputs, checkpoint))
        for learner in run.learners:
            self._warn_if_stuck(learner, accelerator)
        return run.history

    def _log_folder(self) -> str:
        """One for each run, or TensorBoard would draw them all as one curve."""
        return str(Path(self.log_dir) / datetime.now().strftime("%Y-%m-%d_%H-%M-%S.%f")[:-3])

    def _outputs(self) -> tuple[dict[str, Path], Path | None]:
        """Each task's prompt file, and the checkpoint."""
        if self.output is None:
            return {}, None
        output = Path(self.output)
        folder = os.fspath(self.output).endswith(os.sep)
        if len(self._names) == 1 and not folder and (isinstance(self.tasks, str) or output.suffix):
            return {self._names[0]: output}, Path(f"{output}.checkpoint")
        if unfit := [name for name in self._names if Path(name).name != name]:
            raise SoftpromptError(
                f"The task {unfit[0]!r} can't name a file in {output}. Rename it."
            )
        return {n: output / f"{n}.safetensors" for n in self._names}, output / "training.checkpoint"

    def _prepare(
        self, accelerator: Accelerator, train: Any, validation: Any, checkpoint: Path | None
    ) -> Run:
        precision = self.mixed_precision or accelerator.mixed_precision
        if precision not in _PRECISIONS:
            raise SoftpromptError(
                f"mixed_precision must be 'no', 'bf16' or 'fp16', but is {precision!r}."
            )
        if {_PRECISIONS[precision], self.model.backbone.dtype} == {torch.bfloat16, torch.float16}:
            raise SoftpromptError(
                f"mixed_precision is {precision!r}, but the backbone is in the other half "
                "precision. Choose one of them."
            )
        if missing := [name for name in self._names if train.get(name) is None]:
            raise SoftpromptError(f"There is no training data for {listing(missing)}.")
        if self.metrics is not None and all(data is None for data in validation.values()):
            raise SoftpromptError(
                "Metrics are measured on validation data. Give some, or no metrics."
            )
        notes = Notes()
        learners = [self._learner(n, train[n], validation.get(n), notes) for n in self._names]
        if accelerator.is_main_process:
            notes.warn()
        settings: dict[str, Any] = {"tasks": self._names, "seed": self.seed, "precision": precision}
        identity = self.model.engine.identity
        settings["the backbone or its dtype"] = identity.fingerprint + identity.stamp
        for learner in learners:
            broadcast([parameter.data for parameter in learner.parameters])
            settings |= {f"{k} of {learner.name!r}": v for k, v in self._settings(learner).items()}
        return Run(
            self.model,
            accelerator,
            learners,
            settings,
            _PRECISIONS[precision],
            max(self.accumulation, accelerator.gradient_accumulation_steps),
            checkpoint,
            self.checkpoint_seconds,
            self.progress,
        )

    def _by_task(self, data: Any, role: str) -> Mapping[str, Any]:
        if isinstance(data, Mapping) and data.keys() <= set(self._names):
            return data
        if data is None or (len(self._names) == 1 and not isinstance(data, Mapping)):
            return dict.fromkeys(self._names, data)
        found = f"the keys {listing(data)}" if isinstance(data, Mapping) else type(data).__name__
        raise SoftpromptError(
            f"Expected the {role} data as {{name: data}} for {listing(self._names)}, "
            f"but found {found}."
            + " Pass one split, as in data['train']."
            * (len(self._names) == 1)
        )

    def _learner(self, name: str, train: Any, held_out: Any, notes: Notes) -> Learner:
        feed = Feed(train, self.model.binding(name).renderer, self.seed, notes)
        steps = self.steps or feed.steps(self.batch_size)
        validation, every = None, steps
        if held_out is not None:
            wanted = self.metrics.get(name) if isinstance(self.metrics, Mapping) else self.metrics
            validation = Validation(self.model, name, held_out, wanted, notes)
            # A token costs half as much to validate as to train on.
            row_tokens = statistics.fmean(map(self.model.engine.cost, feed.sample))
            cost_in_steps = validation.tokens / 2 / (row_tokens * self.batch_size)
            every = self.validate_every or math.ceil(max(steps / 10, 4 * cost_in_steps))
        encoder = self.model.encoder(name)
        encoder.float().unfreeze()
        rate = float(self.learning_rate or encoder.learning_rate)
        return Learner(
            name, encoder, feed, validation, steps, self.batch_size, rate, every, self.patience
        )

    def _settings(self, learner: Learner) -> dict[str, Any]:
        """What a checkpoint has to match."""
        encoder, validation = learner.encoder, learner.validation
        shapes = [list(tensor.shape) for tensor in encoder.state_dict().values()]
        return {
            "the task": self.model.tasks[learner.name].to_dict(),
            "the method": [encoder.method, encoder.seed, shapes],
            "the starting prompt": encoder.source,
            "the training data": learner.feed.digest,
            "the validation data": validation and validation.digest,
            "the metrics": validation and [getattr(m, "__name__", "") for m in validation.metrics],
            "the steps": learner.steps,
            "the batch size": learner.batch_size,
            "the learning rate": learner.learning_rate,
            "the validation schedule": validation and [learner.validate_every, learner.patience],
        }

    def _record(self, learner: Learner, history: History) -> None:
        scores = dict(history.best.get(learner.name, {}))
        facts = {
            "steps": scores.get("step", learner.progress.step),
            "batch_size": learner.batch_size,
            "learning_rate": learner.learning_rate,
            "seed": self.seed,
            "training_rows": learner.feed.size,
            "validation_rows": learner.validation and learner.validation.size,
        }
        self.model.binding(learner.name).record(
            {name: value for name, value in facts.items() if value is not None},
            {k: v for k, v in scores.items() if k not in ("task", "step", "seconds")},
        )

    def _rescue(self, run: Run, outputs: dict[str, Path]) -> str:
        """Put the last good prompts back, and save them where they replace no finished run's."""
        for learner in run.learners:
            learner.encoder.load_state_dict(learner.best or learner.sound)
        if not outputs or not run.history.steps:
            return "The model keeps the last good prompt."
        spare = {
            name: path.with_suffix(".last-good" + path.suffix) for name, path in outputs.items()
        }
        on_main(run.accelerator, lambda: self._save(spare, run.checkpoint))
        return f"The last good prompt is in {', '.join(map(str, spare.values()))}."

    def _save(self, outputs: dict[str, Path], checkpoint: Path | None) -> None:
        for name, path in outputs.items():
            self.model.save_task(name, path)
        if checkpoint is not None:
            checkpoint.unlink(missing_ok=True)

    def _warn_if_stuck(self, learner: Learner, accelerator: Accelerator) -> None:
        label = learner.progress.only_label
        checked = "validation data" if learner.validation else "training data's sample"
        if learner.validation is None and self.model.tasks[learner.name].labels:
            sample = Validation(self.model, learner.name, learner.feed.sample_rows, None, Notes())
            label = sample.run(accelerator).only_label
        if label is not None and accelerator.is_main_process:
            message = (
                f"{learner.name!r} predicts {label!r} for every row of the {checked}. "
                "Try more steps, other label words or a lower learning rate."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)


def _start_trackers(accelerator: Accelerator, wanted: Any) -> None:
    try:
        accelerator.init_trackers("softprompt")
    except OSError as error:
        raise SoftpromptError(f"Can't write the logs: {error}. Choose another log_dir.") from error
    if not accelerator.trackers:
        raise SoftpromptError(f"The tracker {brief(wanted)} is not installed. Install it.")
