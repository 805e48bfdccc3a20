"""Run batches as forests of tokens. The only package that knows transformers' internals."""

from softprompt.engine.backbones import Backbone, Row
from softprompt.engine.decoding import generate
from softprompt.engine.identity import Identity
from softprompt.engine.loading import load, wrap
from softprompt.engine.scoring import batches, losses, scores, split
from softprompt.engine.search import Request

__all__ = [
    "Backbone",
    "Identity",
    "Request",
    "Row",
    "batches",
    "generate",
    "load",
    "losses",
    "scores",
    "split",
    "wrap",
]
