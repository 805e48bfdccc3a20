"""Use a task without leaving it in the model."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from softprompt.model import PromptModel
from softprompt.tasks import Task


@contextmanager
def trying(model: PromptModel, task: Task) -> Iterator[str]:
    """Add a hard prompt for the time being, and yield its name."""
    name = f"trial-{secrets.token_hex(8)}"
    model.add_task(name, task)
    try:
        yield name
    finally:
        model.remove_task(name)
