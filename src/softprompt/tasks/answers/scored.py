"""What the kinds of answer that choose among candidates have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from softprompt import metrics
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.base import Answers, Label
from softprompt.tasks.example import Example
from softprompt.tasks.rows import Row, as_python, get_cell, map_rows
from softprompt.tasks.truncation import FilledTemplate
from softprompt.tasks.verbalizer import Verbalizer

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer

LabelWords = Mapping[Label, tuple[str, ...]]
"""Each label's word and any synonyms."""
MIN_TEMPERATURE = 1e-6
"""Scores are divided by a temperature between this and its inverse, so that they stay finite."""


class Scored(Answers):
    """An answer that is found by scoring candidates.

    Args:
        target: The column that holds a row's answer.
        threshold: If the likeliest candidate has a lower probability, the prediction is None.
    """

    length_normalized = False
    """Whether a candidate's score is the mean over its tokens, and not the sum."""

    def __init__(self, target: str, threshold: float | None = None) -> None:
        super().__init__(target)
        self._min_probability = threshold or 0
        if threshold is not None:
            # None counts as a miss in the usual metrics, so these two tell the rest.
            extra_metrics = (metrics.coverage, metrics.answered_accuracy)
            self.default_metrics = (*self.default_metrics, *extra_metrics)

    @abstractmethod
    def candidates(self, row: Row) -> LabelWords:
        """The answers among which the row chooses, with the words that are scored for each."""

    @abstractmethod
    def answer_index(self, row: Row) -> int:
        """The index of the candidate that the row's answer cell names."""

    def gold(self, row: Row) -> int:
        """The index of the right candidate or, for a soft label, of the likeliest."""
        probs = self.target_probs(row)
        return probs.index(max(probs)) if probs else self.answer_index(row)

    def target_probs(self, row: Row) -> tuple[float, ...]:
        """The probabilities to learn, if the row gives some in place of one answer."""
        cell = get_cell(row, self.target)
        if not isinstance(cell, Mapping):
            return ()
        names = [str(candidate) for candidate in self.candidates(row)]
        given = {str(name): as_python(prob) for name, prob in cell.items()}
        probs = [given.pop(name, 0) for name in names]
        if given or not all(map(_is_prob, probs)) or abs(sum(probs) - 1) > 0.01:
            raise SoftpromptError(
                f"expected {self.target!r} to hold one answer, or probabilities of "
                f"{format_list(names)} that sum to 1, but found {short_repr(cell)}."
            )
        total = sum(probs)
        return tuple(prob / total for prob in probs)

    def to_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """From the candidates' scores, [candidates], to their probabilities: a softmax."""
        return np.exp(scores - np.logaddexp.reduce(scores))

    def vote(self, member_probs: Sequence[np.ndarray]) -> np.ndarray:
        """Combine an ensemble's probabilities, [members][candidates], into [candidates].

        Each member has a vote. One more is shared out by their mean, which breaks ties.
        """
        if len(member_probs) == 1:
            return member_probs[0]
        votes = np.bincount(np.argmax(member_probs, 1), minlength=len(member_probs[0]))
        return (votes + np.mean(member_probs, 0)) / (len(member_probs) + 1)

    def decide(self, probabilities: Mapping[Label, float]) -> object:
        """The prediction, given each candidate's probability."""
        best = max(probabilities, key=probabilities.__getitem__)
        return None if probabilities[best] < self._min_probability else best

    def graded(
        self, probabilities: Mapping[Label, float], reference: object
    ) -> list[tuple[float, bool]]:
        """The probability of each answer that a threshold could drop, and whether it is right."""
        best = max(probabilities, key=probabilities.__getitem__)
        return [(probabilities[best], best == reference)]

    def reference(self, row: Row) -> object:
        return list(self.candidates(row))[self.gold(row)]

    def answer_text(self, row: Row) -> str:
        synonyms = list(self.candidates(row).values())[self.gold(row)]
        return synonyms[0]

    def demonstration_cells(self, row: Row) -> dict[str, object]:
        return {self.target: self.reference(row)}

    def unknown_labels(self, row: Row) -> list[Label]:
        """The labels in a row's answer that the task doesn't have, but could be given."""
        return []

    def check_input(self, row: Row) -> None:
        self.candidates(row)

    def verbalizer(self, renderer: "Renderer", row: Row, filled: FilledTemplate) -> Verbalizer:
        """The row's candidates as tokens. By default they are the task's labels."""
        return renderer.label_verbalizer(filled)

    def encode_candidates(
        self, renderer: "Renderer", batch: "FilledRows"
    ) -> list[tuple[Example, Verbalizer]]:
        """Each row's input with all its candidates, and the verbalizer that they came from."""
        verbalizers = batch.map(lambda row, filled: self.verbalizer(renderer, row, filled))
        inputs = renderer.fit(batch, [verbalizer.max_length for verbalizer in verbalizers])
        encoded = []
        for example, verbalizer in zip(inputs, verbalizers, strict=True):
            example = replace(
                example,
                answers=verbalizer.answers,
                labels=verbalizer.labels,
                mean=self.length_normalized,
            )
            encoded.append((example, verbalizer))
        return encoded

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> list[Example]:
        golds = map_rows(self.gold, batch.rows, batch.locations)
        encoded = self.encode_candidates(renderer, batch)
        examples = []
        for row, (example, verbalizer), gold in zip(batch.rows, encoded, golds, strict=True):
            answers, labels, probs = example.answers, example.labels, self.target_probs(row)
            if verbalizer.expensive and not exact and not probs:
                answers, labels, gold = verbalizer.subsample(gold, seed=hash(example.tokens))
            examples.append(
                replace(example, answers=answers, labels=labels, gold=gold, target_probs=probs)
            )
        return examples


def _is_prob(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1
