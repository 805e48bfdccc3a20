"""From rows of text to token ids. Nothing here knows a model."""

from softprompt.tasks.answers import Label
from softprompt.tasks.example import Example, Frame, Ids
from softprompt.tasks.fitting import Notes
from softprompt.tasks.generation import Generation
from softprompt.tasks.renderer import Renderer
from softprompt.tasks.task import Task
from softprompt.tasks.vocabulary import Vocabulary

__all__ = [
    "Example",
    "Frame",
    "Generation",
    "Ids",
    "Label",
    "Notes",
    "Renderer",
    "Task",
    "Vocabulary",
]
