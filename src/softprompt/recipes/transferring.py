"""The command line still imports this name."""

from softprompt.recipes import most_similar, start_from

__all__ = ["most_similar", "start_from"]
