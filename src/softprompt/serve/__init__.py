"""Serve a model's tasks over HTTP. This needs the `serve` extra."""

from softprompt.serve.app import create_app
from softprompt.serve.folder import PromptFolder
from softprompt.serve.limits import Limits

__all__ = ["Limits", "PromptFolder", "create_app"]
