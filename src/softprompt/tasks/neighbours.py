"""Which texts are most alike, by the mean of a sentence encoder's states."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from softprompt.errors import SoftpromptError, first_line

LONGEST = 256


class Neighbours:
    def __init__(self, embedder: str, texts: Sequence[str], function=None) -> None:
        self._embed, self._texts = function or partial(embed, embedder), texts

    @cached_property
    def _vectors(self) -> np.ndarray:
        return self._embed(self._texts)

    def rank(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """For each text, the indices of its neighbours, nearest first."""
        cosines = (self._vectors @ vector for vector in self._embed(texts))
        return (np.argsort(-row, kind="stable") for row in cosines)


def embed(embedder: str, texts: Sequence[str]) -> np.ndarray:
    """A unit vector for each text."""
    import torch

    model, tokenizer = _load(embedder)
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    order = np.argsort([len(text) for text in texts])  # So that little is padding.
    for start in range(0, len(texts), 64):
        some = order[start : start + 64]
        batch = tokenizer([texts[n][: 16 * LONGEST] for n in some])
        batch = {"input_ids": [ids[:LONGEST] for ids in batch.input_ids]}
        batch = tokenizer.pad(batch, return_tensors="pt")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            total = (model(**batch)[0] * batch.attention_mask[..., None]).sum(1)
        vectors[some] = torch.nn.functional.normalize(total).numpy()
    return vectors


@lru_cache(2)
def _load(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    # A stranger's prompt file may name it, so it can bring neither code nor a pickle.
    try:
        return (
            AutoModel.from_pretrained(
                name, trust_remote_code=False, use_safetensors=True, dtype="float32"
            ),
            AutoTokenizer.from_pretrained(name, trust_remote_code=False, model_max_length=10**6),
        )
    except (OSError, ValueError) as error:
        raise SoftpromptError(f"Can't load the embedder {name!r}: {first_line(error)}") from error
