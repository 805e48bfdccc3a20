"""An answer that is one of the task's labels."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from softprompt import metrics
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.scored import LabelWords, Scored
from softprompt.tasks.rows import Row, as_python, as_text, as_unicode, get_cell, normalize_label


class LabelIndex:
    """Finds the label that a cell names, whatever its case and spacing."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._index_by_name = {str(label): index for index, label in enumerate(labels)}
        self._indices_by_normalized_name: dict[str, list[int]] = {}
        for index, label in enumerate(labels):
            self._indices_by_normalized_name.setdefault(normalize_label(label), []).append(index)

    def find(self, cell: object) -> int | None:
        """The index of the label, or None if the cell names none, or several."""
        # A class from `datasets` has both a name and a number, and the task may use either.
        for name in (str(cell), str(getattr(cell, "number", cell))):
            if name in self._index_by_name:
                return self._index_by_name[name]
            matches = self._indices_by_normalized_name.get(normalize_label(name), [])
            if len(matches) == 1:
                return matches[0]
        return None

    def unknown(self, cells: Iterable[object]) -> list[Label]:
        """The cells that could be labels' names, but are none of these."""
        names: list[Label] = []
        for cell in cells:
            if self.find(cell) is not None:
                continue
            if isinstance(cell, str) and cell.strip():
                names.append(str(cell).strip())
            elif isinstance(cell, int | float) and math.isfinite(cell):
                names.append(cell)
        return names


class Labels(Scored):
    """One of a fixed set of labels, each of which is scored by its words."""

    default_metrics = (metrics.accuracy, metrics.f1, metrics.matthews)
    other_metrics = (metrics.macro_f1, metrics.pearson, metrics.spearman)

    def __init__(self, target: str, words: LabelWords, threshold: float | None = None) -> None:
        super().__init__(target, threshold)
        self.words = words
        self.labels = list(words)
        self._index = LabelIndex(self.labels)

    def candidates(self, row: Row) -> LabelWords:
        return self.words

    def label_vector_words(self) -> dict[Label, str]:
        return {label: synonyms[0] for label, synonyms in self.words.items()}

    def labelled_parts(self, answer: Any) -> dict[Hashable, Label]:
        return {} if answer is None else {"row": answer}

    def answer_index(self, row: Row) -> int:
        cell = get_cell(row, self.target)
        # `as_text` refuses a cell that is neither text nor a number.
        is_blank = cell is None or not as_text(cell, self.target).strip()
        index = None if cell is None else self._index.find(cell)
        if index is not None:
            return index
        if is_blank:
            raise SoftpromptError(
                f"expected a label in {self.target!r}, but it is empty. To leave out such rows, "
                "add --unlabelled '' (in Python, sp.DataFile(path, unlabelled=['']))."
            )
        raise SoftpromptError(
            f"expected one of the labels {format_list(self.labels)} in {self.target!r}, but found "
            f"{short_repr(cell)}. Correct the row, or name the labels as the data does, as in "
            "labels={0: 'bad', 1: 'good'} or --labels 0=bad 1=good."
        )

    def unknown_labels(self, row: Row) -> list[Label]:
        return self._index.unknown([get_cell(row, self.target)])

    def to_evaluate_format(
        self, predictions: Sequence[object], references: Sequence[object]
    ) -> tuple[Sequence[object], Sequence[object]]:
        # Its metrics take classes as numbers.
        numbers: dict[object, int] = {label: index for index, label in enumerate(self.labels)}
        numbers[None] = -1  # A row that was left unanswered is a miss.
        return [numbers[label] for label in predictions], [numbers[label] for label in references]


def parse_labels(labels: object, at_least: int = 2) -> dict[Label, tuple[str, ...]]:
    """Check a user's `labels=`, and return each label's name with its words."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise SoftpromptError(f"labels must be a list or a dict, but is {short_repr(labels)}.")
    if isinstance(labels, set | frozenset):
        labels = sorted(labels, key=str)  # A set's order differs between processes.
    if isinstance(labels, Mapping):
        pairs = [(as_python(name), words) for name, words in labels.items()]
    else:
        pairs = [(name, str(name)) for name in map(as_python, labels)]

    label_words: dict[Label, tuple[str, ...]] = {}
    for name, words in pairs:
        if not isinstance(name, Label):
            raise SoftpromptError(
                f"Expected each label to be a text or a number, but found {short_repr(name)}."
            )
        if name in label_words:
            raise SoftpromptError(
                f"Expected each label once, but {short_repr(name)} is repeated. "
                "For the labels in a column of answers, pass labels=set(column)."
            )
        label_words[name] = _parse_synonyms(name, words)
    if len(label_words) < at_least:
        needed = "a label" if at_least == 1 else "two labels"
        raise SoftpromptError(
            f"This task needs at least {needed}, but found {format_list(label_words)}. "
            "To generate text, leave labels out."
        )
    return label_words


def _parse_synonyms(name: Label, words: object) -> tuple[str, ...]:
    synonyms = words if isinstance(words, list | tuple) else [words]
    stripped = [word.strip() if isinstance(word, str) else "" for word in synonyms]
    if not stripped or not all(stripped):
        raise SoftpromptError(
            f"Expected a word, a phrase or a list of them for the label {short_repr(name)}, "
            f"but found {short_repr(synonyms)}."
        )
    return tuple(dict.fromkeys(as_unicode(word, "labels") for word in stripped))
