"""Prefix tuning (Li and Liang, 2021)."""

from typing import cast

import torch
from torch import Tensor, nn

from softprompt.encoders import init as initialisers
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.reparameterization import Reparameterized, rms
from softprompt.errors import SoftpromptError, require_count
from softprompt.tasks.verbalizer import MANY_LABELS

DEFAULT_LENGTH = 32
SENTENCE_ENCODER_LENGTH = 16
SENTENCE_ENCODER_LEARNING_RATE = 0.15
SENTENCE_ENCODER_SHRINK = 0.1
"""Keys near zero draw little attention, and values near zero add little. So an untrained prefix
leaves a sentence's embedding nearly as it was."""
NEUTRAL_STEP_FACTOR = 2.0
"""A neutral prefix has to grow before it has any effect, so its steps are this much longer."""


class PrefixTuning(PromptEncoder):
    """Learn keys and values at every layer of every attention site.

    They start from those that the backbone itself computes for `init`'s tokens. With the default
    `init` they are weakened, so that an untrained task answers nearly as its hard prompt does. The
    trainer restores them unless the rows are few, since a long run then learns faster.

    Args:
        length: The number of keys and values at each layer; by default 32, or 16 on a
            sentence encoder.
        mlp: Learn each site's prefix through an MLP, which is dropped on saving.
        hidden: That MLP's width.
        decoder_only: On an encoder-decoder, leave out the encoder and cross-attention, as PEFT
            does. No gradient then passes through the encoder.
        read_once: Let the plain backbone read each row up to the end of the template's last
            field. Only the closing words and the answer then see the prefix, so tasks share one
            reading of a row, and no gradient passes through the text.
        label_vectors: Also learn an output vector for each label, so that one position scores
            them all. By default this is done for more than 20 labels, and wherever the task or
            the backbone needs it.
        init: The tokens to start from; one of the functions in `sp.init`.
        seed: Seeds the MLP's weights, and whatever the start draws at random.
    """

    learning_rate = 0.06

    def __init__(
        self,
        length: int | None = None,
        *,
        mlp: bool = False,
        hidden: int = 128,
        decoder_only: bool = False,
        read_once: bool = False,
        label_vectors: bool | None = None,
        init: initialisers.Initialiser = initialisers.task,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed, label_vectors=label_vectors)
        require_count("hidden", hidden, 1, 2**16)
        self.mlp = mlp
        self.decoder_only = bool(decoder_only)
        self.read_once = bool(read_once)
        self.hidden = hidden
        self._full_starts: dict[str, Tensor] = {}
        self._neutral_starts: dict[str, Tensor] = {}
        self.init = initialisers.checked(init)
        if mlp:
            self.learning_rate = 0.002

    def build(self, setting: Setting) -> None:
        if setting.kind == "sentence-encoder":
            self.choose_length(setting, SENTENCE_ENCODER_LENGTH)
            shrink = SENTENCE_ENCODER_SHRINK
            if self.learning_rate == PrefixTuning.learning_rate:
                self.learning_rate = SENTENCE_ENCODER_LEARNING_RATE
        else:
            self.choose_length(setting, DEFAULT_LENGTH)
            shrink = 1.0
        self.sites = nn.ModuleDict()
        embeddings = self.init(setting, self.length)  # [length, width]
        starts = setting.activations(embeddings)
        if self.decoder_only:
            if "decoder" not in starts:
                raise SoftpromptError(
                    "This backbone has no decoder that can take a prefix. Leave decoder_only out."
                )
            starts = {"decoder": starts["decoder"]}
        for site, start in starts.items():
            if self.mlp:
                network_input = torch.randn(self.length, self.hidden)
                network = _MLP(self.hidden, *setting.sites[site])
                self.sites[site] = Reparameterized(start, network_input, network, shrink)
            else:
                self.sites[site] = Reparameterized(start, shrink=shrink)

        # Tokens that the user chose are meant to have their effect.
        if self.init is initialisers.task and shrink == 1 and setting.neutral_activations:
            self._full_starts = starts
            neutral_starts = setting.neutral_activations(embeddings)
            self._neutral_starts = {site: neutral_starts[site] for site in starts}
            self.choose_start(has_few_rows=True)

    def choose_start(self, has_few_rows: bool) -> None:
        for site, full_start in self._full_starts.items():
            prefix = cast(Reparameterized, self.sites[site])
            if has_few_rows:
                prefix.restart(self._neutral_starts[site], NEUTRAL_STEP_FACTOR * rms(full_start))
            else:
                prefix.restart(full_start, rms(full_start))

    def wants_label_vectors(self, setting: Setting) -> bool:
        if self.label_vectors is None:
            return len(setting.label_words) > MANY_LABELS  # Scoring their words would be slow.
        return self.label_vectors

    def token_parameters(self) -> list[nn.Parameter]:
        return [] if self.mlp else list(self.sites.parameters())

    def forward(self) -> Prompt:
        prefixes = {site: prefix() for site, prefix in self.sites.items()}
        return Prompt(prefixes=prefixes, shifts=self.decoder_only, read_once=self.read_once)


class _MLP(nn.Module):
    def __init__(self, hidden: int, layers: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.shape = (layers, 2, heads, head_size)
        self.inner = nn.Linear(hidden, hidden)
        self.outer = nn.Linear(hidden, layers * 2 * heads * head_size)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.inner(inputs).tanh()  # [length, hidden]
        prefix = self.outer(hidden).unflatten(
            1, self.shape
        )  # [length, layers, 2, heads, head_size]
        return prefix.movedim(0, 2)  # [layers, 2, length, heads, head_size]
