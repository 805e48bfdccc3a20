"""What changes when a task learns its labels from few rows.

A language model may know much of the task already, which a long move would make it forget. So its
steps are in proportion to its loss: short from a good start, and long from a bad one.

On a sentence encoder, logistic regression fits so few rows almost perfectly, and leaves the prompt
no loss to learn from. So the label vectors start from linear discriminant analysis instead, with
scores that are soft enough for every row to go on pulling the prompt.

That prompt could memorise the rows in a few steps. So it takes Adam's steps, which follow what the
rows have in common, where whitening would amplify what each has alone. The vectors hardly move
meanwhile, and are fitted to the new embeddings after the last step.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.head import COSINE_SCALE
from softprompt.tasks import Example, Renderer
from softprompt.tasks.example import Kind
from softprompt.tasks.verbalizer import MANY_LABELS

MAX_ROWS_PER_LABEL = 16
"""With more than this on average, a sentence encoder's rows are no longer few."""
MAX_LANGUAGE_MODEL_ROWS = 256
"""The same for a language model, in all."""
SENTENCE_ENCODER_RATE_FACTOR = 0.5
"""Adam's learning rate as a share of the run's, which suits the whitening optimiser."""
RATE_FACTOR_PER_LOSS = 3.0
"""On a language model, the learning rate is multiplied by this times the batch's loss."""
MAX_RATE_FACTOR = 2.0
"""The limit of that multiplier."""
VECTOR_RATE_FACTOR = 0.25
"""Vectors that learned at their full rate would take up the loss that the prompt needs."""
SHRINKAGE = 3.0
"""How many times the mean variance is added to that of every direction."""
SCALE_PER_ROOT_LABEL = 1.5
"""More labels need sharper scores, so a cosine is multiplied by this times their number's root."""
SCALE_RANGE = (5.0, 14.0)
"""The limits of that multiplier."""


def has_few_rows(renderer: Renderer, examples: Sequence[Example]) -> bool:
    """Whether these are examples of one label each, and few enough to be memorised."""
    num_labels = len(renderer.task.labels)
    if renderer.kind == "sentence-encoder":
        are_few = len(examples) <= MAX_ROWS_PER_LABEL * num_labels
    else:
        # With many labels, a language model has too much to learn to stay near its start.
        are_few = len(examples) <= MAX_LANGUAGE_MODEL_ROWS and 0 < num_labels <= MANY_LABELS
    if not are_few:
        return False
    return all(example.objective == "answers" and not example.target_probs for example in examples)


def uses_adam(kind: Kind) -> bool:
    """Whether Adam takes the place of whitening. On GPT-2 its long steps wreck the prompt."""
    return kind == "sentence-encoder"


def rate_factor(kind: Kind, loss: float) -> float:
    """What multiplies the learning rate in a step whose batch had this loss."""
    if kind == "sentence-encoder":
        return SENTENCE_ENCODER_RATE_FACTOR
    return min(RATE_FACTOR_PER_LOSS * loss, MAX_RATE_FACTOR)


def discriminant(embeddings: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit linear discriminant analysis with shrinkage, in the form of a sentence encoder's head.

    Args:
        embeddings: `[rows, features]`, of unit length.
        targets: `[rows, labels]`, with a 1 for each row's label. Every label needs a row.

    Returns:
        `[labels, features]` vectors of unit length, and their `[labels]` bias.
    """
    num_features = embeddings.shape[1]
    label_means = targets.T @ embeddings / targets.sum(0)[:, None]  # [labels, features]
    centre = label_means.mean(0)  # [features]
    residuals = embeddings - targets @ label_means  # [rows, features]
    covariance = residuals.T @ residuals  # [features, features]
    mean_variance = (covariance.trace() / num_features).clamp(min=1e-12)
    covariance = covariance / mean_variance
    covariance.diagonal().add_(SHRINKAGE)
    weights = torch.linalg.solve(covariance, label_means - centre, left=False)  # [labels, features]

    # The head compares directions only, at a fixed scale. To soften its scores, every vector is
    # mostly one shared direction, whose part of the score the softmax cancels.
    shared = F.normalize(centre, dim=0)
    weights = weights - torch.outer(weights @ shared, shared)
    share = _score_scale(len(weights)) / COSINE_SCALE
    weights = share * weights / weights.norm(dim=1).mean().clamp(min=1e-12)
    unscaled = math.sqrt(1 - share**2) * shared + weights
    lengths = unscaled.norm(dim=1)  # [labels]
    vectors = unscaled / lengths[:, None]
    # Each label scores zero halfway between its mean and the centre.
    half_gaps = (weights * (label_means - centre)).sum(1) / lengths / 2  # [labels]
    bias = -COSINE_SCALE * (vectors @ centre + half_gaps)
    return vectors, bias - bias.mean()


def _score_scale(num_labels: int) -> float:
    lowest, highest = SCALE_RANGE
    return min(max(SCALE_PER_ROOT_LABEL * math.sqrt(num_labels), lowest), highest)
