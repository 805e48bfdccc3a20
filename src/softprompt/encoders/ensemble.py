"""Several finished prompts for one task, which vote (Lester, Al-Rfou and Constant, 2021)."""

from collections.abc import Sequence

from torch import nn

from softprompt.encoders.base import Prompt, PromptEncoder, Setting
from softprompt.encoders.saved import SavedPrompt
from softprompt.errors import SoftpromptError


class Ensemble(PromptEncoder):
    """Holds the `members`, whose prompts each answer every row. It can't be trained."""

    is_saved = True

    def __init__(self, members: Sequence[SavedPrompt]) -> None:
        super().__init__(members[0].length)
        self.members = nn.ModuleList(members)
        self.method = members[0].method

    def build(self, setting: Setting) -> None:
        """There is nothing to create."""

    def voters(self) -> list[PromptEncoder]:
        return [member for member in self.members if isinstance(member, PromptEncoder)]

    def forward(self) -> Prompt:
        raise SoftpromptError(
            f"This task is an ensemble of {len(self.members)} prompts, which can only vote on "
            "answers. To train, export or generate, use one of the prompts that it was made of."
        )
