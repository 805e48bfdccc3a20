"""An answer that is any number of the task's labels."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.labels import LabelIndex
from softprompt.tasks.answers.scored import LabelWords, Scored
from softprompt.tasks.cells import parse_nested
from softprompt.tasks.example import Example
from softprompt.tasks.rows import (
    Row,
    as_python,
    find_column,
    get_cell,
    is_blank_cell,
    map_rows,
    normalize_label,
)
from softprompt.tasks.verbalizer import Verbalizer

if TYPE_CHECKING:
    from softprompt.tasks.renderer import FilledRows, Renderer

DEFAULT_THRESHOLD = 0.5
_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
_COMMON_SEPARATOR = re.compile("[;,|]")

LabelLists = Sequence[Collection[Label]]


def micro_f1(predictions: LabelLists, references: LabelLists) -> float:
    """The F1 score over all pairs of a row and a label, so that common labels count for more."""
    return _f1(predictions, references, "micro")


def macro_f1(predictions: LabelLists, references: LabelLists) -> float:
    """The mean F1 score of the labels that occur in the predictions or the references."""
    return _f1(predictions, references, "macro")


def subset_accuracy(predictions: LabelLists, references: LabelLists) -> float:
    """The share of rows in which every label is right."""
    pairs = zip(predictions, references, strict=True)
    return sum(set(predicted) == set(right) for predicted, right in pairs) / len(references)


class MultiLabel(Scored):
    """A list of labels, perhaps empty. Each label has a probability of its own.

    Args:
        target: The column that holds a row's labels: as a list, as a 0/1 vector in the labels'
            order, as a dict of probabilities, or as text. A row that has no such column may
            instead have a 0/1 column for each label.
        words: Each label's name, with its words.
        separator: What stands between the labels in a cell of text.
        threshold: The probability from which a label is predicted.
    """

    default_metrics = (micro_f1, macro_f1)
    other_metrics = (subset_accuracy,)
    needs_label_vectors = True
    objective = "multi_label"

    def __init__(
        self, target: str, words: LabelWords, separator: str | None, threshold: float | None
    ) -> None:
        super().__init__(target)
        self.words = words
        self.labels = list(words)
        self.separator = separator
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        self._index = LabelIndex(self.labels)

    def candidates(self, row: Row) -> LabelWords:
        return self.words

    def label_vector_words(self) -> dict[Label, str]:
        return {label: synonyms[0] for label, synonyms in self.words.items()}

    def answer_index(self, row: Row) -> int:
        return 0  # No one label is the answer. `target_probs` has them all.

    def target_probs(self, row: Row) -> tuple[float, ...]:
        if self.has_label_columns(row):
            return tuple(_read_flag_column(row, str(label)) for label in self.labels)
        cell = parse_nested(get_cell(row, self.target))
        if isinstance(cell, Mapping):
            return self._read_probabilities(cell)
        items = self.split(cell)
        if self.is_vector(items):
            return tuple(_FLAGS[normalize_label(item)] for item in items)
        indices = {self._find(item) for item in items}
        return tuple(float(index in indices) for index in range(len(self.labels)))

    def has_label_columns(self, row: Row) -> bool:
        """Whether the row gives its answer as one 0/1 column for each label."""
        if find_column(row, self.target) and self._index.find(self.target) is None:
            return False
        return any(find_column(row, str(label)) for label in self.labels)

    def split(self, cell: object) -> list[object]:
        """The items of a list, or of a cell of text. A blank cell has none."""
        if isinstance(cell, list | tuple | set | frozenset):
            items = [as_python(item) for item in cell]
        elif isinstance(cell, str) and self.separator and self._index.find(cell) is None:
            items = list(cell.split(self.separator))
        else:
            items = [cell]
        return [item for item in items if not is_blank_cell(item)]

    def is_vector(self, items: Sequence[object]) -> bool:
        """Whether the items are a 0 or a 1 for each label, and not labels' names."""
        if len(items) != len(self.labels):
            return False
        if not all(normalize_label(item) in _FLAGS for item in items):
            return False
        indices = {self._index.find(item) for item in items}
        if None not in indices and len(indices) == len(items):
            raise SoftpromptError(
                f"{short_repr(items)} in {self.target!r} may be a list of labels or a 0/1 vector. "
                "Give the labels other names, or write the cell as a dict such as {'0': 1, '1': 0}."
            )
        return True

    def unknown_labels(self, row: Row) -> list[Label]:
        if self.has_label_columns(row):
            return []  # A further column may be anything.
        cell = parse_nested(get_cell(row, self.target))
        items = list(cell) if isinstance(cell, Mapping) else self.split(cell)
        if all(normalize_label(item) in _FLAGS for item in items):
            return []  # A 0/1 vector names no labels.
        # What may be several labels in one cell is left for `reference` to refuse.
        unknown = self._index.unknown(items)
        return [label for label in unknown if not _COMMON_SEPARATOR.search(str(label))]

    def reference(self, row: Row) -> list[Label]:
        pairs = zip(self.labels, self.target_probs(row), strict=True)
        return [label for label, prob in pairs if prob >= 0.5]

    def answer_text(self, row: Row) -> str:
        words = [self.words[label][0] for label in self.reference(row)]
        return ", ".join(words) if words else "none"

    def demonstration_cells(self, row: Row) -> dict[str, object]:
        # Unlike a list, a dict can't be taken for a 0/1 vector, whatever the labels' names.
        return {self.target: {str(label): 1 for label in self.reference(row)}}

    def encode_candidates(
        self, renderer: "Renderer", batch: "FilledRows"
    ) -> list[tuple[Example, Verbalizer]]:
        encoded = super().encode_candidates(renderer, batch)
        return [(replace(example, objective=self.objective), words) for example, words in encoded]

    def encode_for_training(
        self, renderer: "Renderer", batch: "FilledRows", exact: bool
    ) -> list[Example]:
        targets = map_rows(self.target_probs, batch.rows, batch.locations)
        pairs = zip(self.encode_candidates(renderer, batch), targets, strict=True)
        return [replace(example, target_probs=probs) for (example, _), probs in pairs]

    def to_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """A sigmoid of each label's score."""
        return np.exp(-np.logaddexp(0, -scores))

    def vote(self, member_probs: Sequence[np.ndarray]) -> np.ndarray:
        """Each member votes for or against each label. Their mean has one more vote."""
        if len(member_probs) == 1:
            return member_probs[0]
        votes = (np.stack(member_probs) >= 0.5).sum(0)  # [labels]
        return (votes + np.mean(member_probs, 0)) / (len(member_probs) + 1)

    def decide(self, probabilities: Mapping[Label, float]) -> list[Label]:
        return [label for label, prob in probabilities.items() if prob >= self.threshold]

    def graded(
        self, probabilities: Mapping[Label, float], reference: Any
    ) -> list[tuple[float, bool]]:
        return [(prob, label in reference) for label, prob in probabilities.items()]

    def labelled_parts(self, answer: Any) -> dict[Hashable, Label]:
        return {label: label for label in answer}

    def error(self, prediction: Any, reference: Any) -> float:
        return len(set(prediction) ^ set(reference))

    def to_evaluate_format(
        self, predictions: Sequence[Any], references: Sequence[Any]
    ) -> tuple[Sequence[object], Sequence[object]]:
        # Its "multilabel" metrics take 0/1 vectors.
        return _as_vectors(predictions, self.labels), _as_vectors(references, self.labels)

    def _find(self, item: object) -> int:
        index = self._index.find(item)
        if index is not None:
            return index
        advice = "Correct the row, or add the label to the task."
        separator = _COMMON_SEPARATOR.search(item) if isinstance(item, str) else None
        if separator:
            advice = f"If that is several labels, pass label_separator={separator[0]!r}."
        elif normalize_label(item) in _FLAGS:
            advice = f"A 0/1 vector needs one value for each of the {len(self.labels)} labels."
        raise SoftpromptError(
            f"expected some of the labels {format_list(self.labels)} in {self.target!r}, but found "
            f"{short_repr(item)}. {advice}"
        )

    def _read_probabilities(self, cell: Mapping[object, object]) -> tuple[float, ...]:
        probs = [0.0] * len(self.labels)
        for label, value in cell.items():
            prob = as_python(value)
            if not isinstance(prob, int | float) or not 0 <= prob <= 1:
                raise SoftpromptError(
                    f"expected a number from 0 to 1 for {short_repr(label)} in {self.target!r}, "
                    f"but found {short_repr(value)}."
                )
            probs[self._find(label)] = float(prob)
        return tuple(probs)


def _read_flag_column(row: Row, column: str) -> float:
    cell = get_cell(row, column)
    if is_blank_cell(cell):
        return 0.0
    if normalize_label(cell) not in _FLAGS:
        raise SoftpromptError(f"expected 0 or 1 in {column!r}, but found {short_repr(cell)}.")
    return _FLAGS[normalize_label(cell)]


def _as_vectors(answers: LabelLists, labels: Sequence[Label]) -> list[list[int]]:
    vectors = []
    for answer in answers:
        vectors.append([int(label in answer) for label in labels])
    return vectors


def _f1(predictions: LabelLists, references: LabelLists, average: str) -> float:
    labels = list(
        dict.fromkeys(label for answer in (*references, *predictions) for label in answer)
    )
    if not labels:
        return 1.0  # There was nothing to find, and nothing was claimed.
    predicted = np.array(_as_vectors(predictions, labels))  # [rows, labels]
    right = np.array(_as_vectors(references, labels))
    axis = 0 if average == "macro" else None
    return float(np.mean(2 * (predicted & right).sum(axis) / (predicted + right).sum(axis)))
