"""Tune a backbone's own weights on a task, as a baseline for a prompt."""

import copy
import hashlib
import math
import os
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from softprompt.data.sources import Data
from softprompt.engine.pooling import save_pooling
from softprompt.errors import SoftpromptError, require_count
from softprompt.files.atomic import atomic_folder, check_new_folder
from softprompt.files.identity import STAMP
from softprompt.metrics import Metric
from softprompt.model import PromptModel
from softprompt.tasks import TruncationStats
from softprompt.training.distributed import join_processes, run_on_main
from softprompt.training.options import check_learning_rate
from softprompt.training.sampler import FEWEST_STEPS, Sampler
from softprompt.training.validation import BestStep, Validation

RELATIVE_LEARNING_RATE = 4e-4
"""Times the weights' usual size, this gives the customary rates: 2e-5 for RoBERTa, 2e-4 for T5."""
VALIDATIONS = 5


def tune_backbone(
    model: PromptModel,
    task: str,
    train: Data,
    validation: Data | None = None,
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
    """Tune all the weights of an fp32 copy of the backbone, with transformers' `Trainer`.

    Args:
        model: It is left as it was, and its prompts are refused by the tuned model.
        task: The name of one of its hard prompts.
        train: Rows that hold their answers.
        validation: Held-out rows, which pick the best of the start and five later steps.
        steps: By default three passes over the data, kept between 100 and 1,000 steps.
        batch_size: Rows per step, over all processes together.
        learning_rate: By default it follows the size of the backbone's weights.
        seed: Fixes the order of the rows, and the dropout.
        metrics: What to measure on the validation data. The first picks the best step.
        output: A new folder to save the tuned backbone to.
        progress: Show a progress bar on standard error.
        arguments: Further options of transformers' `TrainingArguments`.

    Returns:
        A new model that has the tuned backbone and that one task.
    """
    from softprompt.training import transformers_trainer  # It is slow to import.

    _check_tunable(model, task)
    check_learning_rate(learning_rate)
    seed = require_count("seed", seed, 0, 2**32 - 1)
    batch_size = require_count("batch_size", batch_size)
    processes = join_processes(model.device)
    if output is not None:
        run_on_main(processes, lambda: check_new_folder(Path(output)))
    stats = TruncationStats()
    sampler = Sampler(train, model.bound_task(task).renderer, seed, stats)
    if steps is None:  # The shorter run on few rows was chosen for prompts.
        steps = max(sampler.default_steps(batch_size), FEWEST_STEPS)
    steps = require_count("steps", steps)

    trainee = PromptModel(trainable_copy(model.backbone), model.tokenizer)
    trainee.add_task(task, model.tasks[task])
    held_out = None
    if validation is not None:
        held_out = Validation(trainee, task, validation, metrics, stats)
    stats.warn()
    best = BestStep()

    def validate_if_due(step: int) -> None:
        is_due = step * VALIDATIONS % steps < VALIDATIONS  # Step 0, and evenly up to the last.
        if held_out is not None and is_due:
            best.update(held_out.run(processes), trainee.backbone)

    transformers_trainer.train(
        trainee,
        sampler,
        after_step=validate_if_due,
        batch_size=batch_size,
        num_processes=processes.num_processes,
        arguments={
            "max_steps": steps,
            "learning_rate": learning_rate or _default_learning_rate(trainee.backbone),
            "seed": seed,
            "disable_tqdm": not progress,
            **arguments,
        },
    )
    sampler.stream_stats.warn()

    # The trainer leaves its hooks and settings on a model, so the weights move to a clean one.
    backbone = copy.deepcopy(model.backbone).float().to(trainee.device)
    backbone.load_state_dict(best.weights or trainee.backbone.state_dict())
    setattr(backbone.config, STAMP, _stamp(backbone))
    tuned = _with_backbone(trainee, backbone, name="")
    return tuned if output is None else save_backbone(tuned, output)


def save_backbone(model: PromptModel, folder: str | os.PathLike[str]) -> PromptModel:
    """Write a tuned model's backbone and tokenizer to a new transformers folder.

    Returns:
        The same backbone and tasks, as a model whose prompt files name that folder.
    """

    def write() -> None:
        with atomic_folder(Path(folder)) as draft:
            model.backbone.save_pretrained(draft)
            model.tokenizer.save_pretrained(draft)
            save_pooling(model.backbone, draft)

    run_on_main(join_processes(model.device), write)
    return _with_backbone(model, model.backbone, name=os.fspath(folder))


def trainable_copy(backbone: PreTrainedModel) -> PreTrainedModel:
    """An fp32 copy, whose own forward pass computes what the packed one does."""
    backbone = copy.deepcopy(backbone).float()
    if getattr(backbone.config, "attn_logit_softcapping", None):  # SDPA may leave out Gemma's cap.
        backbone.set_attn_implementation("eager")
    return backbone


def _with_backbone(model: PromptModel, backbone: PreTrainedModel, name: str) -> PromptModel:
    """A new model that has the tasks of `model`, on a backbone that is given the name."""
    backbone.name_or_path = backbone.config.name_or_path = name
    renamed = PromptModel(backbone, model.tokenizer)
    for task_name, task in model.tasks.items():
        renamed.add_task(task_name, task, model.bound_task(task_name).encoder)
    return renamed


def _check_tunable(model: PromptModel, task: str) -> None:
    if model.bound_task(task).encoder is not None:
        raise SoftpromptError(
            f"{task!r} has a learned prompt, but a backbone is tuned on a hard one. "
            "Add the task with no encoder, or train the prompt with sp.Trainer."
        )
    if model.bound_task(task).prompt().label_vectors is not None:
        raise SoftpromptError(
            f"{task!r} answers with label vectors, but a backbone is tuned on its words alone. "
            "Add the task with an encoder, such as sp.PrefixTuning(), and use sp.Trainer."
        )
    devices = {weight.device for weight in model.backbone.parameters()}
    if getattr(model.backbone, "is_quantized", False) or len(devices) > 1:
        raise SoftpromptError(
            "Quantised or spread-out weights can't be tuned. Load the backbone whole on one device."
        )


@torch.no_grad()
def _default_learning_rate(backbone: PreTrainedModel) -> float:
    matrices = [weight for weight in backbone.parameters() if weight.ndim > 1]
    rms = [matrix.norm().item() / math.sqrt(matrix.numel()) for matrix in matrices]
    return RELATIVE_LEARNING_RATE * statistics.median(rms)


def _stamp(backbone: PreTrainedModel) -> str:
    """A hash of the tuned weights, which may have moved too little for a fingerprint to tell."""
    state = hashlib.sha256()
    for weight in backbone.parameters():
        if not weight.isfinite().all():
            raise SoftpromptError("Tuning made the weights NaN. Try a lower learning_rate.")
        state.update(weight.detach().cpu().contiguous().numpy().data)
    return state.hexdigest()[:16]
