"""Run batches as forests of tokens. The only package that knows transformers' internals."""

from softprompt.engine.decoding import Scheduler, generate
from softprompt.engine.loading import load, wrap
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.sampling import Decode, GenerationRequest, SequenceGroup
from softprompt.engine.scoring import batches, losses, scores, split

__all__ = [
    "Decode",
    "GenerationRequest",
    "ModelInput",
    "ModelRunner",
    "Scheduler",
    "SequenceGroup",
    "batches",
    "generate",
    "load",
    "losses",
    "scores",
    "split",
    "wrap",
]
