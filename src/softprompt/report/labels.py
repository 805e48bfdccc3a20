"""Scores for each label, and for a classifier that has learned only the labels' frequencies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from softprompt.metrics import MetricFunction, measure
from softprompt.tasks import Label, Task
from softprompt.tasks.answers import Answers

Confusion = Counter[tuple[Label | None, Label | None]]
"""How often each `(right label, predicted label)` occurs. None stands for no label."""


@dataclass(frozen=True)
class LabelScore:
    """How well one label is found. A share of nothing counts as 0, as in scikit-learn.

    Attributes:
        precision: The share of the label's predictions that are right.
        recall: The share of its occurrences that are predicted.
        f1: The harmonic mean of those two.
        support: How often it is the right label.
    """

    precision: float
    recall: float
    f1: float
    support: int


def count_confusion(
    answers: Answers, predictions: Sequence[object], references: Sequence[object]
) -> Confusion:
    """Pair the right and the predicted label of each row, span or other labelled part."""
    confusion: Confusion = Counter()
    for prediction, reference in zip(predictions, references, strict=True):
        predicted = answers.labelled_parts(prediction)
        right = answers.labelled_parts(reference)
        for part in right | predicted:
            confusion[right.get(part), predicted.get(part)] += 1
    return confusion


def score_labels(labels: Sequence[Label], confusion: Confusion) -> dict[Label, LabelScore]:
    """Score each of the labels that is right or predicted at least once, in the order given."""
    times_right: Counter[Label | None] = Counter()
    times_predicted: Counter[Label | None] = Counter()
    for (right, predicted), count in confusion.items():
        times_right[right] += count
        times_predicted[predicted] += count

    scores = {}
    for label in labels:
        support, num_predicted = times_right[label], times_predicted[label]
        if support or num_predicted:
            hits = confusion[label, label]
            scores[label] = LabelScore(
                precision=hits / max(num_predicted, 1),
                recall=hits / max(support, 1),
                f1=2 * hits / (support + num_predicted),
                support=support,
            )
    return scores


def score_commonest(
    task: Task,
    metrics: Sequence[MetricFunction],
    known: Sequence[object],
    references: Sequence[object],
) -> dict[str, float]:
    """Score the commonest of the `known` answers as the prediction for every reference.

    The result is empty unless all of the task's rows choose among the same labels.
    """
    if not task.labels or not task.scored:
        return {}
    by_text = {repr(answer): answer for answer in known}  # A list of labels can't be a key.
    [(commonest, _)] = Counter(map(repr, known)).most_common(1)
    predictions = [by_text[commonest]] * len(references)
    return measure(metrics, predictions, references)


def built_in_only(task: Task, metrics: Sequence[MetricFunction]) -> list[MetricFunction]:
    """The metrics to measure a baseline with. A user's own may be slow or keep state."""
    built_in = (*task.answers.default_metrics, *task.answers.other_metrics)
    return [metric for metric in metrics if metric in built_in]
