"""A row as the model's inputs, with the way back from their scores to the row's prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from softprompt.errors import SoftpromptError
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row

if TYPE_CHECKING:
    from softprompt.tasks.answers import Label, Scored


class Prediction(NamedTuple):
    """A row's answer as plain JSON values and, if it was chosen among some, each candidate's."""

    answer: object
    probabilities: "dict[Label, float] | None" = None


class EncodedRow(ABC):
    """What a kind of answer makes of a row, if it predicts by scoring and not by generating."""

    @property
    @abstractmethod
    def examples(self) -> Sequence[Example]:
        """The inputs to score. There is at least one."""

    @abstractmethod
    def decode(self, scores: Sequence[np.ndarray], temperature: float) -> Prediction:
        """Return the prediction, given each example's `[prompts, *scores_shape]` scores.

        There are several prompts only in an ensemble. `temperature` divides the labels' scores.
        """

    def sole_example(self) -> Example:
        """The input that holds the row, which is refused if there are several."""
        if len(self.examples) > 1:
            raise SoftpromptError("A text that is read in windows has several inputs.")
        return self.examples[0]


@dataclass(frozen=True)
class CandidatesRow(EncodedRow):
    """A row whose answer is chosen among candidates, by the mean of its readings' scores.

    Attributes:
        readings: One for each window of the text and draw of demonstrations. Each holds the row,
            and then any content-free rows that calibrate it.
    """

    answers: "Scored"
    row: Row
    readings: Sequence[Sequence[Example]]

    @property
    def examples(self) -> list[Example]:
        return [example for reading in self.readings for example in reading]

    def sole_example(self) -> Example:
        if len(self.readings) > 1:
            raise SoftpromptError("A task with draws= or windows has several inputs a row.")
        return self.readings[0][0]

    def decode(self, scores: Sequence[np.ndarray], temperature: float) -> Prediction:
        # [readings, variants, prompts, candidates]
        table = np.reshape(scores, (len(self.readings), -1, *scores[0].shape))
        row_scores = table[:, 0]
        if table.shape[1] > 1:
            row_scores = row_scores - np.logaddexp.reduce(table[:, 1:], axis=1)
        by_prompt = row_scores.mean(axis=0) / temperature  # [prompts, candidates]

        answers = self.answers
        voted = answers.vote([answers.to_probabilities(one_prompt) for one_prompt in by_prompt])
        probabilities = dict(zip(answers.candidates(self.row), voted.tolist(), strict=True))
        return Prediction(answers.decide(probabilities), probabilities)
