"""Fit fresh label vectors to the training rows, so that step 0 is already a good classifier.

This is logistic regression on the frozen features, held near a prior: the labels' words and, on a
sentence encoder, the mean of each label's rows. It draws nothing at random. A sentence encoder
with few rows has the start that `few_shot` describes.

Vectors that only stand in for a language model's label words, and so have no bias, are left as they
are. Fitted to an untrained prompt's features, they memorise the rows and leave the prompt nothing
to learn from: on DistilGPT-2, with 10 rows of each of 64 labels, that cost 12 points.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt import engine
from softprompt.bound_task import BoundTask
from softprompt.tasks import Example
from softprompt.tasks.verbalizer import MANY_LABELS
from softprompt.training import few_shot

FITTED_LEARNING_RATE = 0.018
"""Vectors that were fitted to rows are nearly right, so they take smaller steps than a prompt."""
MIN_ROWS = 1024
"""However short the run, this many rows may be read."""
MIN_ROWS_TO_REFIT = 4
"""With fewer rows a label, on average, the start is the better guide, as it knows their words."""
MAX_FEATURE_VALUES = 2**24
"""The limit on the features that are held, which bounds the memory and the time of the fit."""
MAX_ITERATIONS = 60
LOGIT_SCALE = 20.0
"""The fitted change is in units in which a unit vector moves a typical row's score this far."""
PRIOR_STRENGTH = 2.0
"""The weight of the change's squared length, against the summed loss of the rows."""
OFFSET_SCALE = 5.0
"""Puts the bias in units in which it is about as hard to move as the vectors."""
BIAS_PRIOR_STRENGTH = 0.1
"""Enough to keep the bias of a label with no rows finite."""


def start_label_vectors(
    runner: engine.ModelRunner, bound_task: BoundTask, examples: Sequence[Example], max_rows: int
) -> None:
    """Fit the task's label vectors to its examples, unless they were learned already.

    Args:
        runner: The backbone.
        bound_task: The task, whose encoder is changed in place.
        examples: Its training examples.
        max_rows: How many examples the run will train on. Reading one costs less than half of
            training on it, and no more than this many are read.
    """
    encoder = bound_task.encoder
    if encoder is None or encoder.label_head is None:
        return
    head = encoder.label_head
    if head.bias is None or not head.is_untrained or not head.delta.requires_grad:
        return
    with torch.no_grad():
        prompt = bound_task.prompt()
        sample = _spread_sample(examples, max(max_rows, MIN_ROWS), head.origin.shape[1])
        inputs = [engine.ModelInput(prompt, example) for example in sample]
        data = engine.label_features(runner, inputs)
    if not len(data.features) or not data.features.isfinite().all():
        return  # The first step reports an overflow, with its cause.

    is_new = ~torch.tensor(head.is_learned, device=head.origin.device)  # [labels]
    vectors = head.origin.clone()
    bias = head.bias.detach().clone()
    # The method's rate is divided out, so that the vectors learn alike under every method.
    step_scale = FITTED_LEARNING_RATE / encoder.learning_rate
    if is_new.all() and few_shot.has_few_rows(bound_task.renderer, examples):
        # The label's words count as one more row.
        embeddings = F.normalize(torch.cat([data.features, vectors]))
        targets = torch.cat([data.targets, torch.eye(len(vectors), device=vectors.device)])
        vectors, bias = few_shot.discriminant(embeddings, targets)
        step_scale *= few_shot.VECTOR_RATE_FACTOR
    elif is_new.any():
        with torch.enable_grad(), engine.deterministic(runner.device):
            vectors, bias = _fit(data, vectors, bias, is_new)
    head.restart(vectors, bias, data.features.mean(0), step_scale)


def refit_label_vectors(bound_task: BoundTask, examples: Sequence[Example]) -> None:
    """End a few-shot run, by fitting the label vectors to the trained prompt's embeddings.

    Vectors that an earlier prompt learned, from rows that may no longer be here, are left be.
    """
    assert bound_task.encoder is not None
    head = bound_task.encoder.label_head
    if head is None or head.bias is None or any(head.is_learned) or not head.delta.requires_grad:
        return
    num_labels = len(head.origin)
    lacks_labels = len({example.gold for example in examples}) < num_labels
    if lacks_labels or len(examples) < MIN_ROWS_TO_REFIT * num_labels:
        return
    with torch.no_grad():
        prompt = bound_task.prompt()
        inputs = [engine.ModelInput(prompt, example) for example in examples]
        data = engine.label_features(bound_task.runner, inputs)
    if not data.features.isfinite().all():
        return
    if num_labels <= MANY_LABELS:
        vectors, bias = few_shot.discriminant(F.normalize(data.features), data.targets)
    else:
        # Among many labels some are near neighbours, which logistic regression separates better.
        no_words = torch.zeros_like(head.origin)
        is_new = torch.ones_like(head.bias, dtype=torch.bool)
        vectors, bias = _fit(data, no_words, head.bias.detach(), is_new)
    head.move_to(vectors, bias)


def _spread_sample(examples: Sequence[Example], max_rows: int, num_features: int) -> list[Example]:
    """As many examples as the limits allow, from all over the data, which may be sorted."""
    positions_per_example = np.mean([len(example.token_indices) or 1 for example in examples])
    fitting = int(MAX_FEATURE_VALUES / num_features / positions_per_example)
    count = max(min(len(examples), max_rows, fitting), 1)
    # Even strides would miss labels in data that repeats them in turn.
    indices = np.random.default_rng(0).permutation(len(examples))[:count]
    return [examples[index] for index in sorted(indices.tolist())]


def _fit(
    data: engine.LabelFeatures,
    vectors: Tensor,
    bias: Tensor,
    is_new: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the fitted `[labels, features]` vectors and `[labels]` bias. Only `is_new` change."""
    mean = data.features.mean(0)  # [features]
    if data.cosine:
        row_sums = data.targets.T @ F.normalize(data.features)  # [labels, features]
        # The label's words count as one more row.
        prior = torch.where(is_new[:, None], F.normalize(vectors + row_sums), vectors)
        unit = 1.0
    else:
        prior = vectors
        spread = (data.features - mean).square().sum(1).mean().sqrt()
        unit = LOGIT_SCALE / max(spread.item(), 1e-3)

    change = torch.zeros_like(prior, requires_grad=True)
    offset = torch.zeros_like(prior[:, 0], requires_grad=True)  # [labels]

    def head() -> tuple[Tensor, Tensor]:
        """The scores of the mean row are set by `offset` alone, which makes the fit quick."""
        fitted = prior + unit * change * is_new[:, None]
        mean_logits = (F.normalize(fitted) if data.cosine else fitted) @ mean  # [labels]
        return fitted, torch.where(is_new, OFFSET_SCALE * offset - mean_logits, bias)

    num_targets = max(data.targets.sum().item(), 1)
    optimizer = torch.optim.LBFGS(
        [change, offset], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = PRIOR_STRENGTH * change.square().sum()
        penalty = penalty + BIAS_PRIOR_STRENGTH * offset.square().sum()
        loss = data.losses(*head()).mean() + penalty / num_targets
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    with torch.no_grad():
        return head()
