"""Run batches as forests of tokens. The only package that knows transformers' internals."""

from softprompt.engine.backends import deterministic
from softprompt.engine.batching import TokenCounter, batches, sharing_order, split_rows, text_groups
from softprompt.engine.compaction import compact_prefix
from softprompt.engine.decoding import DecodeBatch, PackedDecodeBatch, new_decode_batch
from softprompt.engine.label_features import LabelFeatures, embed_texts, label_features
from softprompt.engine.loading import load, wrap
from softprompt.engine.objectives import losses
from softprompt.engine.packed_runner import PackedRunner
from softprompt.engine.padded.runner import PaddedRunner
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner
from softprompt.engine.sampling import choose_next_tokens
from softprompt.engine.scoring import scores, scores_of_states
from softprompt.engine.sequence import GenerationRequest, SequenceGroup
from softprompt.engine.token_distributions import token_log_probs

__all__ = [
    "DecodeBatch",
    "GenerationRequest",
    "HiddenStates",
    "LabelFeatures",
    "ModelInput",
    "ModelRunner",
    "PackedDecodeBatch",
    "PackedRunner",
    "PaddedRunner",
    "SequenceGroup",
    "TokenCounter",
    "batches",
    "choose_next_tokens",
    "compact_prefix",
    "deterministic",
    "embed_texts",
    "label_features",
    "load",
    "losses",
    "new_decode_batch",
    "scores",
    "scores_of_states",
    "sharing_order",
    "split_rows",
    "text_groups",
    "token_log_probs",
    "wrap",
]
