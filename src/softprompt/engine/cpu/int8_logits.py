"""An output layer for generating in int8: every logit in 8 bits, and then the highest in fp32.

Reading the fp32 output layer would take a quarter of each step on GPT-2. Rounding it alone would
change which token wins, since the highest logits are often closer than the rounding's error.
"""

import torch
from torch import Tensor, nn

from softprompt.engine.cpu import int8
from softprompt.engine.cpu.linear import is_plain_linear
from softprompt.engine.patching import override
from softprompt.engine.weight_changes import version_of

NUM_EXACT_LOGITS = 64
"""Enough for the usual values of `top_k`, and for the server's `top_logprobs`."""
MIN_WEIGHT_ELEMENTS = 2**22
"""A smaller layer stays in the processor's cache, and the second stage would cost more."""


def pays(layer: nn.Linear) -> bool:
    """Whether this is the large output layer of an int8 model, on a processor that suits it."""
    if int8.INPUT_RMS not in vars(layer) or not is_plain_linear(layer):
        return False
    return int8.has_fast_int8() and layer.weight.numel() >= MIN_WEIGHT_ELEMENTS


def use_in(layer: nn.Linear) -> None:
    """Make a cloned output layer compute in two stages. Its 8-bit copy is made on first use."""
    override(layer, _two_stage_logits, _RoundedCopy())


class _RoundedCopy:
    """An output layer in 8 bits, which is made again if the layer's weights change."""

    def __init__(self) -> None:
        self._latest: tuple[int, int8.Int8Weights] | None = None

    def of(self, layer: nn.Linear) -> int8.Int8Weights:
        version = version_of([layer.weight])
        if self._latest is None or self._latest[0] != version:
            input_rms = vars(layer)[int8.INPUT_RMS]
            with torch.inference_mode(False):
                self._latest = version, int8.Int8Weights([layer], input_rms)
        return self._latest[1]


def _two_stage_logits(layer: nn.Linear, rounded: _RoundedCopy, states: Tensor) -> Tensor:
    """From `[..., features]` to `[..., vocabulary]`."""
    [logits] = rounded.of(layer).forward(states)
    highest, token_ids = logits.topk(NUM_EXACT_LOGITS, sorted=False)  # Each [..., exact].
    embeddings = torch.embedding(layer.weight, token_ids)  # [..., exact, features]
    exact = embeddings.mul_(states.unsqueeze(-2)).sum(-1).to(logits.dtype)  # [..., exact]
    if layer.bias is not None:
        exact += layer.bias[token_ids]
    # Much of the error is common to all tokens, and would bias sampling for or against the rest.
    logits += (exact - highest).mean(-1, keepdim=True)
    return logits.scatter_(-1, token_ids, exact)
