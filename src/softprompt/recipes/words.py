"""The command line still imports this name."""

from softprompt.recipes import nearest_words

__all__ = ["nearest_words"]
