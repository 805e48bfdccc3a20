"""Run transformers' `Trainer` on a task's examples, for full tuning."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from softprompt import engine
from softprompt.batch import Batch
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError, first_line
from softprompt.model import PromptModel
from softprompt.training.optimizer import WARMUP_STEPS
from softprompt.training.sampler import RowExamples, Sampler


def train(
    model: PromptModel,
    sampler: Sampler,
    after_step: Callable[[int], None],
    batch_size: int,
    num_processes: int,
    arguments: dict[str, Any],
) -> None:
    """Train the model's backbone in place.

    Args:
        after_step: It is called with 0 before the first step, and then with each step's number.
        batch_size: Rows per step, over all processes and accumulated passes.
        arguments: Options of `TrainingArguments`, with `max_steps` among them.
    """
    passes = num_processes * arguments.get("gradient_accumulation_steps", 1)
    if batch_size % passes:
        raise SoftpromptError(f"batch_size must be a multiple of {passes}, but is {batch_size}.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(sys.stderr),
        _separate_accelerate_state(),
    ):
        defaults = {
            "output_dir": scratch,
            "use_cpu": model.device.type == "cpu",
            "per_device_train_batch_size": batch_size // passes,
            "warmup_steps": min(WARMUP_STEPS, arguments["max_steps"] // 10),
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
            "accelerator_config": {"dispatch_batches": False},
        }
        try:
            training_arguments = _TrainingArguments(**defaults | arguments)
        except (TypeError, ValueError) as error:
            raise SoftpromptError(f"transformers refused an option: {first_line(error)}") from error
        trainer = transformers.Trainer(
            model=_Loss(model),
            args=training_arguments,
            data_collator=lambda rows: Batch([""] * len(rows), rows),
            train_dataset=_Examples(sampler),
            callbacks=[_AfterStep(after_step)],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.accelerator.free_memory()
        trainer.optimizer = trainer.lr_scheduler = None  # Adam's state is twice the model's size.
    model.backbone.zero_grad()


@contextmanager
def _separate_accelerate_state() -> Iterator[None]:
    """Put accelerate's global state back afterwards.

    `TrainingArguments` replaces it, and every `Accelerator` in the program would then have this
    run's precision and device.
    """
    shared = [state._shared_state for state in (PartialState, AcceleratorState, GradientState)]
    saved = [dict(values) for values in shared]
    try:
        yield
    finally:
        for values, earlier in zip(shared, saved, strict=True):
            values.clear()
            values.update(earlier)


class _Loss(nn.Module):
    """The whole loss is one `forward`, which is what autocast and DDP are wrapped around."""

    def __init__(self, model: PromptModel) -> None:
        super().__init__()
        self.backbone = model.backbone.requires_grad_(True)
        self.hard_prompt = Prompt()
        self.runner = engine.PaddedRunner.for_full_tuning(model.runner)
        # The trainer turns checkpointing on by one of these names, depending on its version.
        for name in ("gradient_checkpointing_enable", "activation_checkpointing_enable"):
            if hasattr(model.backbone, name):
                setattr(self, name, getattr(model.backbone, name))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = [engine.ModelInput(self.hard_prompt, example) for example in batch.examples]
        losses = engine.losses(inputs, engine.scores(self.runner, inputs))  # [examples]
        return {"loss": batch.row_means(losses).mean()}


class _Examples(IterableDataset[RowExamples]):
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[RowExamples]:
        return self.sampler.examples()


class _TrainingArguments(transformers.TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # `DataParallel` can't split a batch of examples.


class _AfterStep(transformers.TrainerCallback):
    def __init__(self, callback: Callable[[int], None]) -> None:
        self.callback = callback

    def on_step_end(
        self, args: object, state: transformers.TrainerState, control: object, **_: object
    ) -> None:
        self.callback(state.global_step)

    on_train_begin = on_step_end
