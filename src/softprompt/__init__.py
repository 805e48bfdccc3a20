"""Teach a frozen language model a task by learning only a prompt."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from softprompt.errors import SoftpromptError, SoftpromptWarning

if TYPE_CHECKING:
    from softprompt import recipes
    from softprompt.encoders import (
        PrefixTuning,
        Prompt,
        PromptEncoder,
        PromptTuning,
        PTuning,
        Setting,
        init,
    )
    from softprompt.model import PromptModel
    from softprompt.tasks import Task
    from softprompt.training import Trainer

__version__ = "0.1.0"
__all__ = [
    "PTuning",
    "PrefixTuning",
    "Prompt",
    "PromptEncoder",
    "PromptModel",
    "PromptTuning",
    "Setting",
    "SoftpromptError",
    "SoftpromptWarning",
    "Task",
    "Trainer",
    "init",
    "recipes",
]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, and `softprompt --help` has no use for it.
    if name in ("recipes", "serve"):
        return import_module(f"softprompt.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'softprompt' has no attribute {name!r}")
    home = {"PromptModel": "model", "Task": "tasks", "Trainer": "training"}.get(name, "encoders")
    return getattr(import_module(f"softprompt.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
