"""Whether a task's probabilities can be believed, and what a threshold on them would give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from softprompt.tasks import Label
from softprompt.tasks.answers import Scored

CALIBRATION_BINS = 15
THRESHOLDS = (*(percent / 100 for percent in range(1, 100)), 0.995, 0.999)
"""Round numbers, so that a threshold does what the report says when it is typed in."""


@dataclass(frozen=True)
class CoveragePoint:
    """What `Task(threshold=...)` would give on the rows of a report.

    Attributes:
        threshold: The lowest probability at which an answer is given.
        coverage: The share of rows that get an answer.
        accuracy: The share of the answers given that are right.
    """

    threshold: float
    coverage: float
    accuracy: float


@dataclass(frozen=True)
class GradedAnswers:
    """The answers that a threshold would keep or drop: each row's likeliest, or all its labels."""

    probs: np.ndarray  # [answers]
    is_right: np.ndarray  # [answers]
    best_probs: np.ndarray  # [rows]

    @classmethod
    def collect(
        cls,
        answers: Scored | None,
        probabilities: Sequence[Mapping[Label, float] | None],
        references: Sequence[object],
    ) -> "GradedAnswers | None":
        """Grade each row's probabilities. Return None if the kind of answer has no confidence."""
        graded: list[tuple[float, bool]] = []
        best_probs = []
        for row_probabilities, reference in zip(probabilities, references, strict=True):
            if answers is None or row_probabilities is None:
                return None
            row_graded = answers.graded(row_probabilities, reference)
            graded += row_graded
            best_probs.append(max((prob for prob, _ in row_graded), default=0.0))
        if not graded:
            return None
        probs, is_right = zip(*graded, strict=True)
        return cls(np.array(probs), np.array(is_right), np.array(best_probs))

    def calibration_error(self) -> float:
        """The mean gap between probability and accuracy, over bins of equal width (ECE)."""
        bins = np.minimum(self.probs * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        gaps = np.bincount(bins, weights=self.probs - self.is_right)  # [bins]
        return float(np.abs(gaps).sum() / len(self.probs))

    def coverage_curve(self) -> list[CoveragePoint]:
        """A point for each threshold that keeps some answer, from the lowest threshold up."""
        points = []
        for threshold in THRESHOLDS:
            kept = self.probs >= threshold  # [answers]
            if kept.any():
                coverage = float(np.mean(self.best_probs >= threshold))
                points.append(CoveragePoint(threshold, coverage, float(self.is_right[kept].mean())))
        return points
