"""P-tuning (Liu and others, 2021)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.encoders import init as initialisers
from softprompt.encoders.anchored import Anchored
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.errors import SoftpromptError, brief, require_count


class PTuning(PromptEncoder):
    """Learn input embeddings through a network that is dropped on saving.

    Args:
        network: `"lstm"` for a two-layer bidirectional LSTM and then an MLP, or `"mlp"`.
            All tokens pass through as one sequence, wherever the template puts them.
        hidden: The network's width.
    """

    learning_rate = 0.004

    def __init__(
        self,
        length: int = 20,
        *,
        network: Literal["lstm", "mlp"] = "lstm",
        hidden: int = 256,
        init: initialisers.Initialiser = initialisers.task,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed)
        if network not in ("lstm", "mlp"):
            raise SoftpromptError(f"network must be 'lstm' or 'mlp', but is {brief(network)}.")
        require_count("hidden", hidden, 2, 2**16)
        self.network = network
        self.hidden = hidden - hidden % 2
        self.init = initialisers.checked(init)

    def build(self, setting: Setting) -> None:
        hidden = self.hidden
        network = nn.Sequential(
            nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, setting.width)
        )
        if self.network == "lstm":
            network.insert(0, _BidirectionalLSTM(hidden))
        seeds = torch.randn(self.length, hidden)
        self.embeddings = Anchored(self.init(setting, self.length), seeds, network)

    def forward(self) -> Prompt:
        return Prompt(embeddings=self.embeddings())


class _BidirectionalLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, num_layers=2, bidirectional=True)

    def forward(self, seeds: Tensor) -> Tensor:
        # cuDNN's LSTM has no backward pass in eval mode.
        self.lstm.train()
        # Its outputs start small and alike, and left so, all the tokens learn the same thing.
        return F.layer_norm(self.lstm(seeds)[0], seeds.shape[-1:])
