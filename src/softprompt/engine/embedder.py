"""Sentence embeddings, by which demonstrations and candidates are compared."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from softprompt.engine import loading
from softprompt.engine.pooling import Pooling, pooling_of

MAX_TOKENS = 256
MAX_CHARACTERS = 16 * MAX_TOKENS
"""Text is clipped to this before it is tokenised, so that a huge cell costs little."""
BATCH_SIZE = 64

load_embedder = lru_cache(2)(loading.load_embedder)


def embed(embedder: str, texts: Sequence[str], declared_pooling: bool = True) -> np.ndarray:
    """`[texts, features]`: a unit vector for each text, from the model named `embedder`.

    Without `declared_pooling`, it is the mean of the hidden states whatever the checkpoint says,
    and a long text loses its closing special token. Tasks of format 1 rely on that.
    """
    model, tokenizer = load_embedder(embedder)
    pooling = pooling_of(model) if declared_pooling else Pooling()
    max_tokens = min(pooling.max_length or MAX_TOKENS, MAX_TOKENS)
    special_ids = set(tokenizer.all_special_ids)
    num_features = pooling.num_features(model.config.hidden_size)
    vectors = np.empty((len(texts), num_features), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # So that little of a batch is padding.
    for start in range(0, len(texts), BATCH_SIZE):
        indices = by_length[start : start + BATCH_SIZE].tolist()
        input_ids = []
        for ids in tokenizer([texts[index][:MAX_CHARACTERS] for index in indices]).input_ids:
            kept = ids[:max_tokens]
            if declared_pooling and ids and ids[-1] in special_ids:
                kept[-1] = ids[-1]
            input_ids.append(kept)
        batch = tokenizer.pad({"input_ids": input_ids}, return_tensors="pt")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            hidden_states = model(**batch)[0]  # [batch, seq, hidden]
            is_token = batch.attention_mask.bool()  # [batch, seq]
            pooled = pooling(hidden_states[is_token], is_token.sum(1).numpy())  # [batch, features]
        vectors[indices] = torch.nn.functional.normalize(pooled).numpy()
    return vectors
