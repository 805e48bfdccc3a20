"""Run batches as forests of tokens. The only package that knows transformers' internals."""

from softprompt.engine.backbones import Backbone, Row
from softprompt.engine.decoding import Decoding, generate
from softprompt.engine.loading import load, wrap
from softprompt.engine.scoring import batches, losses, scores, split
from softprompt.engine.search import Decode, Request, Search

__all__ = [
    "Backbone",
    "Decode",
    "Decoding",
    "Request",
    "Row",
    "Search",
    "batches",
    "generate",
    "load",
    "losses",
    "scores",
    "split",
    "wrap",
]
