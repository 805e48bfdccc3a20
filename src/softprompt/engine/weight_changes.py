"""Notice that frozen weights have changed, so that nothing derived from them is used again."""

from collections.abc import Iterable

import torch
from torch import Tensor

from softprompt.engine import quirks

WEIGHT_SAMPLES = 4


@torch.no_grad()
def version_of(weights: Iterable[Tensor | None]) -> int:
    """A number that changes when the weights are changed in place, replaced, cast or moved.

    torch counts in-place operations, except those on `.data`, by which a LoRA is merged.
    So a few values of every matrix are read as well.
    """
    marks: list[object] = []
    samples: dict[torch.device, list[Tensor]] = {}
    for weight in weights:
        # Quantised and offloaded weights have no values to compare.
        if weight is None or quirks.is_quantized(weight) or weight.is_meta:
            continue
        marks.append(weight.data_ptr())
        if not weight.is_inference():  # Such a tensor has no counter.
            marks.append(weight._version)
        if weight.ndim > 1 and weight.numel() >= WEIGHT_SAMPLES:
            sample = weight.as_strided((WEIGHT_SAMPLES,), (1,))
            samples.setdefault(weight.device, []).append(sample)
    for device, parts in samples.items():
        marks.append((device, torch.cat(parts).float().cpu().numpy().tobytes()))
    return hash(tuple(marks))
