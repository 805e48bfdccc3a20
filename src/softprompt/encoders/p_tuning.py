"""P-tuning (Liu and others, 2021)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.encoders import init as initialisers
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.prompt_tuning import default_length
from softprompt.encoders.reparameterization import Reparameterized
from softprompt.errors import SoftpromptError, require_count, short_repr


class PTuning(PromptEncoder):
    """Learn input embeddings through a network that is dropped on saving.

    Args:
        length: The number of embeddings: by default 64 where they lead on a decoder, or else 20.
        network: `"lstm"` for a two-layer bidirectional LSTM and then an MLP, or `"mlp"`.
            All tokens pass through as one sequence, wherever the template puts them.
        hidden: The network's width.
        init: Where the embeddings start; one of the functions in `sp.init`.
        before_bos: Put leading tokens before the model's BOS, which is where PEFT has them.
        label_vectors: Also learn an output vector for each label, so that one position scores
            them all. By default this is done only where the task or the backbone needs it.
        seed: Seeds the network's weights, and whatever the start draws at random.
    """

    learning_rate = 0.0005

    def __init__(
        self,
        length: int | None = None,
        *,
        network: Literal["lstm", "mlp"] = "lstm",
        hidden: int = 256,
        init: initialisers.Initialiser = initialisers.task,
        before_bos: bool = False,
        label_vectors: bool | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed, label_vectors=label_vectors)
        if network not in ("lstm", "mlp"):
            raise SoftpromptError(f"network must be 'lstm' or 'mlp', but is {short_repr(network)}.")
        require_count("hidden", hidden, 2, 2**16)
        self.network = network
        self.hidden = hidden - hidden % 2  # Each direction of the LSTM takes half.
        self.before_bos = bool(before_bos)
        self.init = initialisers.checked(init)

    def build(self, setting: Setting) -> None:
        self.choose_length(setting, default_length(setting))
        hidden = self.hidden
        network = nn.Sequential(
            nn.Linear(hidden, hidden), nn.ReLU(), _Output(self.length, hidden, setting.width)
        )
        if self.network == "lstm":
            network.insert(0, _BidirectionalLSTM(hidden))
        network_input = torch.randn(self.length, hidden)
        start = self.init(setting, self.length)  # [length, width]
        self.embeddings = Reparameterized(start, network_input, network)

    def token_parameters(self) -> list[nn.Parameter]:
        return [module.vectors for module in self.modules() if isinstance(module, _Output)]

    def forward(self) -> Prompt:
        return Prompt(embeddings=self.embeddings(), before_bos=self.before_bos)


class _BidirectionalLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, num_layers=2, bidirectional=True)

    def forward(self, inputs: Tensor) -> Tensor:
        # cuDNN's LSTM has no backward pass in eval mode.
        self.lstm.train()
        outputs, _ = self.lstm(inputs)  # [length, hidden]
        # Its outputs start small and alike, and left so, all the tokens learn the same thing.
        return F.layer_norm(outputs, outputs.shape[-1:])


class _Output(nn.Module):
    """A linear layer that holds an embedding for each hidden unit."""

    def __init__(self, length: int, hidden: int, width: int) -> None:
        super().__init__()
        # The layers before need a low rate. This makes up for it, whatever the sizes.
        self.gain = 1280 * min(length, hidden) ** 0.5 / hidden
        self.vectors = nn.Parameter(torch.randn(hidden, width) / (3 * hidden) ** 0.5 / self.gain)

    def forward(self, features: Tensor) -> Tensor:
        # ReLU's outputs share a large mean, which would move all the tokens as one.
        mean = features.mean(0) * (1 - len(features) ** -0.5)
        return self.gain * (features - mean) @ self.vectors
