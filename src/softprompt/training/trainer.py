"""`Trainer`: check a run's options and data, choose what was left open, and keep the result."""

import math
import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real

from accelerate import Accelerator

from softprompt.data.sources import Data
from softprompt.errors import (
    SoftpromptError,
    SoftpromptWarning,
    format_list,
    require_count,
    short_repr,
)
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.tasks import TruncationStats
from softprompt.training import options, setup
from softprompt.training.checkpoint import Checkpoint, RunConfig
from softprompt.training.distributed import Processes, join_processes, run_on_main
from softprompt.training.history import History, scores
from softprompt.training.logger import Logger, Trackers, tracking
from softprompt.training.loop import Diverged, TrainingLoop
from softprompt.training.outputs import Outputs
from softprompt.training.sampler import Sampler
from softprompt.training.task_state import TaskState
from softprompt.training.validation import Validation, validate

MAX_VALIDATIONS = 10


@dataclass
class Trainer:
    """Train the prompts of one task or several, in one process or many.

    Attributes:
        model: The model that holds the tasks. Its backbone is never changed.
        tasks: A task's name, or several. Each step takes a batch from each.
        steps: By default three passes over a task's data, kept between 100 and 1,000 steps.
        batch_size: Rows per task and step, over all processes together.
        seed: Fixes the order of the rows.
        output: The prompt file to write or, for several tasks, a folder. Until the run ends, a
            checkpoint lies beside it. Without it nothing is written.
        learning_rate: By default the method's own.
        metrics: What to measure on the validation data. The first picks the best step.
        validate_every: By default as often as keeps validation to a fifth of the time.
        patience: Stop a task after this many validations with no gain; None never stops.
        accumulation: Split each batch into at least this many passes, to save memory.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory.
        mixed_precision: `"no"`, `"bf16"` or `"fp16"`; by default as accelerate was launched.
        checkpoint_seconds: The time between checkpoints.
        log_with: accelerate's trackers, such as `"tensorboard"`, which write to `log_dir`.
        progress: Show a progress bar and the validation scores on standard error.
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
    log_with: Trackers | None = None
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
            self.model.encoder(name)  # A hard prompt refuses.
            self.model.bound_task(name).prompt()  # An ensemble refuses.
        self.seed = require_count("seed", self.seed, 0, 2**63)
        self.batch_size = require_count("batch_size", self.batch_size, 1, 10**6)
        self.accumulation = require_count("accumulation", self.accumulation)
        for option in ("steps", "validate_every", "patience"):
            if getattr(self, option) is not None:
                setattr(self, option, require_count(option, getattr(self, option)))
        options.check_learning_rate(self.learning_rate)
        if not isinstance(self.checkpoint_seconds, Real):
            raise SoftpromptError(
                f"checkpoint_seconds must be a number, not {short_repr(self.checkpoint_seconds)}. "
                "With math.inf, only an interruption is saved."
            )
        if isinstance(self.metrics, Mapping) and (unknown := self.metrics.keys() - self._names):
            tasks = format_list(self._names)
            raise SoftpromptError(
                f"metrics names {format_list(unknown)}, but the tasks are {tasks}."
            )

    def fit(
        self,
        train: Data | Mapping[str, Data],
        validation: Data | Mapping[str, Data] | None = None,
    ) -> History:
        """Train the prompts, and write them to `output` if there is one.

        Args:
            train: Rows that hold their answers or, for several tasks, `{name: rows}`.
            validation: Held-out rows in the same form. A task that has some ends with the step
                that scores best on them, which may be its start. Any other ends with its last.

        Returns:
            The loss of every step, and the scores of every validation.
        """
        train_data = options.data_by_task(train, self._names, "training")
        validation_data = options.data_by_task(validation, self._names, "validation")
        if missing := [name for name in self._names if name not in train_data]:
            raise SoftpromptError(f"There is no training data for {format_list(missing)}.")
        if self.metrics is not None and not validation_data:
            raise SoftpromptError(
                "Metrics are measured on validation data. Give some, or no metrics."
            )
        precision = options.choose_precision(self.mixed_precision, self.accelerator, self.model)
        outputs = Outputs.choose(self.output, self.tasks)
        processes = join_processes(self.model.device, self.accelerator)

        with ExitStack() as cleanup:
            cleanup.enter_context(setup.training_mode(self.model, self._names, processes))
            inputs = [*train_data.values(), *validation_data.values()]
            run_on_main(processes, partial(outputs.reserve, inputs, cleanup))
            checkpoint = None
            if outputs.checkpoint is not None:  # The other processes need not see its folder.
                checkpoint = run_on_main(processes, partial(Checkpoint.read, outputs.checkpoint))

            with setup.rendering_as_saved(self.model, checkpoint):
                for name in outputs.prompts:
                    self.model.prompt_file(name).check_size()
                stats = TruncationStats()
                states = [
                    self._task_state(name, train_data[name], validation_data.get(name), stats)
                    for name in self._names
                ]
                config = RunConfig.describe(states, self.model.identity, self.seed, precision)
                setup.synchronize(processes, config, states)
                if checkpoint is not None:
                    checkpoint.restore(config, states)
            if processes.is_main_process:
                stats.warn()

            accelerator = cleanup.enter_context(
                tracking(processes, self.accelerator, self.log_with, self.log_dir)
            )
            history = checkpoint.history if checkpoint else History()
            logger = Logger(history, self.progress and processes.is_main_process, accelerator)
            if checkpoint is not None:
                logger.say(
                    f"Resuming after step {history.steps[-1]['step']}, from {checkpoint.path}."
                )
                loss_scale = checkpoint.loss_scale
            else:
                loss_scale = options.initial_loss_scale(precision, self.model)
            loop = TrainingLoop(
                model=self.model,
                states=states,
                processes=processes,
                logger=logger,
                config=config,
                autocast_dtype=options.AUTOCAST_DTYPES[precision],
                loss_scale=loss_scale,
                accumulation=options.choose_accumulation(self.accumulation, self.accelerator),
                gradient_checkpointing=self.gradient_checkpointing,
                checkpoint_path=outputs.checkpoint,
                checkpoint_seconds=self.checkpoint_seconds,
            )
            try:
                loop.run()
            except Diverged as error:
                raise SoftpromptError(f"{error} {self._recover(loop, outputs)}") from None

            loop.check_not_replaced()
            for state in states:
                self._keep_best(state, logger)
            self._write(loop, outputs)
            for state in states:
                self._warn(state, processes)
        return history

    def _task_state(
        self, name: str, train: Data, held_out: Data | None, stats: TruncationStats
    ) -> TaskState:
        """Read and render a task's data, and settle the defaults that depend on it."""
        bound_task, encoder = self.model.bound_task(name), self.model.encoder(name)
        sampler = Sampler(train, bound_task.renderer, self.seed, stats)
        steps = self.steps or sampler.default_steps(self.batch_size)
        validation, validate_every = None, steps
        if held_out is not None:
            metrics = self.metrics.get(name) if isinstance(self.metrics, Mapping) else self.metrics
            validation = Validation(self.model, name, held_out, metrics, stats)
            # A token costs half as much to validate as to train on.
            row_tokens = statistics.fmean(map(self.model.runner.num_tokens, sampler.sample))
            cost_in_steps = validation.num_tokens / 2 / (row_tokens * self.batch_size)
            affordable = math.ceil(max(steps / MAX_VALIDATIONS, 4 * cost_in_steps))
            validate_every = self.validate_every or affordable
        encoder.float().unfreeze()
        return TaskState(
            name=name,
            bound_task=bound_task,
            encoder=encoder,
            sampler=sampler,
            validation=validation,
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=float(self.learning_rate or encoder.learning_rate),
            validate_every=validate_every,
            patience=self.patience,
        )

    def _keep_best(self, state: TaskState, logger: Logger) -> None:
        """Put the best step's prompt in the model, and note how it was made for its file."""
        best = logger.history.best.get(state.name, {})
        if best:
            state.encoder.load_state_dict(state.best.weights)
            if best["step"] == 0:
                logger.say(f"{state.name}: no step validated better than the start, which is kept.")
        facts = {
            "steps": best.get("step", state.progress.step),
            "batch_size": state.batch_size,
            "learning_rate": state.learning_rate,
            "seed": self.seed,
        }
        if state.sampler.size is not None:
            facts["training_rows"] = state.sampler.size
        if state.validation is not None:
            facts["validation_rows"] = len(state.validation.rows)
        state.bound_task.record(facts, scores(best))

    def _recover(self, loop: TrainingLoop, outputs: Outputs) -> str:
        """Put the last good prompts back after a divergence, and say where they are."""
        for state in loop.states:
            state.encoder.load_state_dict(state.best.weights or state.last_finite_weights)
        if not outputs.prompts or not loop.logger.history.steps:
            return "The model keeps the last good prompt."
        spare = outputs.last_good()
        self._write(loop, spare)
        return f"The last good prompt is in {', '.join(map(str, spare.prompts.values()))}."

    def _write(self, loop: TrainingLoop, outputs: Outputs) -> None:
        files = {name: self.model.prompt_file(name) for name in outputs.prompts}
        loop.check_not_replaced()  # So the files hold the prompts that were trained.
        run_on_main(loop.processes, partial(outputs.write, files))

    def _warn(self, state: TaskState, processes: Processes) -> None:
        """Warn of what only the finished run shows."""
        only_label, checked = state.progress.only_label, "validation data"
        if state.validation is None and state.bound_task.task.labels:
            only_label = validate(self.model, state.name, state.sampler.sample_rows).only_label
            checked = "training data's sample"
        if not processes.is_main_process:
            return
        state.sampler.stream_stats.warn()
        if only_label is not None:
            message = (
                f"{state.name!r} predicts {only_label!r} for every row of the {checked}. "
                "Try more steps, other label words or a lower learning rate."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=3)
