"""From rows of text to token ids. Nothing here knows a model."""

from softprompt.tasks.answers import Label
from softprompt.tasks.example import Example, ModelSpec, TokenIds
from softprompt.tasks.generation import GenerationOptions
from softprompt.tasks.renderer import Renderer
from softprompt.tasks.task import Task
from softprompt.tasks.truncation import TruncationStats
from softprompt.tasks.vocabulary import Vocabulary

__all__ = [
    "Example",
    "GenerationOptions",
    "Label",
    "ModelSpec",
    "Renderer",
    "Task",
    "TokenIds",
    "TruncationStats",
    "Vocabulary",
]
