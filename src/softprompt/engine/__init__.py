"""Run batches as forests of tokens. The only package that knows transformers' internals."""

from softprompt.engine.backends import deterministic
from softprompt.engine.batching import TokenCounter, batches, count_tokens, split, split_rows
from softprompt.engine.decoding import Scheduler, generate
from softprompt.engine.loading import load, wrap
from softprompt.engine.packed_runner import PackedRunner
from softprompt.engine.padded_runner import PaddedRunner
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.sampling import Decode, GenerationRequest, SequenceGroup
from softprompt.engine.scoring import losses, scores

__all__ = [
    "Decode",
    "GenerationRequest",
    "ModelInput",
    "ModelRunner",
    "PackedRunner",
    "PaddedRunner",
    "Scheduler",
    "SequenceGroup",
    "TokenCounter",
    "batches",
    "count_tokens",
    "deterministic",
    "generate",
    "load",
    "losses",
    "scores",
    "split",
    "split_rows",
    "wrap",
]
