"""Find the tokens that a prompt's learned embeddings resemble."""

import torch
import torch.nn.functional as F

from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel

CHUNK_SIZE = 4096
"""How many of the vocabulary's embeddings are copied to fp32 at once."""


@torch.no_grad()
def nearest_words(model: PromptModel, task: str, count: int = 5) -> list[list[str]]:
    """List the vocabulary's tokens that are nearest, by cosine, to each learned embedding.

    Expect loose clusters around the task's words, and not a sentence.

    Args:
        model: The model that holds the task.
        task: The name of a task that was learned by prompt tuning or P-tuning.
        count: How many tokens to list for each embedding.

    Returns:
        A list of tokens for each embedding, with the nearest first.
    """
    require_count("count", count)
    prompt = model.encoder(task)()
    if prompt.embeddings is None:
        raise SoftpromptError(f"{task!r} is a prefix, and only embeddings have nearest words.")
    # The table may be padded with rows that no token has.
    table = model.backbone.get_input_embeddings().weight[: len(model.tokenizer)]  # [vocab, width]
    learned = prompt.embeddings.to(table.device).float()  # [length, width]
    chunks = [learned @ F.normalize(chunk.float()).T for chunk in table.split(CHUNK_SIZE)]
    similarities = torch.cat(chunks, dim=1)  # [length, vocab]
    nearest_ids = similarities.topk(min(count, len(table))).indices  # [length, count]
    words = []
    for token_ids in nearest_ids.tolist():
        words.append([model.tokenizer.decode([token_id]) for token_id in token_ids])
    return words
