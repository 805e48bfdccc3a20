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

from softprompt.errors import (
    SoftpromptError,
    SoftpromptWarning,
    format_list,
    require_count,
    short_repr,
)
from softprompt.files.prompt_file import check_prompt_output
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.tasks import TruncationStats
from softprompt.training.distributed import check_joined, run_on_main, start_accelerator
from softprompt.training.history import History
from softprompt.training.loop import Diverged, Run
from softprompt.training.sampler import Sampler
from softprompt.training.task_state import TaskState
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
            self.model.bound_task(name).prompt()  # An ensemble refuses.
        self.seed = require_count("seed", self.seed, 0, 2**63)
        self.batch_size = require_count("batch_size", self.batch_size, most=10**6)
        require_count("accumulation", self.accumulation)
        for option in ("steps", "validate_every", "patience"):
            if getattr(self, option) is not None:
                setattr(self, option, require_count(option, getattr(self, option)))
        if not isinstance(self.checkpoint_seconds, Real):
            raise SoftpromptError(
                f"checkpoint_seconds must be a number, but is {short_repr(self.checkpoint_seconds)}. "
                "With math.inf, only an interruption is saved."
            )
        if isinstance(self.metrics, Mapping) and (odd := self.metrics.keys() - {*self._names}):
            raise SoftpromptError(
                f"metrics names {format_list(odd)}, but the tasks are {format_list(self._names)}."
            )
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
            raise SoftpromptError(
                f"learning_rate must be a number above 0, but is {short_repr(rate)}."
            )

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
            run_on_main(accelerator, partial(check_prompt_output, path, inputs))
        run = self._prepare(accelerator, train, validation, checkpoint)

        backbone, was_training = self.model.runner, self.model.training
        if self.log_with:
            run_on_main(accelerator, lambda: _start_trackers(accelerator, self.log_with))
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

        for task_state in run.task_states:
            if task_state.best:
                task_state.encoder.load_state_dict(task_state.best)
            self._record(task_state, run.history)
        run_on_main(accelerator, lambda: self._save(outputs, checkpoint))
        for task_state in run.task_states:
            self._warn_if_stuck(task_state, accelerator)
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
            raise SoftpromptError(f"There is no training data for {format_list(missing)}.")
        if self.metrics is not None and all(data is None for data in validation.values()):
            raise SoftpromptError(
                "Metrics are measured on validation data. Give some, or no metrics."
            )
        stats = TruncationStats()
        task_states = [self._learner(n, train[n], validation.get(n), stats) for n in self._names]
        if accelerator.is_main_process:
            stats.warn()
        settings: dict[str, Any] = {"tasks": self._names, "seed": self.seed, "precision": precision}
        identity = self.model.runner.identity
        settings["the backbone or its dtype"] = identity.fingerprint + identity.stamp
        for task_state in task_states:
            broadcast([parameter.data for parameter in task_state.parameters])
            settings |= {
                f"{k} of {task_state.name!r}": v for k, v in self._settings(task_state).items()
            }
        return Run(
            self.model,
            accelerator,
            task_states,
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
        found = (
            f"the keys {format_list(data)}" if isinstance(data, Mapping) else type(data).__name__
        )
        raise SoftpromptError(
            f"Expected the {role} data as {{name: data}} for {format_list(self._names)}, "
            f"but found {found}."
            + " Pass one split, as in data['train']."
            * (len(self._names) == 1)
        )

    def _learner(self, name: str, train: Any, held_out: Any, stats: TruncationStats) -> TaskState:
        sampler = Sampler(train, self.model.bound_task(name).renderer, self.seed, stats)
        steps = self.steps or sampler.steps(self.batch_size)
        validation, every = None, steps
        if held_out is not None:
            wanted = self.metrics.get(name) if isinstance(self.metrics, Mapping) else self.metrics
            validation = Validation(self.model, name, held_out, wanted, stats)
            # A token costs half as much to validate as to train on.
            row_tokens = statistics.fmean(map(self.model.runner.num_tokens, sampler.sample))
            cost_in_steps = validation.tokens / 2 / (row_tokens * self.batch_size)
            every = self.validate_every or math.ceil(max(steps / 10, 4 * cost_in_steps))
        encoder = self.model.encoder(name)
        encoder.float().unfreeze()
        rate = float(self.learning_rate or encoder.learning_rate)
        return TaskState(
            name, encoder, sampler, validation, steps, self.batch_size, rate, every, self.patience
        )

    def _settings(self, task_state: TaskState) -> dict[str, Any]:
        """What a checkpoint has to match."""
        encoder, validation = task_state.encoder, task_state.validation
        shapes = [list(tensor.shape) for tensor in encoder.state_dict().values()]
        return {
            "the task": self.model.tasks[task_state.name].to_dict(),
            "the method": [encoder.method, encoder.seed, shapes],
            "the starting prompt": encoder.source,
            "the training data": task_state.sampler.digest,
            "the validation data": validation and validation.digest,
            "the metrics": validation and [getattr(m, "__name__", "") for m in validation.metrics],
            "the steps": task_state.steps,
            "the batch size": task_state.batch_size,
            "the learning rate": task_state.learning_rate,
            "the validation schedule": validation
            and [task_state.validate_every, task_state.patience],
        }

    def _record(self, task_state: TaskState, history: History) -> None:
        scores = dict(history.best.get(task_state.name, {}))
        facts = {
            "steps": scores.get("step", task_state.progress.step),
            "batch_size": task_state.batch_size,
            "learning_rate": task_state.learning_rate,
            "seed": self.seed,
            "training_rows": task_state.sampler.size,
            "validation_rows": task_state.validation and task_state.validation.size,
        }
        self.model.bound_task(task_state.name).record(
            {name: value for name, value in facts.items() if value is not None},
            {k: v for k, v in scores.items() if k not in ("task", "step", "seconds")},
        )

    def _rescue(self, run: Run, outputs: dict[str, Path]) -> str:
        """Put the last good prompts back, and save them where they replace no finished run's."""
        for task_state in run.task_states:
            task_state.encoder.load_state_dict(task_state.best or task_state.sound)
        if not outputs or not run.history.steps:
            return "The model keeps the last good prompt."
        spare = {
            name: path.with_suffix(".last-good" + path.suffix) for name, path in outputs.items()
        }
        run_on_main(run.accelerator, lambda: self._save(spare, run.checkpoint))
        return f"The last good prompt is in {', '.join(map(str, spare.values()))}."

    def _save(self, outputs: dict[str, Path], checkpoint: Path | None) -> None:
        for name, path in outputs.items():
            self.model.save_task(name, path)
        if checkpoint is not None:
            checkpoint.unlink(missing_ok=True)

    def _warn_if_stuck(self, task_state: TaskState, accelerator: Accelerator) -> None:
        label = task_state.progress.only_label
        checked = "validation data" if task_state.validation else "training data's sample"
        if task_state.validation is None and self.model.tasks[task_state.name].labels:
            sample = Validation(
                self.model, task_state.name, task_state.sampler.sample_rows, None, TruncationStats()
            )
            label = sample.run(accelerator).only_label
        if label is not None and accelerator.is_main_process:
            message = (
                f"{task_state.name!r} predicts {label!r} for every row of the {checked}. "
                "Try more steps, other label words or a lower learning rate."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)


def _start_trackers(accelerator: Accelerator, wanted: Any) -> None:
    try:
        accelerator.init_trackers("softprompt")
    except OSError as error:
        raise SoftpromptError(f"Can't write the logs: {error}. Choose another log_dir.") from error
    if not accelerator.trackers:
        raise SoftpromptError(f"The tracker {short_repr(wanted)} is not installed. Install it.")
