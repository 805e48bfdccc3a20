"""The loss of each objective, from the scores that `scoring.scores` gives."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.forest import Array
from softprompt.engine.runner import ModelInput
from softprompt.engine.transfer import select, to_device
from softprompt.tasks import Example
from softprompt.tasks.example import IGNORED_TAG, Objective


def losses(rows: Sequence[ModelInput], row_scores: Tensor) -> Tensor:
    """From `[rows, columns]` scores to each row's loss, by its example's objective."""
    groups: dict[tuple[Objective, int], list[int]] = {}
    for index, (_, example) in enumerate(rows):
        # Tokens' scores unfold into one tensor only for rows with as many vectors.
        num_vectors = len(example.answers) if example.token_indices else 0
        groups.setdefault((example.objective, num_vectors), []).append(index)

    parts = []
    for (objective, _), row_index in groups.items():
        examples = [rows[index].example for index in row_index]
        group_scores = row_scores if len(groups) == 1 else select(row_scores, row_index)
        parts.append(_LOSSES[objective](examples, group_scores))
    if len(parts) == 1:
        return parts[0]
    return select(torch.cat(parts), np.argsort(np.concatenate(list(groups.values()))))


def label_targets(examples: Sequence[Example], num_labels: int) -> np.ndarray:
    """`[rows, labels]`: the probability that each label should have."""
    probs = np.zeros((len(examples), num_labels), np.float32)
    for index, example in enumerate(examples):
        if example.target_probs:
            probs[index, : len(example.target_probs)] = example.target_probs
        elif example.objective == "answers":
            probs[index, example.gold] = 1
    return probs


def _answer_losses(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """For labels, the KL divergence from their targets. For a text, its negative score.

    That divergence is the cross-entropy if one label has all of the probability.
    """
    target_probs = to_device(label_targets(examples, scores.shape[1]), scores.device)
    has_labels = to_device([bool(example.labels) for example in examples], scores.device)
    normalisers = scores.logsumexp(1).where(has_labels, 0)  # [rows]
    finite_scores = scores.where(target_probs > 0, 0)  # Since 0 x -inf is NaN.
    terms = torch.xlogy(target_probs, target_probs) - target_probs * finite_scores
    return normalisers + terms.sum(1)


def _multi_label_losses(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """Each label's binary cross-entropy, summed over a row's labels."""
    target_probs = to_device(label_targets(examples, scores.shape[1]), scores.device)
    is_label = _is_filled([len(example.answers) for example in examples], scores)
    logits = scores.where(is_label, 0)
    terms = F.binary_cross_entropy_with_logits(logits, target_probs, reduction="none")
    return terms.where(is_label, 0).sum(1)


def _tag_losses(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """The cross-entropy over vectors, averaged over the tokens that have a right tag."""
    logits = _token_logits(examples, scores)  # [rows, tokens, vectors]
    targets = _token_targets(examples, logits.shape[1])  # [rows, tokens]
    is_known = to_device(targets != IGNORED_TAG, scores.device)
    return _mean_cross_entropy(logits.where(is_known[..., None], 0), targets)


def _span_losses(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """The cross-entropy over tokens, averaged over the answer's start and its end."""
    logits = _token_logits(examples, scores).transpose(1, 2)  # [rows, 2, tokens]
    return _mean_cross_entropy(logits, _token_targets(examples, 2))


def _next_token_losses(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """The negative mean log-probability of the predicted tokens."""
    is_token = _is_filled([len(example.token_indices) for example in examples], scores)
    return -scores.where(is_token, 0).sum(1) / is_token.sum(1).clamp(min=1)


def _is_filled(lengths: Sequence[int], scores: Tensor) -> Tensor:
    """`[rows, columns]`: whether a column is among its row's first `lengths`."""
    return to_device(np.arange(scores.shape[1]) < np.array(lengths)[:, None], scores.device)


def _token_logits(examples: Sequence[Example], scores: Tensor) -> Tensor:
    """`[rows, tokens, vectors]`, for rows that have the same number of vectors."""
    num_tokens = max(len(example.token_indices) for example in examples)
    num_vectors = len(examples[0].answers)
    return scores[:, : num_tokens * num_vectors].reshape(len(examples), num_tokens, num_vectors)


def _token_targets(examples: Sequence[Example], length: int) -> Array:
    """`[rows, length]`, padded with `IGNORED_TAG`."""
    targets = np.full((len(examples), length), IGNORED_TAG)
    for index, example in enumerate(examples):
        targets[index, : len(example.token_targets)] = example.token_targets
    return targets


def _mean_cross_entropy(logits: Tensor, targets: Array) -> Tensor:
    """From `[rows, choices, classes]` and `[rows, choices]` to each row's mean over its choices."""
    device = logits.device
    is_target = to_device(targets[..., None] == np.arange(logits.shape[2]), device)
    counts = to_device((targets != IGNORED_TAG).sum(1).clip(min=1), device)  # [rows]
    return -logits.log_softmax(2).where(is_target, 0).sum((1, 2)) / counts


_LOSSES: dict[Objective, Callable[[Sequence[Example], Tensor], Tensor]] = {
    "answers": _answer_losses,
    "multi_label": _multi_label_losses,
    "tags": _tag_losses,
    "span": _span_losses,
    "next_tokens": _next_token_losses,
}
