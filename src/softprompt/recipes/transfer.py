"""Start a prompt from another task's (SPoT; Vu and others, 2022)."""

import os
import random
import warnings
from pathlib import Path

import torch

from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.encoders import PromptEncoder, SavedPrompt
from softprompt.errors import SoftpromptError, SoftpromptWarning, error_context, require_count
from softprompt.files.prompt_file import prompt_paths
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import PromptSource, read_prompt, temporary_task, unused_name
from softprompt.tasks import Task
from softprompt.tasks.rows import map_rows


def start_from(model: PromptModel, source: PromptSource) -> PromptEncoder:
    """Make an encoder that starts as a copy of another task's learned prompt.

    If that prompt has label vectors, a label of the same name in the new task keeps its vector.

    Args:
        model: The model that the new task is for. The prompt must have been made for its backbone.
        source: The name of a loaded task, the path of a prompt file, or a Hub id.

    Returns:
        A trainable encoder, for `model.add_task`.
    """
    file = read_prompt(model, source)
    if not file.tensors or file.is_ensemble:
        kind = "an ensemble" if file.is_ensemble else "a hard prompt"
        raise SoftpromptError(f"Can't start from {source}: it is {kind}. Give one learned prompt.")
    # Loading it checks that it was made for this backbone.
    name = model.load_task(file, unused_name())
    loaded = model.encoder(name)
    model.remove_task(name)
    vector_names = list(file.task.answers.label_vector_words())
    encoder = SavedPrompt(loaded(), loaded.method, labels=vector_names)
    encoder.unfreeze()
    return encoder


@torch.no_grad()
def most_similar(
    model: PromptModel, task: Task, data: Data, folder: str | os.PathLike[str], rows: int = 32
) -> list[tuple[Path, float]]:
    """Rank a folder's prompts by how good a start each would be for a task.

    A prompt's score is the geometric mean of the probabilities that it gives, untrained, to the
    right answers. A file that can't be used on this backbone is skipped with a warning.

    Args:
        model: The model that the task is for.
        task: The task that needs a start.
        data: Rows of that task that hold their answers.
        folder: A folder of prompt files.
        rows: How many rows to sample from the data.

    Returns:
        Pairs of a file's path and its score, from 0 to 1, with the best first.
    """
    # SPoT compares the prompts' vectors, but that mostly tells which of them began alike.
    require_count("rows", rows)
    all_rows = read_labelled_rows(data, task)
    sample = random.Random(0).sample(all_rows, min(rows, len(all_rows)))
    if not sample:
        raise SoftpromptError("There are no rows to judge the prompts on.")
    # A bad row must be an error, and not a reason to skip every file.
    map_rows(task.check_row, sample, row_locations(sample))

    scores = {}
    for path in prompt_paths(Path(folder)):
        try:
            encoder = start_from(model, path)
            with error_context(f"Can't use {path}"), temporary_task(model, task, encoder) as name:
                loss = model(model.collate(sample, name)).loss
        except SoftpromptError as error:
            warnings.warn(f"Skipped: {error}", SoftpromptWarning, stacklevel=3)
        else:
            scores[path] = torch.exp(-loss).nan_to_num().item()
    if not scores:
        raise SoftpromptError(f"{folder} has no learned prompt for {model.identity}.")
    return sorted(scores.items(), key=lambda pair: pair[1], reverse=True)
