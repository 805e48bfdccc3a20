"""Input embeddings for token ids, among which stand the learned tokens of several prompts."""

import numpy as np
import torch
from torch import Tensor, nn

from softprompt.encoders import Prompt
from softprompt.engine.forest import Array
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import TokenIds


class SoftTokens:
    """The learned embeddings of every prompt in one pass, as one table.

    In an `Example`, the id `-1 - i` is row `i` of its prompt's embeddings. After `renumber`, it is
    row `i` of this table, so that different prompts' tokens have different ids.
    """

    def __init__(self) -> None:
        self._offsets: dict[Prompt, int] = {}
        self._embeddings: list[Tensor] = []
        self._count = 0

    def renumber(self, prompt: Prompt, token_ids: TokenIds) -> TokenIds:
        """A row's ids, with those of its learned tokens pointing into the table."""
        if prompt.embeddings is None:
            return token_ids
        if prompt not in self._offsets:
            self._offsets[prompt] = self._count
            self._embeddings.append(prompt.embeddings)
            self._count += len(prompt.embeddings)
        offset = self._offsets[prompt]
        return tuple([token - offset if token < 0 else token for token in token_ids])

    def embed(
        self, embedding: nn.Embedding, token_ids: Array, device: torch.device, frozen: bool
    ) -> Tensor:
        """From renumbered ids of any shape to `[*shape, width]` input embeddings.

        If `frozen`, only the learned tokens take a gradient, whatever hooks the layer has.
        """
        vocabulary_size = len(embedding.weight)
        if token_ids.max() >= vocabulary_size:
            raise SoftpromptError(
                f"The tokenizer gave the id {token_ids.max()}, but the model has "
                f"{vocabulary_size} embeddings. Use the model's own tokenizer."
            )
        flat_ids = token_ids.ravel()  # [tokens]
        embeddings = embedding(to_device(flat_ids.clip(min=0), device))  # [tokens, width]
        if frozen:
            embeddings = embeddings.detach()
        if self._embeddings:
            soft_index = np.flatnonzero(flat_ids < 0)  # [soft tokens]
            index = np.stack([soft_index, -1 - flat_ids[soft_index]])
            token_index, table_index = to_device(index, embeddings.device)
            table = torch.cat([learned.to(embeddings) for learned in self._embeddings])
            embeddings = embeddings.index_copy(0, token_index, table.index_select(0, table_index))
        return embeddings.unflatten(0, token_ids.shape)


def device_of(embedding: nn.Embedding) -> torch.device:
    """Where an embedding layer runs. An offloaded weight is on no device until then."""
    hook = getattr(embedding, "_hf_hook", None)
    execution_device = getattr(hook, "execution_device", None)
    return embedding.weight.device if execution_device is None else torch.device(execution_device)
