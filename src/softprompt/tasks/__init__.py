"""From rows of text to token ids. Nothing here knows a model."""

from softprompt.tasks.example import Example, Frame, Ids
from softprompt.tasks.generation import Generation
from softprompt.tasks.renderer import Notes, Renderer
from softprompt.tasks.task import Label, Task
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
