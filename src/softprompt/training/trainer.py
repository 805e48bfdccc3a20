"""`Trainer`: check a run's options and data, choose what was left open, and keep the result."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from itertools import chain
from numbers import Real

from accelerate import Accelerator

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.files.rounding import BITS
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.tasks import TruncationStats
from softprompt.tasks.rows import Row
from softprompt.training import options, setup
from softprompt.training.checkpoint import Checkpoint, RunConfig
from softprompt.training.distributed import Processes, join_processes, run_on_main
from softprompt.training.finish import finish, recover
from softprompt.training.history import History
from softprompt.training.holdout import Split, is_automatic, split_data
from softprompt.training.label_start import start_label_vectors
from softprompt.training.logger import Logger, Trackers, tracking
from softprompt.training.loop import Diverged, TrainingLoop
from softprompt.training.outputs import Outputs
from softprompt.training.sampler import Sampler
from softprompt.training.task_state import TaskState
from softprompt.training.validation import Validation, count_tokens

MAX_VALIDATIONS = 10


@dataclass
class Trainer:
    """Train the prompts of one task or several, in one process or many.

    Attributes:
        model: The model that holds the tasks. Its backbone is never changed.
        tasks: A task's name, or several. Each step takes a batch from each.
        steps: By default three passes over a task's data, or six for labels on a sentence
            encoder, kept between 100 and 1,000 steps. With up to 16 rows a label, it is three
            passes and at least 50 steps.
        batch_size: Rows per task and step, over all processes together.
        seed: Fixes the order of the rows.
        output: The prompt file to write or, for several tasks, a folder. Until the run ends, a
            checkpoint lies beside it. Without it nothing is written.
        learning_rate: By default the method's own. With few rows, each step takes a multiple of
            it: a half on a sentence encoder, and elsewhere up to 2, in proportion to the loss.
        balanced: Draw each label equally often, however rare it is, and keep the step with the
            best macro F1.
        bits: The precision that the prompt is rounded to: 8, 4, or 32 for none. The rounded
            prompt is the one that is validated, left in the model and saved.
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
        validation_rows: After `fit`, the rows that each task was validated on, if it was.
    """

    model: PromptModel
    tasks: str | Sequence[str]
    steps: int | None = None
    batch_size: int = 16
    seed: int = 0
    output: str | os.PathLike[str] | None = None
    _: KW_ONLY
    learning_rate: float | None = None
    balanced: bool = False
    bits: int = 8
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
        self.validation_rows: dict[str, list[Row]] = {}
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
        if self.bits not in BITS:
            raise SoftpromptError(f"bits must be 4, 8 or 32, but is {short_repr(self.bits)}.")
        if self.balanced not in (True, False):
            raise SoftpromptError(
                f"balanced must be True or False, but is {short_repr(self.balanced)}."
            )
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

    @classmethod
    def option_names(cls) -> set[str]:
        """Return the names of the arguments that follow the model and the tasks."""
        return {field.name for field in fields(cls)} - {"model", "tasks"}

    def fit(
        self,
        train: Data | Mapping[str, Data],
        validation: Data | float | Mapping[str, Data | float] | None = None,
    ) -> History:
        """Train the prompts, and write them to `output` if there is one.

        Args:
            train: Rows that hold their answers or, for several tasks, `{name: rows}`.
            validation: Held-out rows in the same form, or a share of `train` to hold out, such
                as 0.2. `"auto"` holds out a fifth, unless the rows are too few to spare any. A
                task that is validated ends with the step that scores best, which may be its
                start, and its probabilities are calibrated. Any other ends with its last step.

        Returns:
            The loss of every step, and the scores of every validation.
        """
        train_data = options.data_by_task(train, self._names, "training")
        if isinstance(validation, Real) or is_automatic(validation):
            validation = dict.fromkeys(self._names, validation)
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
            cleanup.enter_context(self.model.runner.text_cache.keeping())
            cleanup.enter_context(setup.training_mode(self.model, self._names, processes))
            for name in self._names:  # A run that takes no step leaves a prompt as it was built.
                cleanup.callback(self.model.bound_task(name).choose_start, has_few_rows=True)
            inputs = [*train_data.values(), *validation_data.values()]
            run_on_main(processes, partial(outputs.reserve, inputs, cleanup))
            checkpoint = None
            if outputs.checkpoint is not None:  # The other processes need not see its folder.
                checkpoint = run_on_main(processes, partial(Checkpoint.read, outputs.checkpoint))

            splits, states, config = self._prepare(
                train_data, validation_data, outputs, checkpoint, processes, precision
            )

            accelerator = cleanup.enter_context(
                tracking(processes, self.accelerator, self.log_with, self.log_dir)
            )
            history = checkpoint.history if checkpoint else History()
            logger = Logger(history, self.progress and processes.is_main_process, accelerator)
            self._note_validation(states, splits, logger)
            for state in states:
                logger.say(f"{state.name}: {state.steps:,} steps of {state.batch_size:,} rows.")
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
                raise SoftpromptError(f"{error} {recover(loop, outputs)}") from None
            finish(loop, outputs, self.seed)
        return history

    def _prepare(
        self,
        train_data: Mapping[str, Data],
        validation_data: Mapping[str, Data | float],
        outputs: Outputs,
        checkpoint: Checkpoint | None,
        processes: Processes,
        precision: str,
    ) -> tuple[dict[str, Split], list[TaskState], RunConfig]:
        """Split and render each task's data, and bring the tasks to where the checkpoint was."""
        stats = TruncationStats()
        format_1 = _began_in_format_1(checkpoint)
        with (
            setup.rendering_as_saved(self.model, checkpoint),
            setup.label_vectors_as_saved(self.model, checkpoint),
        ):
            for name in outputs.prompts:
                self.model.prompt_file(name).check_size()
            splits = {
                name: self._split(name, train_data[name], validation_data.get(name), format_1)
                for name in self._names
            }
            states = [self._task_state(name, splits[name], stats, checkpoint) for name in splits]
            config = RunConfig.describe(states, self.model.identity, self.seed, precision, format_1)
            setup.synchronize(processes, config, states)
            if checkpoint is not None:
                self._restore(checkpoint, config, states)
        if processes.is_main_process:
            stats.warn()
        return splits, states, config

    def _restore(self, checkpoint: Checkpoint, config: RunConfig, states: list[TaskState]) -> None:
        checkpoint.restore(config, states)

    def _split(
        self, name: str, train: Data, validation: Data | float | None, format_1: bool
    ) -> Split:
        if format_1 and is_automatic(validation):  # The run began with all of the rows.
            validation = None
        return split_data(train, validation, self.model.get_task(name), self.seed)

    def _task_state(
        self, name: str, data: Split, stats: TruncationStats, checkpoint: Checkpoint | None
    ) -> TaskState:
        """Read and render a task's data, and settle the defaults that depend on it.

        A run that began in format 1 ends as it would have then: with its rows in the same
        order, and with a prompt that is neither rounded nor calibrated.
        """
        format_1 = _began_in_format_1(checkpoint)
        bound_task, encoder = self.model.bound_task(name), self.model.encoder(name)
        sampler = Sampler(
            data.train,
            bound_task.renderer,
            self.seed,
            stats,
            self.balanced,
            format_1,
        )
        steps = self.steps or sampler.default_steps(self.batch_size)
        validation, validate_every = None, steps
        if data.validation is not None:
            metrics = self.metrics.get(name) if isinstance(self.metrics, Mapping) else self.metrics
            validation = Validation(
                self.model, name, data.validation, metrics, stats, self.balanced
            )
            # A token costs half as much to validate as to train on.
            row_tokens = count_tokens(self.model, sampler.sample) / len(sampler.sample)
            cost_in_steps = validation.num_tokens / 2 / (row_tokens * self.batch_size)
            affordable = math.ceil(max(steps / MAX_VALIDATIONS, 4 * cost_in_steps))
            validate_every = self.validate_every or affordable
        encoder.float().unfreeze()
        bound_task.scale_steps()
        given_weights = {key: tensor.clone() for key, tensor in encoder.state_dict().items()}
        bound_task.choose_start(sampler.is_few_shot)
        if checkpoint is None:
            examples = list(chain.from_iterable(sampler.row_examples))
            start_label_vectors(self.model.runner, bound_task, examples, steps * self.batch_size)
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
            bits=32 if format_1 else int(self.bits),
            calibrates=not format_1,
            given_weights=given_weights,
        )

    def _note_validation(
        self, states: list[TaskState], splits: dict[str, Split], logger: Logger
    ) -> None:
        """Say what was held out, and note what the scores are to be read against."""
        self.validation_rows = {}
        logger.history.warm_started = [state.name for state in states if state.keeps_start(0)]
        logger.history.fitted_at_start = [state.name for state in states if state.fits_labels]
        for state in states:
            name = state.name
            if splits[name].note:
                logger.say(f"{name}: {splits[name].note}")
            if state.validation is None:
                continue
            self.validation_rows[name] = state.validation.rows
            logger.history.num_validation_rows[name] = len(state.validation.rows)
            commonest = state.validation.score_commonest(state.sampler.rows)
            if commonest:
                logger.history.commonest[name] = commonest


def _began_in_format_1(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and checkpoint.config.began_in_format_1
