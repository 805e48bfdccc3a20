"""Learn a change to a good start, in units of the start's own scale."""

import torch
from torch import Tensor, nn


class Reparameterized(nn.Module):
    """A tensor that is learned as `start + rms(start) * change`, where the change begins at zero.

    Backbones' activations differ in scale a hundredfold, between models and between layers.
    Measuring steps against that scale lets one learning rate suit them all.

    The change is the parameter `delta` itself. With a `network`, it is `network(delta)` less the
    network's first output, so the tensor still begins exactly at `start`, with no fitting.

    Args:
        start: `[rows, width]` vectors, or a `[layers, 2, length, heads, head_size]` prefix.
        network_input: The first value of `delta`, if there is a network.
        network: A module that maps `network_input` to a tensor of the shape of `start`.
        shrink: Begin at this share of `start`, with steps that are as large as ever.
    """

    origin: Tensor
    scale: Tensor

    def __init__(
        self,
        start: Tensor,
        network_input: Tensor | None = None,
        network: nn.Module | None = None,
        shrink: float = 1.0,
    ) -> None:
        super().__init__()
        if network_input is None:
            network_input = torch.zeros_like(start)
        # Checkpoints hold these tensors, in this order.
        self.register_buffer("scale", rms(start))
        self.delta = nn.Parameter(network_input)
        self.network = nn.Identity() if network is None else network
        self.register_buffer("origin", torch.empty_like(start))
        self.restart(shrink * start, rms(start))

    def forward(self) -> Tensor:
        return torch.addcmul(self.origin, self.scale, self.network(self.delta))

    @torch.no_grad()
    def restart(self, start: Tensor, scale: Tensor) -> None:
        """Become `start`, and from now on measure the change in units of `scale`."""
        self.scale.copy_(scale)
        self.origin.copy_(start.to(self.origin) - self.scale * self.network(self.delta))


def rms(start: Tensor) -> Tensor:
    """The size of the values, or 1 if they are all zero, in a shape that broadcasts over them."""
    # Vectors have one scale. A prefix has one for each layer's keys and one for its values.
    scale_dims = (0, 1) if start.ndim == 2 else (2, 3, 4)
    size = start.square().mean(scale_dims, keepdim=True).sqrt()
    return torch.where(size > 0, size, 1.0)
