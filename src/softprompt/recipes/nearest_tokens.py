"""What learned embeddings resemble."""

import torch
import torch.nn.functional as F

from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel


@torch.no_grad()
def nearest_words(model: PromptModel, task: str, count: int = 5) -> list[list[str]]:
    """For each learned embedding, the tokens nearest to it by cosine.

    Expect loose clusters around the task's words, and not a sentence.
    """
    learned = model.encoder(task)().embeddings
    if learned is None:
        raise SoftpromptError(f"{task!r} is a prefix, and only embeddings have nearest words.")
    table = model.backbone.get_input_embeddings().weight[: len(model.tokenizer)]
    cosines = [
        learned.to(table.device).float() @ F.normalize(p.float()).T for p in table.split(4096)
    ]
    nearest = torch.cat(cosines, 1).topk(min(require_count("count", count), len(table))).indices
    return [[model.tokenizer.decode([token]) for token in row] for row in nearest.tolist()]
