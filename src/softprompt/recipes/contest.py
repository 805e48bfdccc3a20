"""The command line still imports this name."""

from softprompt.recipes import Trial

__all__ = ["Trial"]
