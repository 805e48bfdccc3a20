"""Tune a backbone's own weights on a task, with transformers' trainer."""

import copy
import hashlib
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from torch.utils.data import IterableDataset

from softprompt.errors import SoftpromptError, first_line, require_count
from softprompt.files.atomic import atomic_folder, check_new_folder
from softprompt.files.identity import STAMP
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.tasks import Example, TruncationStats
from softprompt.training import padded
from softprompt.training.distributed import run_on_main
from softprompt.training.sampler import Sampler
from softprompt.training.validation import Validation

RELATIVE_RATE = 4e-4
"""Times the weights' usual size, this gives the customary rates: 2e-5 for RoBERTa, 2e-4 for T5."""
VALIDATIONS = 5


def tune_backbone(
    model: PromptModel,
    task: str,
    train: Any,
    validation: Any = None,
    *,
    steps: int | None = None,
    batch_size: int = 16,
    learning_rate: float | None = None,
    seed: int = 0,
    metrics: Metric | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **arguments: Any,
) -> PromptModel:
    """A new model with the hard prompt `task`, on a tuned fp32 copy of the backbone.

    `model` is left as it was, and its prompts are refused by the new one. Validation data picks
    the best of five steps. `output` is a new folder to save to, and other `arguments` are those of
    transformers' `TrainingArguments`.
    """
    bound_task, stats = model.bound_task(task), TruncationStats()
    _check(model, task)
    sampler = Sampler(train, bound_task.renderer, require_count("seed", seed, 0, 2**32 - 1), stats)
    steps = sampler.steps(require_count("batch_size", batch_size)) if steps is None else steps
    held_out = None if validation is None else Validation(model, task, validation, metrics, stats)
    stats.warn()
    if output is not None:
        check_new_folder(Path(output))

    tuned = PromptModel(padded.copy_of(model.backbone), model.tokenizer)
    tuned.add_task(task, bound_task.task)
    backbone = tuned.backbone.requires_grad_(True)
    keeper = _Keeper(tuned, task, held_out and held_out.rows, metrics)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        settings = _settings(
            batch_size,
            output_dir=scratch,
            max_steps=require_count("steps", steps),
            learning_rate=learning_rate or _usual_rate(backbone),
            seed=seed,
            use_cpu=backbone.device.type == "cpu",
            disable_tqdm=not progress,
            **arguments,
        )
        trainer = _Trainer(backbone, settings, _collate, _Lessons(sampler), callbacks=[keeper])
        trainer.kind, keeper.accelerator = tuned.runner.kind, trainer.accelerator
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    weights = keeper.weights or backbone.state_dict()
    trainer.accelerator.free_memory()
    trainer.optimizer = trainer.lr_scheduler = None
    # The trainer leaves its hooks and settings on a model, so the weights move to a clean one.
    backbone = copy.deepcopy(model.backbone).float().to(backbone.device)
    backbone.load_state_dict(weights)
    setattr(backbone.config, STAMP, _stamp(backbone))
    tuned = _wrapped(backbone, "", tuned)
    return tuned if output is None else save_backbone(tuned, output)


def save_backbone(model: PromptModel, folder: str | os.PathLike[str]) -> PromptModel:
    """Write a tuned model as a new transformers folder, and return it under that name."""

    def write() -> None:
        with atomic_folder(Path(folder)) as draft:
            model.backbone.save_pretrained(draft)
            model.tokenizer.save_pretrained(draft)

    run_on_main(PartialState(cpu=not torch.accelerator.is_available()), write)
    return _wrapped(model.backbone, os.fspath(folder), model)


def _wrapped(backbone: Any, name: str, model: PromptModel) -> PromptModel:
    """The model's tasks on a renamed backbone. A wrapper never changes its backbone's identity."""
    backbone.name_or_path = backbone.config.name_or_path = name
    fresh = PromptModel(backbone, model.tokenizer)
    for own, task in model.tasks.items():
        fresh.add_task(own, task, model.bound_task(own).encoder)
    return fresh


def _check(model: PromptModel, task: str) -> None:
    if model.bound_task(task).encoder is not None:
        raise SoftpromptError(
            f"{task!r} has a learned prompt, but a backbone is tuned on a hard one. "
            "Add the task with no encoder, or train the prompt with sp.Trainer."
        )
    row_locations = {weight.device for weight in model.backbone.parameters()}
    if getattr(model.backbone, "is_quantized", False) or len(row_locations) > 1:
        raise SoftpromptError(
            "Quantised or spread-out weights can't be tuned. Load the backbone whole on one device."
        )


def _settings(batch_size: int, **given: Any) -> Any:
    processes = int(os.environ.get("WORLD_SIZE", 1))
    passes = processes * given.get("gradient_accumulation_steps", 1)
    if batch_size % passes:
        raise SoftpromptError(f"batch_size must be a multiple of {passes}, but is {batch_size}.")
    usual = {
        "per_device_train_batch_size": batch_size // passes,
        "warmup_steps": min(10, given["max_steps"] // 10),
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "accelerator_config": {"dispatch_batches": False},
    }
    try:
        return _Settings(**usual | given)
    except (TypeError, ValueError) as error:
        raise SoftpromptError(f"transformers refused an option: {first_line(error)}") from error


@torch.no_grad()
def _usual_rate(backbone: Any) -> float:
    sizes = (w.norm().item() / math.sqrt(w.numel()) for w in backbone.parameters() if w.ndim > 1)
    return RELATIVE_RATE * statistics.median(sizes)


def _stamp(backbone: Any) -> str:
    state = hashlib.sha256()
    for weight in backbone.parameters():
        if not weight.isfinite().all():
            raise SoftpromptError("Tuning made the weights NaN. Try a lower learning_rate.")
        state.update(weight.detach().cpu().contiguous().numpy().data)
    return state.hexdigest()[:16]


def _collate(examples: list[Example]) -> dict[str, Any]:
    return {"examples": examples}


class _Lessons(IterableDataset[Example]):
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[Example]:
        return self.sampler.examples(skip=0)


class _Settings(transformers.TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # `DataParallel` can't split a batch of examples.


class _Trainer(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        self.model_accepts_loss_kwargs = False  # So that accumulated losses are averaged.
        return padded.loss(model, self.model.get_output_embeddings(), self.kind, inputs["examples"])


class _Keeper(transformers.TrainerCallback):
    """Keeps the weights of the best step, as `sp.Trainer` would judge it."""

    def __init__(self, model: PromptModel, task: str, rows: Any, metrics: Metric | None) -> None:
        self.model, self.task, self.rows, self.metrics = model, task, rows, metrics
        self.rank = [-math.inf]
        self.weights: dict[str, torch.Tensor] = {}

    def on_step_end(self, settings: Any, state: Any, *_: Any, **__: Any) -> None:
        if not self.rows or state.global_step * VALIDATIONS % state.max_steps >= VALIDATIONS:
            return
        # Added anew, the task has no cached keys from earlier weights.
        self.model.add_task(self.task, self.model.tasks[self.task], replace=True)
        held_out = Validation(self.model, self.task, self.rows, self.metrics, TruncationStats())
        if (rank := held_out.run(self.accelerator).rank) > self.rank:
            named = self.model.backbone.state_dict().items()
            self.rank, self.weights = rank, {name: w.to("cpu", copy=True) for name, w in named}
