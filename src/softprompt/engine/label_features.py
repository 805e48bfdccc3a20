"""What label vectors are compared with, computed once, so that they can be fitted cheaply."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine import objectives
from softprompt.engine.batching import split_rows
from softprompt.engine.head import SentenceHead, linear_in_fp32
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.scoring import to_table
from softprompt.engine.transfer import to_device
from softprompt.engine.vector_scores import row_states, token_features
from softprompt.tasks import Example, TokenIds


@dataclass(frozen=True)
class LabelFeatures:
    """The features of one task's rows. A position is a row or, for tags and spans, a token.

    Attributes:
        features: `[positions, features]`, scaled so that a product with a vector is a logit.
        targets: `[positions, vectors]` the probability that each vector should get there.
        row_index: `[positions]` the row of each.
        cosine: Whether only a vector's direction counts, as on a sentence encoder.
    """

    rows: Sequence[ModelInput]
    features: Tensor
    targets: Tensor
    row_index: Tensor
    cosine: bool

    def logits(self, vectors: Tensor, bias: Tensor | None = None) -> Tensor:
        """`[positions, vectors]`: the rows' scores under these `[vectors, features]`.

        A cap on logits, such as Gemma 2's, is left out.
        """
        return linear_in_fp32(self.features, F.normalize(vectors) if self.cosine else vectors, bias)

    def losses(self, vectors: Tensor, bias: Tensor | None = None) -> Tensor:
        """`[rows]`: the losses that training would find under these vectors."""
        flat_scores = self.logits(vectors, bias).flatten()
        return objectives.losses(self.rows, to_table(flat_scores, self.rows, range(len(self.rows))))


@torch.no_grad()
def label_features(runner: ModelRunner, rows: Sequence[ModelInput]) -> LabelFeatures:
    """Run any number of rows of one task that has label vectors, and keep their features."""
    examples = [row.example for row in rows]
    reads_tokens = examples[0].objective in ("tags", "span")
    parts = []
    for batch in split_rows(runner, rows):
        hidden = runner.forward(rows[batch])
        if reads_tokens:
            parts.append(token_features(runner, hidden))
        else:
            parts.append(runner.head.features_of(row_states(runner, rows[batch], hidden)))

    if reads_tokens:
        num_positions = [len(example.token_indices) for example in examples]
        targets = np.concatenate([_token_targets(example) for example in examples])
    else:
        num_positions = [1] * len(examples)
        targets = objectives.label_targets(examples, len(examples[0].answers))
    features = torch.cat(parts)
    return LabelFeatures(
        rows,
        features,
        to_device(targets, features.device),
        to_device(np.repeat(np.arange(len(rows)), num_positions), features.device),
        cosine=isinstance(runner.head, SentenceHead) and not reads_tokens,
    )


def embed_texts(runner: ModelRunner, texts: Sequence[TokenIds]) -> Tensor:
    """`[texts, features]`: a sentence encoder's unit embeddings of ids, special ones included."""
    prompt = Prompt()
    rows = [ModelInput(prompt, Example(tuple(ids), answers=((-1,),))) for ids in texts]
    return F.normalize(label_features(runner, rows).features)


def _token_targets(example: Example) -> np.ndarray:
    """`[token_indices, vectors]`, with 1 for each right pair."""
    num_tokens, num_vectors = example.scores_shape
    if not example.token_targets:
        return np.zeros((num_tokens, num_vectors), np.float32)
    targets = np.array(example.token_targets)
    if example.objective == "span":
        return (np.arange(num_tokens)[:, None] == targets).astype(np.float32)
    return (targets[:, None] == np.arange(num_vectors)).astype(np.float32)
