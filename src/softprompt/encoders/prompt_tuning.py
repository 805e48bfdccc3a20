"""Prompt tuning (Lester, Al-Rfou and Constant, 2021)."""

from softprompt.encoders import init as initialisers
from softprompt.encoders.anchored import Anchored
from softprompt.encoders.base import Prompt, PromptEncoder, Setting


class PromptTuning(PromptEncoder):
    """Learn `length` input embeddings directly, starting from `init`."""

    learning_rate = 0.3

    def __init__(
        self,
        length: int = 20,
        *,
        init: initialisers.Initialiser = initialisers.task,
        seed: int = 0,
    ) -> None:
        super().__init__(length, seed=seed)
        self.init = initialisers.checked(init)

    def build(self, setting: Setting) -> None:
        self.embeddings = Anchored(self.init(setting, self.length))

    def forward(self) -> Prompt:
        return Prompt(embeddings=self.embeddings())
