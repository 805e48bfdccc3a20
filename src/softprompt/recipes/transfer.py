"""Start a prompt from another task's (SPoT; Vu and others, 2022)."""

import os
import random
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, SoftpromptWarning, error_context, require_count
from softprompt.files import sharing
from softprompt.files.prompt_file import PromptFile, prompt_paths
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import prompt_of, temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import map_rows


def start_from(model: PromptModel, source: str | os.PathLike[str]) -> PromptEncoder:
    """An encoder for `add_task` that starts as a loaded task's prompt, a file's or a Hub id's."""
    file = _bare(prompt_of(model, source))
    with error_context(f"Can't start from {source}"):
        if not file.tensors or file.others:
            raise SoftpromptError("expected one learned prompt, but it is hard or an ensemble.")
        encoder = sharing.to_encoder(file, file.task, model.runner)
    assert encoder is not None
    encoder.unfreeze()
    return encoder


@torch.no_grad()
def most_similar(
    model: PromptModel, task: Task, data: Any, folder: str | os.PathLike[str], rows: int = 32
) -> list[tuple[Path, float]]:
    """A folder's prompts for this backbone, each with its likeness to the task, the best first.

    Likeness is the probability that the prompt, as it is, gives to the right answers: their
    geometric mean over a sample of `rows`.
    """
    # The prompts' own vectors would mostly tell which of them began alike.
    every = read_rows(data, task.needs)
    sample = random.Random(0).sample(every, min(require_count("rows", rows), len(every)))
    if not sample:
        raise SoftpromptError("There are no rows to judge the prompts on.")
    map_rows(task.check_row, sample, row_locations(sample))
    likeness = {}
    for path in prompt_paths(Path(folder)):
        try:
            encoder = start_from(model, path)
            with error_context(f"Can't use {path}"), temporary_task(model, task, encoder) as name:
                loss = model(model.collate(sample, name)).loss
            likeness[path] = loss.neg().exp().nan_to_num().item()
        except SoftpromptError as error:
            warnings.warn(f"Skipped: {error}", SoftpromptWarning, stacklevel=3)
    if not likeness:
        raise SoftpromptError(f"{folder} has no learned prompt for {model.runner.identity}.")
    return sorted(likeness.items(), key=lambda pair: -pair[1])


def _bare(file: PromptFile) -> PromptFile:
    """Label vectors belong to the old task's labels."""
    return replace(file, tensors={n: t for n, t in file.tensors.items() if n != "label_vectors"})
