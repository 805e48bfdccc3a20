"""Sentence embeddings, by which demonstrations and candidates are compared."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from softprompt.engine import loading
from softprompt.engine.pooling import Pooling

MAX_TOKENS = 256
MAX_CHARACTERS = 16 * MAX_TOKENS
"""Text is clipped to this before it is tokenised, so that a huge cell costs little."""
BATCH_SIZE = 64

load_embedder = lru_cache(2)(loading.load_embedder)


def embed(embedder: str, texts: Sequence[str]) -> np.ndarray:
    """A unit vector for each text: the mean of the hidden states of the model named `embedder`."""
    model, tokenizer = load_embedder(embedder)
    vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # So that little of a batch is padding.
    for start in range(0, len(texts), BATCH_SIZE):
        indices = by_length[start : start + BATCH_SIZE]
        encoded = tokenizer([texts[index][:MAX_CHARACTERS] for index in indices])
        input_ids = [ids[:MAX_TOKENS] for ids in encoded.input_ids]
        batch = tokenizer.pad({"input_ids": input_ids}, return_tensors="pt")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            hidden_states = model(**batch)[0]  # [batch, seq, hidden]
            is_token = batch.attention_mask.bool()  # [batch, seq]
            pooled = Pooling()(hidden_states[is_token], is_token.sum(1).numpy())  # [batch, hidden]
        vectors[indices] = torch.nn.functional.normalize(pooled).numpy()
    return vectors
