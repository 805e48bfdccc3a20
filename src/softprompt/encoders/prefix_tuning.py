"""Prefix tuning (Li and Liang, 2021)."""

import torch
from torch import Tensor, nn

from softprompt.encoders import init as initialisers
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.reparameterization import Reparameterized
from softprompt.errors import SoftpromptError, require_count
from softprompt.tasks.verbalizer import MANY_LABELS


class PrefixTuning(PromptEncoder):
    """Learn keys and values at every layer of every attention site.

    They start as those that the backbone itself computes for `init`'s tokens.

    Args:
        mlp: Learn each site's prefix through an MLP, which is dropped on saving.
        hidden: That MLP's width.
        decoder_only: On an encoder-decoder, leave out the encoder and cross-attention, as PEFT
            does. No gradient then passes through the encoder.
        label_vectors: Also learn an output vector per label, started from its words, so that one
            position scores every label. By default this is done for more than 20 labels.
    """

    learning_rate = 0.06

    def __init__(
        self,
        length: int | None = None,
        *,
        mlp: bool = False,
        hidden: int = 128,
        decoder_only: bool = False,
        label_vectors: bool | None = None,
        init: initialisers.Initialiser = initialisers.task,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed)
        require_count("hidden", hidden, most=2**16)
        self.mlp = mlp
        self.decoder_only = bool(decoder_only)
        self.hidden = hidden
        self.label_vectors = label_vectors
        self.init = initialisers.checked(init)
        if mlp:
            self.learning_rate = 0.002

    def build(self, setting: Setting) -> None:
        self.choose_length(setting, 32)
        self.sites = nn.ModuleDict()
        starts = setting.activations(self.init(setting, self.length))
        if self.decoder_only:
            if "decoder" not in starts:
                raise SoftpromptError("A masked LM has no decoder. Leave decoder_only out.")
            starts = {"decoder": starts["decoder"]}
        for site, start in starts.items():
            if self.mlp:
                seeds = torch.randn(self.length, self.hidden)
                self.sites[site] = Reparameterized(
                    start, seeds, _MLP(self.hidden, *setting.sites[site])
                )
            else:
                self.sites[site] = Reparameterized(start)
        words = setting.label_words
        wanted = len(words) > MANY_LABELS if self.label_vectors is None else self.label_vectors
        means = [setting.embed_output(setting.tokenize(word)).mean(0) for word in words if wanted]
        self.labels = Reparameterized(torch.stack(means)) if means else None

    def token_parameters(self) -> list[nn.Parameter]:
        return [] if self.mlp else list(self.sites.parameters())

    def forward(self) -> Prompt:
        prefixes = {site: prefix() for site, prefix in self.sites.items()}
        vectors = self.labels() if self.labels else None
        return Prompt(prefixes=prefixes, label_vectors=vectors, shifts=self.decoder_only)


class _MLP(nn.Module):
    def __init__(self, hidden: int, layers: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.shape = (layers, 2, heads, head_size)
        self.inner = nn.Linear(hidden, hidden)
        self.outer = nn.Linear(hidden, layers * 2 * heads * head_size)

    def forward(self, seeds: Tensor) -> Tensor:
        return self.outer(self.inner(seeds).tanh()).unflatten(1, self.shape).movedim(0, 2)
