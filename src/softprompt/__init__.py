"""Teach a frozen language model a task by learning only a prompt."""

from importlib import import_module
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError, SoftpromptWarning

__version__ = "0.2.0"
__all__ = [
    "DataFile",
    "PTuning",
    "PrefixTuning",
    "Prompt",
    "PromptClassifier",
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

_SUBPACKAGES = ("recipes", "serve")
_MODULE_OF = {
    "DataFile": "data.data_file",
    "PTuning": "encoders",
    "PrefixTuning": "encoders",
    "Prompt": "encoders",
    "PromptClassifier": "classifier",
    "PromptEncoder": "encoders",
    "PromptModel": "model",
    "PromptTuning": "encoders",
    "Setting": "encoders",
    "Task": "tasks",
    "Trainer": "training",
    "init": "encoders",
}

if TYPE_CHECKING:
    from softprompt import recipes

    # It is left out of `__all__`, since it needs the `serve` extra.
    from softprompt import serve as serve
    from softprompt.classifier import PromptClassifier
    from softprompt.data.data_file import DataFile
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
else:
    # Names are imported on first use: torch takes seconds, and `softprompt --help` has no use
    # for it. Type checkers don't see this function, and so still catch a misspelt name.
    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return import_module(f"softprompt.{name}")
        if name in _MODULE_OF:
            return getattr(import_module(f"softprompt.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module 'softprompt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
