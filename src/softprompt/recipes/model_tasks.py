"""What recipes share in handling a model's tasks."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from softprompt.encoders import PromptEncoder
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile
from softprompt.model import PromptModel
from softprompt.tasks import Task


@contextmanager
def temporary_task(
    model: PromptModel, task: Task, encoder: PromptEncoder | None = None
) -> Iterator[str]:
    """Add a task for the time being, and yield its name."""
    name = f"trial-{secrets.token_hex(8)}"
    model.add_task(name, task, encoder)
    try:
        yield name
    finally:
        model.remove_task(name)


def prompt_of(model: PromptModel, source: str | os.PathLike[str]) -> PromptFile:
    """From a loaded task's name, a file or a Hub id."""
    if isinstance(source, str) and source in model.tasks:
        return model.prompt_file(source)
    return PromptFile.read(hub.locate(source))
