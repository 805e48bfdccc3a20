"""Learn a change to a good start, in units of the start's own scale."""

import torch
from torch import Tensor, nn


class Reparameterized(nn.Module):
    """`start + rms(start) * change`, where the change begins at zero.

    Backbones' activations differ in scale a hundredfold, between models and between layers.
    Measuring steps against that scale lets one learning rate suit them all.

    The change is free, or with `seeds` and a `network` it is `network(seeds)`, less its first
    value. So a reparameterised prompt starts exactly at real activations, with no fitting.
    """

    origin: Tensor
    scale: Tensor

    def __init__(
        self, start: Tensor, seeds: Tensor | None = None, network: nn.Module | None = None
    ) -> None:
        super().__init__()
        # One scale for embeddings; for a prefix, one per layer's keys and one per layer's values.
        scale = start.square().mean(tuple(range(start.ndim))[-3:], keepdim=True).sqrt()
        self.register_buffer("scale", torch.where(scale > 0, scale, 1.0))
        self.seeds = nn.Parameter(torch.zeros_like(start) if seeds is None else seeds)
        self.network = network or nn.Identity()
        with torch.no_grad():
            self.register_buffer("origin", start - self.scale * self.network(self.seeds))

    def forward(self) -> Tensor:
        return torch.addcmul(self.origin, self.scale, self.network(self.seeds))
