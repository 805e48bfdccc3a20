"""The tags that are scored at each token, and the best sequence of them that is well formed."""

from collections.abc import Sequence

import numpy as np

from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.answers.base import Label
from softprompt.tasks.answers.scored import LabelWords
from softprompt.tasks.answers.span_metrics import OUTSIDE, split_tag
from softprompt.tasks.rows import normalize_label

MAX_LABELS = 1000


class TagScheme:
    """A task's tags, one for each label vector.

    Args:
        words: The task's labels with their words. For BIO they are the types of span, or tags.
        plain: Whether each label is itself a tag. Otherwise the tags are `O`, and a `B-` and an
            `I-` for each type.

    Attributes:
        labels: The types of span, or the plain tags.
        tags: Each tag with the word from which its vector starts.
        continuations: `[tags]`: the tag of a further token of the same word or span.
    """

    def __init__(self, words: LabelWords, plain: bool) -> None:
        if len(words) > MAX_LABELS:
            raise SoftpromptError(f"Spans have at most {MAX_LABELS:,} labels, not {len(words):,}.")
        self.plain = plain
        self._given_labels = list(words)
        self.labels: dict[str, Label] = {}
        self.tags: dict[Label, str] = {} if plain else {OUTSIDE: "other"}
        for label, (word, *_) in words.items():
            name = str(label)
            if plain:
                self.labels[name] = label
                self.tags[name] = word
            elif name != OUTSIDE:
                name, word = split_tag(name)[1], split_tag(word)[1]
                self.labels.setdefault(name, name if isinstance(label, str) else label)
                self.tags |= {f"B-{name}": word, f"I-{name}": word}
        if len(self.tags) < 2:
            raise SoftpromptError(
                f"Tagging needs a type of span, or two plain tags, but found {format_list(words)}."
            )
        self.names = [str(tag) for tag in self.tags]
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._by_normalized_name = {normalize_label(name): name for name in self.labels}

        indices = np.arange(len(self.names))
        self.continuations = indices if plain else indices + indices % 2
        self._continues = (self.continuations == indices) & (indices > 0) & (not plain)  # [tags]

    def first_index(self, label: str) -> int:
        """The index of the tag of the first token of a span."""
        return self._indices[label if self.plain else f"B-{label}"]

    def read_label(self, cell: object) -> str:
        """The name of the label that a cell names, whatever its case."""
        name = str(cell)
        if name not in self.labels:
            name = self._by_normalized_name.get(normalize_label(cell), name)
        if name not in self.labels:
            raise SoftpromptError(
                f"expected one of the labels {format_list(self.labels)}, but found "
                f"{short_repr(cell)}. Correct the row, or add it to labels=."
            )
        return name

    def read_tag(self, cell: object) -> str:
        """A word's tag. A number is a place in `labels=`, if those are whole tags."""
        labels_are_tags = self.plain or OUTSIDE in self._given_labels
        is_number = isinstance(cell, int) and str(cell) not in self.labels
        if isinstance(cell, int) and is_number:
            if not labels_are_tags or not 0 <= cell < len(self._given_labels):
                raise SoftpromptError(
                    f"expected a tag's name, but found the number {cell}. To use numbers, list "
                    "every tag in their order, as in labels=['O', 'B-city', 'I-city']."
                )
            cell = self._given_labels[cell]
        tag = str(cell).strip()
        if self.plain:
            return self.read_label(tag)
        if tag == OUTSIDE:
            return tag
        _, label = split_tag(tag)
        if label == tag:
            raise SoftpromptError(
                f"expected a tag such as O, {self.names[1]} or {self.names[2]}, but found "
                f"{short_repr(cell)}. For tags such as parts of speech, pass tag_scheme='plain'."
            )
        return tag[:2] + self.read_label(label)

    def best_tags(self, scores: np.ndarray) -> list[str]:
        """From `[positions, tags]` scores, the likeliest tags in which each `I-` has its `B-`."""
        path = scores.argmax(axis=1)  # [positions]
        previous = np.concatenate([[0], path])[:-1]
        is_stray = self._continues[path] & (self.continuations[previous] != path)
        if is_stray.any():
            path = np.array(self._viterbi(scores))
        return [self.names[index] for index in path]

    def _viterbi(self, scores: np.ndarray) -> Sequence[int]:
        inside = np.flatnonzero(self._continues)  # [types]. Each `B-` comes just before its `I-`.
        totals = np.where(self._continues, -np.inf, scores[0])  # [tags]
        best_previous = np.zeros(scores.shape, np.int16)  # [positions, tags]
        for position in range(1, len(scores)):
            previous = best_previous[position]
            previous[:] = totals.argmax()
            previous[inside] = inside - (totals[inside - 1] > totals[inside])
            totals = totals[previous] + scores[position]
        path = [int(totals.argmax())]
        for previous in best_previous[:0:-1]:
            path.append(int(previous[path[-1]]))
        return path[::-1]
