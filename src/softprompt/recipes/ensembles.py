"""Let several prompts for one task vote, in a single batch."""

import dataclasses
import os
from collections.abc import Sequence

from softprompt.errors import SoftpromptError, short_repr
from softprompt.files.prompt_file import MAX_MEMBERS, PromptFile
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import PromptSource, read_prompt


def ensemble(
    model: PromptModel, name: str, members: Sequence[PromptSource], *, replace: bool = False
) -> None:
    """Add a task that answers by the majority vote of several learned prompts.

    Ties go to the label with the higher mean probability. The prompts are copied, so training one
    of them further does not change the ensemble.

    Args:
        model: The model that gains the task.
        name: The name of the new task.
        members: Names of loaded tasks, prompt files or Hub ids. They need the same task, method,
            length and backbone.
        replace: Allow `name` to be that of an existing task.
    """
    if isinstance(members, str | os.PathLike) or not 2 <= len(members) <= MAX_MEMBERS:
        raise SoftpromptError(
            f"Expected a list of 2 to {MAX_MEMBERS} prompts, but found {short_repr(members)}."
        )
    files = [read_prompt(model, member) for member in members]
    first = files[0]
    for member, file in zip(members, files, strict=True):
        if not file.tensors or file.is_ensemble:
            kind = "an ensemble" if file.is_ensemble else "a hard prompt"
            raise SoftpromptError(f"{member} can't vote: it is {kind}. Give learned prompts.")
        if _layout(file) != _layout(first) or not file.backbone.matches(first.backbone):
            raise SoftpromptError(
                f"{member} differs from {members[0]} in its task, method, length or backbone. "
                "Train an ensemble's prompts alike, with different seeds."
            )
    combined = first.with_members([file.tensors for file in files])
    # The first member's training record, scores and temperature are not the ensemble's.
    combined = dataclasses.replace(combined, name=name, run={}, scores={}, temperature=1.0)
    model.load_task(combined, name, replace=replace)


def _layout(file: PromptFile) -> object:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    return file.task, file.placement, shapes
