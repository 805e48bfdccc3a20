"""The training loop, and what it keeps."""

from softprompt.training.history import History
from softprompt.training.trainer import Trainer

__all__ = ["History", "Trainer"]
