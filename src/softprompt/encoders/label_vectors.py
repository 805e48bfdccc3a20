"""Label vectors: learned output embeddings that take the label words' place, for any method."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LabelHead(nn.Module):
    """A vector for each label and, where the task or the backbone needs it, a bias.

    Like a prompt, the vectors are learned as `origin + scale * delta`, where `delta` begins at 0.

    Args:
        vectors: `[labels, features]`, where they start.
        bias: `[labels]`, or None for a head that has no bias.
        is_learned: For each label, whether an earlier prompt learned its start. The trainer fits
            the others to the training rows before its first step.
    """

    scale: Tensor
    origin: Tensor
    mean_direction: Tensor

    def __init__(self, vectors: Tensor, bias: Tensor | None, is_learned: Sequence[bool]) -> None:
        super().__init__()
        self.is_learned = list(is_learned)
        # Checkpoints of format 1 hold these three tensors, in this order.
        self.delta = nn.Parameter(torch.zeros_like(vectors))
        self.register_buffer("scale", _rms(vectors))
        self.register_buffer("origin", vectors.detach().clone())
        self.bias = None
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().clone())
            self.register_buffer("mean_direction", torch.zeros_like(vectors[0]))

    @property
    def is_untrained(self) -> bool:
        """Whether no step has moved the vectors yet."""
        return not self.delta.any()

    def forward(self) -> Tensor:
        """Return the `[labels, features]` vectors."""
        delta: Tensor = self.delta
        if self.bias is not None:
            # All rows' features share a large mean. A step along it would only do the bias's
            # work, and so coarsely as to drown what tells one row from another.
            along_mean = delta @ self.mean_direction  # [labels]
            delta = delta - torch.outer(along_mean, self.mean_direction)
        return torch.addcmul(self.origin, self.scale, delta)

    @torch.no_grad()
    def restart(
        self, vectors: Tensor, bias: Tensor, mean_features: Tensor, step_scale: float
    ) -> None:
        """Start from `[labels, features]` vectors that were fitted to rows, and from their bias.

        `mean_features`, `[features]`, is the mean of what the vectors were compared with.
        `step_scale` is their learning rate as a share of the prompt's.
        """
        assert self.bias is not None
        self.origin.copy_(vectors)
        self.scale.copy_(_rms(vectors) * step_scale)
        self.delta.zero_()
        self.bias.copy_(bias)
        self.mean_direction.copy_(F.normalize(mean_features, dim=0))

    @torch.no_grad()
    def move_to(self, vectors: Tensor, bias: Tensor) -> None:
        """Take these `[labels, features]` vectors and their bias, and still count as trained."""
        assert self.bias is not None
        self.origin.add_(vectors - self())
        self.bias.copy_(bias)


def _rms(vectors: Tensor) -> Tensor:
    """`[1, 1]`: the size of the vectors' values, or 1 if they are all zero."""
    rms = vectors.detach().square().mean((0, 1), keepdim=True).sqrt()
    return torch.where(rms > 0, rms, 1.0)
