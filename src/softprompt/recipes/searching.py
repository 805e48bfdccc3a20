"""The command line still imports this name."""

from softprompt.recipes import search

__all__ = ["search"]
