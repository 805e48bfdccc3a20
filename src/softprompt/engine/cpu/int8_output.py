"""The output layer of an int8 model while it decodes.

A step of decoding is as slow as reading the weights, and an fp32 output layer is often larger
than all the 8-bit layers together. So an 8-bit copy estimates every logit, and the likeliest
tokens' logits are then computed from their fp32 rows.
"""

import torch
from torch import Tensor, nn

from softprompt.engine.cpu.int8 import integer_matmul, quantize_rows
from softprompt.engine.cpu.prepacking import PrepackedWeight

NUM_EXACT_TOKENS = 64


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A `[vocabulary, features]` weight in int8, and its `[vocabulary]` scales."""
    rounded, scale = quantize_rows(weight.clone())
    return rounded, scale.squeeze(1)


def shortlisted_logits(
    layer: nn.Linear, rounded: PrepackedWeight[tuple[Tensor, Tensor]], x: Tensor
) -> Tensor:
    """Stands in for the output layer's `forward`. `rounded` keeps what `round_weight` gives."""
    states = x.reshape(-1, layer.in_features)  # [rows, features]
    weight, weight_scale = rounded.get(layer.weight)

    # A few features are hundreds of times the rest, so what rounding loses gets a row of its own.
    coarse, coarse_scale = quantize_rows(states.clone())
    fine, fine_scale = quantize_rows(states - coarse * coarse_scale)
    products = integer_matmul(torch.cat([coarse, fine]), weight.T)  # [2 * rows, vocabulary]
    logits, correction = products.chunk(2)
    logits.mul_(coarse_scale).addcmul_(correction, fine_scale).mul_(weight_scale)
    if layer.bias is not None:
        logits += layer.bias

    num_exact = min(NUM_EXACT_TOKENS, layer.out_features)
    tokens = logits.topk(num_exact, sorted=False).indices  # [rows, tokens]
    exact = (layer.weight[tokens] * states[:, None]).sum(2)  # [rows, tokens]
    if layer.bias is not None:
        exact += layer.bias[tokens]
    logits.scatter_(1, tokens, exact)
    return logits.view(*x.shape[:-1], layer.out_features)
