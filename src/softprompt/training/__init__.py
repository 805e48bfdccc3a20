"""The training loop, and what it keeps."""

from softprompt.training.history import History
from softprompt.training.holdout import hold_out
from softprompt.training.trainer import Trainer
from softprompt.training.validation import EvalResult, validate

__all__ = ["EvalResult", "History", "Trainer", "hold_out", "validate"]
