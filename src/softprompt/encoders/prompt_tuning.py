"""Prompt tuning (Lester, Al-Rfou and Constant, 2021)."""

from torch import nn

from softprompt.encoders import init as initialisers
from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.reparameterization import Reparameterized


def default_length(setting: Setting) -> int:
    """More embeddings learn faster, and cost next to nothing where rows share them."""
    return 64 if setting.shared else 20


class PromptTuning(PromptEncoder):
    """Learn `length` input embeddings directly, starting from `init`.

    Args:
        length: The number of embeddings: by default 64 where they lead on a decoder, or else 20.
        init: Where they start; one of the functions in `sp.init`.
        before_bos: Put leading tokens before the model's BOS, which is where PEFT has them.
        label_vectors: Also learn an output vector for each label, so that one position scores
            them all. By default this is done only where the task or the backbone needs it.
        seed: Seeds whatever the start draws at random.
    """

    learning_rate = 0.15

    def __init__(
        self,
        length: int | None = None,
        *,
        init: initialisers.Initialiser = initialisers.task,
        before_bos: bool = False,
        label_vectors: bool | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed, label_vectors=label_vectors)
        self.before_bos = bool(before_bos)
        self.init = initialisers.checked(init)

    def build(self, setting: Setting) -> None:
        self.choose_length(setting, default_length(setting))
        self.embeddings = Reparameterized(self.init(setting, self.length))

    def token_parameters(self) -> list[nn.Parameter]:
        return [self.embeddings.delta]

    def forward(self) -> Prompt:
        return Prompt(embeddings=self.embeddings(), before_bos=self.before_bos)
