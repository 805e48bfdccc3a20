"""A method of your own: a prompt whose change from its start has a low rank."""

from importlib.resources import files

import torch
from torch import nn

import softprompt as sp

TICKETS = files("softprompt") / "demo_data/tickets.jsonl"
INTENTS = [
    "account",
    "billing",
    "cancel",
    "change_order",
    "defect",
    "delivery",
    "product_question",
    "refund",
]


class LowRankPrompt(sp.PromptEncoder):
    """Embeddings that are learned as `start + std(start) * left @ right`."""

    learning_rate = 0.05

    def __init__(self, length: int = 20, rank: int = 4) -> None:
        super().__init__(length)
        self.rank = rank

    def build(self, setting: sp.Setting) -> None:
        self.register_buffer("start", sp.init.task(setting, self.length))  # [length, width]
        self.left = nn.Parameter(torch.randn(self.length, self.rank) / self.rank**0.5)
        # With zeros on one side, the prompt begins exactly at its start.
        self.right = nn.Parameter(torch.zeros(self.rank, setting.width))

    def forward(self) -> sp.Prompt:
        return sp.Prompt(embeddings=self.start + self.start.std() * self.left @ self.right)


def main(steps: int = 40) -> None:
    model = sp.PromptModel.from_pretrained("google/flan-t5-small")
    model.add_task("intent", sp.Task("Ticket: {text}\nIntent:", INTENTS, "intent"), LowRankPrompt())
    history = sp.Trainer(model, "intent", steps).fit(TICKETS, validation=0.2)
    print(history.summary("intent"))


if __name__ == "__main__":
    main()
