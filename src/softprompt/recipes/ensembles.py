"""Let several prompts for one task vote, in a single batch."""

import dataclasses
import os
from collections.abc import Sequence

from softprompt.errors import SoftpromptError, short_repr
from softprompt.files import sharing
from softprompt.files.prompt_file import MOST_MEMBERS, PromptFile
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import prompt_of


def ensemble(
    model: PromptModel,
    name: str,
    members: Sequence[str | os.PathLike[str]],
    *,
    replace: bool = False,
) -> None:
    """Add copies of loaded tasks, files or Hub ids as one task that answers by their majority.

    They need the same task, method and length. Ties go to the higher mean probability.
    """
    if isinstance(members, str | os.PathLike) or not 2 <= len(members) <= MOST_MEMBERS:
        raise SoftpromptError(
            f"Expected a list of 2 to {MOST_MEMBERS} prompts, but found {short_repr(members)}."
        )
    first, *others = files = [prompt_of(model, member) for member in members]
    for member, file in zip(members, files, strict=True):
        if not file.tensors or file.others:
            kind = "an ensemble" if file.others else "a hard prompt"
            raise SoftpromptError(f"{member} can't vote: it is {kind}. Give learned prompts.")
        if _form(file) != _form(first) or not file.backbone.matches(first.backbone):
            raise SoftpromptError(
                f"{member} differs from {members[0]} in its task, method, length or backbone. "
                "Train an ensemble's prompts alike, with different seeds."
            )
    whole = dataclasses.replace(first, others=[file.tensors for file in others])
    encoder = sharing.to_encoder(whole, first.task, model.runner)
    model.add_task(name, first.task, encoder, replace=replace)


def _form(file: PromptFile) -> object:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    return file.task, file.before_bos, file.position_offset, shapes
