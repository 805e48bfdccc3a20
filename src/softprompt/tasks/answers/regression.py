"""An answer that is a number."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from softprompt import metrics
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.scored import LabelWords, Scored
from softprompt.tasks.cells import parse_numbers
from softprompt.tasks.rows import Row, get_cell


class Regression(Scored):
    """A number between two labels: their mean, weighted by their probabilities, as in LM-BFF."""

    default_metrics = (metrics.pearson, metrics.spearman)

    def __init__(self, target: str, words: LabelWords) -> None:
        super().__init__(target)
        ends = [end for end in words if not isinstance(end, str) and math.isfinite(end)]
        if len(words) != 2 or len(ends) != 2:
            raise SoftpromptError(
                "Regression needs the two ends of its scale, as in labels={0: 'No', 5: 'Yes'}, "
                f"but found {format_list(words)}."
            )
        self.words = words
        self._ends = ends

    def candidates(self, row: Row) -> LabelWords:
        return self.words

    def label_vector_words(self) -> dict[Label, str]:
        return {label: synonyms[0] for label, synonyms in self.words.items()}

    def error(self, prediction: Any, reference: Any) -> float:
        return abs(prediction - reference)

    def show(self, answer: object, row: Row) -> str:
        return f"{answer:.4g}"

    def graded(
        self, probabilities: Mapping[Label, float], reference: object
    ) -> list[tuple[float, bool]]:
        return []  # A number is neither right nor wrong.

    def answer_index(self, row: Row) -> int:
        return int(self.target_probs(row)[1] > 0.5)

    def target_probs(self, row: Row) -> tuple[float, ...]:
        first, second = self._ends
        prob_of_second = (self.reference(row) - first) / (second - first)
        return 1 - prob_of_second, prob_of_second

    def vote(self, member_probs: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean(member_probs, 0)

    def decide(self, probabilities: Mapping[Label, float]) -> float:
        return sum(end * probabilities[end] for end in self._ends)

    def reference(self, row: Row) -> float:
        cell = get_cell(row, self.target)
        low, high = sorted(self._ends)
        numbers = [number for number in parse_numbers(cell) if low <= number <= high]
        if len(numbers) > 1:
            raise SoftpromptError(
                f"{short_repr(cell)} in {self.target!r} could be {numbers[0]:g} or {numbers[1]:g}. "
                "Write it with no comma."
            )
        if not numbers:
            raise SoftpromptError(
                f"expected a number from {low} to {high} in {self.target!r}, such as "
                f"{(low + high) / 2}, but found {short_repr(cell)}. Correct it, or the labels."
            )
        return numbers[0]
