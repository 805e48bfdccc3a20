"""What several recipes do with a model's tasks."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile
from softprompt.model import PromptModel
from softprompt.tasks import Task
from softprompt.tasks.answers import Labels, Regression

PromptSource = str | os.PathLike[str]
"""The name of a loaded task, the path of a prompt file, or a Hub id."""


def unused_name() -> str:
    """Return a task name that neither the user nor another thread has taken."""
    return f"trial-{secrets.token_hex(8)}"


@contextmanager
def temporary_task(
    model: PromptModel, task: Task, encoder: PromptEncoder | None = None
) -> Iterator[str]:
    """Add a task until the `with` block ends, and yield its name."""
    name = unused_name()
    model.add_task(name, task, encoder)
    try:
        yield name
    finally:
        model.remove_task(name)


def read_prompt(model: PromptModel, source: PromptSource) -> PromptFile:
    """Return a copy of a loaded task's prompt, or read one from a file or the Hub."""
    if isinstance(source, str) and source in model.tasks:
        return model.prompt_file(source)
    return PromptFile.read(hub.locate(source))


def without_demonstrations(task: Task) -> Task:
    """Return the task with no demonstrations, and without the calibration that offsets them."""
    return task.replace(demonstrations=(), nearest=None, draws=None, calibrate=False)


def has_one_label(task: Task) -> bool:
    """Whether each row has exactly one of the task's labels, or lies nearer one end of a scale."""
    return isinstance(task.answers, Labels | Regression)


def require_one_label(task: Task, purpose: str) -> None:
    """Refuse a task unless it `has_one_label`."""
    if has_one_label(task):
        return
    if not task.labels:
        raise SoftpromptError(f"{purpose} is for tasks with labels. Give the task labels=.")
    raise SoftpromptError(
        f"{purpose} needs one label for each row, but this task's rows may have any number. "
        "Train it with sp.Trainer, whose fit(rows, validation=0.2) holds some rows out."
    )
