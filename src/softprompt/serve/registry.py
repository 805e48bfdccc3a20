"""The tasks that a server answers for, each with its version."""

import hashlib
import json
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from softprompt.bound_task import BoundTask
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel

VERSION_LENGTH = 12


@dataclass(frozen=True)
class ServedTask:
    """One version of a task. A request keeps it to the end, even if the task is replaced.

    Attributes:
        version: The first digits of a SHA-256 hash: of its file, if it has one.
        created: When the version began to be served, in seconds since 1970.
    """

    name: str
    bound_task: BoundTask
    version: str
    created: int


class TaskRegistry(Protocol):
    """Where a server finds its tasks."""

    @property
    def num_skipped(self) -> int:
        """How many files can't be loaded as they are now."""

    def names(self) -> list[str]:
        """The names of the tasks that are served now."""

    def find(self, name: str) -> ServedTask | None:
        """The current version of a task, or None if there is no such task."""

    def watching(self) -> AbstractContextManager[None]:
        """Within this block, the tasks are kept up to date."""


class ModelRegistry:
    """Whatever tasks a model has at the moment."""

    def __init__(self, model: PromptModel, num_skipped: int) -> None:
        self.num_skipped = num_skipped
        self._model = model
        self._known: WeakKeyDictionary[BoundTask, tuple[list[Prompt], str, int]]
        self._known = WeakKeyDictionary()

    def names(self) -> list[str]:
        return list(self._model.tasks)

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.no_grad()
    def find(self, name: str) -> ServedTask | None:
        try:
            bound_task = self._model.bound_task(name)
        except SoftpromptError:
            return None
        # A frozen prompt stays one object, and so is hashed only once.
        prompts = bound_task.prompts()
        known_prompts, version, created = self._known.get(bound_task, ([], "", 0))
        if prompts != known_prompts:
            content = [bound_task.task.to_dict(), [prompt.digest() for prompt in prompts]]
            digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:VERSION_LENGTH]
            if digest != version:
                version, created = digest, int(time.time())
            self._known[bound_task] = (prompts, version, created)
        return ServedTask(name, bound_task, version, created)
