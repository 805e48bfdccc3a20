"""`Report`, and how it is made from a task's answers."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from softprompt.data.records import row_locations
from softprompt.errors import SoftpromptError, short_repr
from softprompt.files import charts
from softprompt.inference import RequestOutput
from softprompt.metrics import MetricFunction, measure
from softprompt.report import plot, text
from softprompt.report.confidence import CoveragePoint, GradedAnswers
from softprompt.report.labels import (
    Confusion,
    LabelScore,
    built_in_only,
    count_confusion,
    score_commonest,
    score_labels,
)
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_WORST_ERRORS = 50


@dataclass(frozen=True)
class WrongRow:
    """A row whose prediction is not right.

    Attributes:
        location: The row's file and line, or its number.
        text: What the row gives to the template's fields.
        expected: The right answer, as text.
        predicted: The prediction, as text, or None if the task abstained.
        error: How far apart those are, such as the number of labels that are missing or extra.
        probability: That of the likeliest label, if the task has probabilities.
    """

    location: str
    text: str
    expected: str
    predicted: str | None
    error: float
    probability: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """What `PromptModel.report` returns. Print it, `plot` it, or turn it into a dict.

    A part that the task's kind of answer doesn't have, such as labels for free text, is empty.

    Attributes:
        task: The task's name.
        metrics: What `PromptModel.evaluate` gives.
        commonest: The same metrics if every row got the commonest right answer.
        labels: Each label's precision, recall, F1 and support.
        confusion: How often each `(right label, predicted label)` occurs. None is no label.
        errors: How wrong each row's prediction is, with 0 for a right one.
        worst_errors: Up to 50 wrong rows, with the most wrong and most confident first.
        calibration_error: The mean gap between an answer's probability and how often it is right.
        coverage: What each threshold would give, from the lowest up.
    """

    task: str
    metrics: dict[str, float]
    commonest: dict[str, float]
    labels: dict[Label, LabelScore]
    confusion: Confusion
    errors: list[float]
    worst_errors: list[WrongRow]
    calibration_error: float | None
    coverage: list[CoveragePoint]

    def __repr__(self) -> str:
        return text.format_report(self)

    def threshold_for(self, accuracy: float) -> CoveragePoint | None:
        """Find the lowest threshold at which at least this share of the answers are right.

        Args:
            accuracy: The wanted share, from 0 to 1.

        Returns:
            The threshold with its coverage and accuracy, or None if no threshold gets there.
        """
        if not isinstance(accuracy, Real) or not 0 <= float(accuracy) <= 1:
            raise SoftpromptError(
                f"accuracy must be from 0 to 1, such as 0.95, but is {short_repr(accuracy)}."
            )
        return next((point for point in self.coverage if point.accuracy >= accuracy), None)

    def confusion_matrix(
        self, order: Sequence[Label] | None = None
    ) -> tuple[list[Label | None], list[list[int]]]:
        """Return the labels, and counts with a row per right label and a column per predicted one.

        The last label is None if anything was missed, or was predicted where there was nothing.

        Args:
            order: The labels to show, in their order. By default they are all shown.
        """
        labels: list[Label | None] = list(self.labels if order is None else order)
        if any(None in pair for pair in self.confusion):
            labels.append(None)
        counts = []
        for right in labels:
            counts.append([self.confusion[right, predicted] for predicted in labels])
        return labels, counts

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON values."""
        labels, counts = self.confusion_matrix()
        return {
            "task": self.task,
            "rows": len(self.errors),
            "wrong_rows": sum(error > 0 for error in self.errors),
            "metrics": self.metrics,
            "commonest": self.commonest,
            "labels": {label: asdict(score) for label, score in self.labels.items()},
            "confusion_matrix": {"labels": labels, "counts": counts},
            "worst_errors": [asdict(row) for row in self.worst_errors],
            "calibration_error": self.calibration_error,
            "coverage": [asdict(point) for point in self.coverage],
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the report, and return the matplotlib figure.

        Args:
            path: A `.png`, `.svg` or `.pdf` file to save the figure to as well.
        """
        figure = plot.draw_report(self)
        if path is not None:
            charts.save(figure, path)
        return figure


def make_report(
    name: str,
    task: Task,
    metrics: Sequence[MetricFunction],
    rows: Sequence[Row],
    references: Sequence[object],
    outputs: Sequence[RequestOutput],
) -> Report:
    """Compare each row's output with its reference."""
    answers = task.answers
    predictions = [output.prediction for output in outputs]
    probabilities = [output.probabilities for output in outputs]
    confusion = count_confusion(answers, predictions, references)
    graded = GradedAnswers.collect(task.scored, probabilities, references)
    errors = [float(answers.error(*pair)) for pair in zip(predictions, references, strict=True)]
    confidences = [math.inf] * len(rows) if graded is None else graded.best_probs.tolist()

    wrong = [index for index, error in enumerate(errors) if error > 0]
    wrong.sort(key=lambda index: (-errors[index], -confidences[index]))
    locations = row_locations(rows)
    worst_errors = []
    for index in wrong[:MAX_WORST_ERRORS]:
        row, prediction = rows[index], predictions[index]
        worst_errors.append(
            WrongRow(
                location=locations[index],
                text=" | ".join(task.fields(row).values()),
                expected=answers.show(references[index], row),
                predicted=None if prediction is None else answers.show(prediction, row),
                error=errors[index],
                probability=None if graded is None else confidences[index],
            )
        )
    return Report(
        task=name,
        metrics=measure(metrics, predictions, references),
        commonest=score_commonest(task, built_in_only(task, metrics), references, references),
        labels=score_labels(task.labels, confusion),
        confusion=confusion,
        errors=errors,
        worst_errors=worst_errors,
        calibration_error=None if graded is None else graded.calibration_error(),
        coverage=[] if graded is None else graded.coverage_curve(),
    )
