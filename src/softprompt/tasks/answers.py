"""The kinds of answer that a task can have, and how each is read from a row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.rows import (
    Row,
    as_text,
    as_unicode,
    find_column,
    get_cell,
    normalize_label,
    normalize_name,
)

Label = str | int | float
Words = Mapping[Label, tuple[str, ...]]


class Answers(ABC):
    def __init__(self, target: str) -> None:
        self.target = target

    @abstractmethod
    def reference(self, row: Row) -> Any:
        """What the row's prediction is compared with."""

    @abstractmethod
    def answer_text(self, row: Row) -> str:
        """The row's answer as a demonstration shows it."""


class Text(Answers):
    def reference(self, row: Row) -> list[str]:
        several = find_column(row, "references") and not find_column(row, self.target)
        column = "references" if several else self.target
        value = get_cell(row, column)
        values = value if isinstance(value, list | tuple) else [value]
        texts = [as_text(value, column).strip() for value in values]
        if not any(texts):
            raise SoftpromptError(f"expected an answer in {column!r}, but it is empty.")
        return [text for text in texts if text]

    def answer_text(self, row: Row) -> str:
        return self.reference(row)[0]


class Scored(Answers):
    """An answer that is found by scoring candidates."""

    @abstractmethod
    def candidates(self, row: Row) -> Words: ...

    @abstractmethod
    def named(self, row: Row) -> int:
        """Which candidate the row's answer names."""

    def gold(self, row: Row) -> int:
        """Which candidate is right."""
        shares = self.target_probs(row)
        return shares.index(max(shares)) if shares else self.named(row)

    def kept(self, row: Row) -> Any:
        """The row's answer as a saved demonstration holds it."""
        return self.reference(row)

    def target_probs(self, row: Row) -> tuple[float, ...]:
        """The probabilities to learn, if the row gives some in place of one answer."""
        if not isinstance(given := get_cell(row, self.target), Mapping):
            return ()
        names, known = [*map(str, self.candidates(row))], {str(k): v for k, v in given.items()}
        shares = tuple(known.pop(name, 0) for name in names)
        sound = all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares)
        if known or not sound or abs(sum(shares) - 1) > 0.01:
            raise SoftpromptError(
                f"expected {self.target!r} to hold one answer, or probabilities of "
                f"{format_list(names)} that sum to 1, but found {short_repr(given)}."
            )
        return tuple(share / sum(shares) for share in shares)

    def vote(self, ballots: Sequence[np.ndarray]) -> np.ndarray:
        """From several prompts' probabilities: a vote each, and one that their mean shares out."""
        if len(ballots) == 1:
            return ballots[0]
        votes = np.bincount(np.argmax(ballots, 1), minlength=len(ballots[0]))
        return (votes + np.mean(ballots, 0)) / (len(ballots) + 1)

    def decide(self, probabilities: Mapping[Label, float]) -> Label:
        return max(probabilities, key=probabilities.__getitem__)

    def reference(self, row: Row) -> Label:
        return list(self.candidates(row))[self.gold(row)]

    def answer_text(self, row: Row) -> str:
        return list(self.candidates(row).values())[self.gold(row)][0]


class Labels(Scored):
    def __init__(self, target: str, words: Words) -> None:
        super().__init__(target)
        self.words, self.labels = words, list(words)
        self._exact = {str(label): index for index, label in enumerate(words)}
        self._folded: dict[str, list[int]] = {}
        for index, label in enumerate(words):
            self._folded.setdefault(normalize_label(label), []).append(index)

    def candidates(self, row: Row) -> Words:
        return self.words

    def named(self, row: Row) -> int:
        value = get_cell(row, self.target)
        # A class from `datasets` has both a name and a number, and the task may use either.
        for text in (as_text(value, self.target), str(getattr(value, "number", value))):
            if text in self._exact:
                return self._exact[text]
            if len(matches := self._folded.get(normalize_label(text), [])) == 1:
                return matches[0]
        raise SoftpromptError(
            f"expected one of the labels {format_list(self.labels)} in {self.target!r}, but found "
            f"{short_repr(value)}. Correct the row, or name the labels as the data does, as in "
            "labels={0: 'bad', 1: 'good'} or --labels 0=bad 1=good."
        )


