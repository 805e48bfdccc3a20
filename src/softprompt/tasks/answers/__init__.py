"""The kinds of answer that a task can have, one in each file. `base.py` has their interface."""

from softprompt.tasks.answers.base import Answers, Label
from softprompt.tasks.answers.choices import Choices
from softprompt.tasks.answers.conversation import Conversation
from softprompt.tasks.answers.labels import Labels, parse_labels
from softprompt.tasks.answers.multi_label import MultiLabel
from softprompt.tasks.answers.regression import Regression
from softprompt.tasks.answers.scored import LabelWords, Scored
from softprompt.tasks.answers.text import Text

__all__ = [
    "Answers",
    "Choices",
    "Conversation",
    "Label",
    "LabelWords",
    "Labels",
    "MultiLabel",
    "Regression",
    "Scored",
    "Text",
    "parse_labels",
]