class Scale(Scored):
    """A number between two labels, which stand for the ends of a scale."""

    def __init__(self, target: str, words: Words) -> None:
        super().__init__(target)
        ends = [end for end in words if not isinstance(end, str) and math.isfinite(end)]
        if len(words) != 2 or len(ends) != 2:
            raise SoftpromptError(
                "Regression needs the two ends of its scale, as in labels={0: 'No', 5: 'Yes'}, "
                f"but found {format_list(words)}."
            )
        self.words, self._ends = words, ends

    def candidates(self, row: Row) -> Words:
        return self.words

    def named(self, row: Row) -> int:
        return int(self.target_probs(row)[1] > 0.5)

    def target_probs(self, row: Row) -> tuple[float, ...]:
        first, second = self._ends
        share = (self.reference(row) - first) / (second - first)
        return 1 - share, share

    def vote(self, ballots: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean(ballots, 0)

    def decide(self, probabilities: Mapping[Label, float]) -> float:
        return sum(end * probabilities[end] for end in self._ends)

    def reference(self, row: Row) -> float:
        value, (low, high) = get_cell(row, self.target), sorted(self._ends)
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not low <= number <= high:
            raise SoftpromptError(
                f"expected a number from {low} to {high} in {self.target!r}, such as "
                f"{(low + high) / 2}, but found {short_repr(value)}. Correct it, or the labels."
            )
        return number


class Choices(Scored):
    """Each row brings its options: as a list in one column, or one in each of several."""

    def __init__(self, target: str, columns: str | Sequence[str]) -> None:
        super().__init__(target)
        self.columns = columns

    def options(self, row: Row) -> list[str]:
        if not isinstance(self.columns, str):
            return [as_text(get_cell(row, column), column).strip() for column in self.columns]
        values = get_cell(row, self.columns)
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise SoftpromptError(
                f"expected a list of options in {self.columns!r}, but found {short_repr(values)}. "
                "If each option has a column, give choices= a list of the columns."
            )
        return [as_text(value, self.columns).strip() for value in values]

    def candidates(self, row: Row) -> Words:
        # A table leaves cells empty where a row has fewer options than others.
        words: Words = {option: (option,) for option in self.options(row) if option}
        if len(words) < 2:
            raise SoftpromptError(f"expected at least two options, but found {format_list(words)}.")
        return words

    def kept(self, row: Row) -> Any:
        answer = str(self.reference(row))
        if answer.isdigit() and not isinstance(self.columns, str):  # It could pass for a place.
            return self.columns[self.options(row).index(answer)]
        return answer

    def named(self, row: Row) -> int:
        value, options = get_cell(row, self.target), self.options(row)
        text = as_text(value, self.target).strip()
        names = [] if isinstance(self.columns, str) else self.columns
        meant = {option for option in options if option == text}
        meant = meant or {
            o
            for n, o in zip(names, options, strict=False)
            if normalize_name(n) == normalize_name(text)
        }
        # In a table a number is text too, and so may be either.
        if isinstance(value, Integral) or names or not meant:
            meant |= {option for index, option in enumerate(options) if str(index) == text}
        if len(meant := meant - {""}) != 1:
            raise SoftpromptError(
                f"expected {self.target!r} to name one of {format_list(options)}, by its text, its "
                f"column or its place from 0, but {short_repr(value)} names {format_list(sorted(meant))}."
                + " Give the column's name instead."
                * bool(meant)
            )
        return list(self.candidates(row)).index(meant.pop())


def label_words(labels: Any) -> dict[Label, tuple[str, ...]]:
    """A user's `labels=`, as each name with its synonyms."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise SoftpromptError(f"labels must be a list or a dict, but is {short_repr(labels)}.")
    if isinstance(labels, set | frozenset):
        labels = sorted(labels, key=str)  # A set's order differs between processes.
    pairs = labels.items() if isinstance(labels, Mapping) else [(n, str(n)) for n in labels]
    verbalizer: dict[Label, tuple[str, ...]] = {}
    for name, words in pairs:
        name = name.item() if hasattr(name, "item") else name  # NumPy's scalars aren't JSON.
        words = words if isinstance(words, list | tuple) else [words]
        if not isinstance(name, Label) or name in verbalizer:
            raise SoftpromptError(
                f"Each label needs a name of its own, as text or a number; found {short_repr(name)}."
            )
        if not words or not all(isinstance(word, str) and word.strip() for word in words):
            raise SoftpromptError(
                f"Expected a word, a phrase or a list of them for the label {short_repr(name)}, "
                f"but found {short_repr(words)}."
            )
        verbalizer[name] = tuple(
            dict.fromkeys(as_unicode(word.strip(), "labels") for word in words)
        )
    if len(verbalizer) < 2:
        raise SoftpromptError(
            f"Classifying needs at least two labels, but found {format_list(verbalizer)}. "
            "To generate text, leave labels out."
        )
    return verbalizer
