"""A task's labels as token ids."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.example import TokenIds
from softprompt.tasks.vocabulary import Vocabulary, common_length

# Past all of these, scoring every label would cost a training row several times its input.
MANY_LABELS = 20
MANY_BRANCHES = 64
MANY_LENGTHS = 3

Choice = tuple[tuple[TokenIds, ...], tuple[int, ...], int]
"""An example's answers, labels and gold label."""


@dataclass
class Verbalizer:
    answers: tuple[TokenIds, ...]
    labels: tuple[int, ...]
    masked: bool
    costly: bool
    _cheaper: dict[object, Choice] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        synonyms: Sequence[Sequence[str]],
        vocabulary: Vocabulary,
        after_newline: bool,
        end: int | None,
    ) -> "Verbalizer":
        """`end` closes a label that begins another. A masked LM has none: its masks count."""
        words = [(i, word) for i, words in enumerate(synonyms) for word in words]
        encoded = vocabulary.encode_answers([word for _, word in words], after_newline)
        owners: dict[TokenIds, tuple[int, str]] = {}
        for (label, word), ids in zip(words, encoded, strict=True):
            owner, twin = owners.setdefault(ids, (label, word))
            if not ids or owner != label:
                problem = f"the same tokens as {short_repr(twin)}" if ids else "no tokens"
                raise SoftpromptError(
                    f"The label word {short_repr(word)} has {problem} in this model's vocabulary. "
                    "Give each label words that the model can tell apart: labels={name: word}."
                )
        # In order, a label that begins others comes just before one of them.
        pairs = list(pairwise([(), *sorted(owners)]))
        stems = {first for first, second in pairs if second[: len(first)] == first}
        branches = sum(len(second) - 1 - common_length(first, second) for first, second in pairs)
        answers = tuple((*ids, end) if end is not None and ids in stems else ids for ids in encoded)
        long = (
            len(set(map(len, answers))) > MANY_LENGTHS if end is None else branches > MANY_BRANCHES
        )
        costly = long and len(synonyms) > MANY_LABELS
        return cls(answers, tuple(label for label, _ in words), end is None, costly)

    @classmethod
    def learned(cls, count: int) -> "Verbalizer":
        labels = tuple(range(count))
        return cls(tuple((-1 - label,) for label in labels), labels, masked=False, costly=False)

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.answers))

    def cheaper(self, gold: int, tokens: TokenIds) -> Choice:
        """An objective for costly labels: the right label alone, or against some of the others."""
        own = tuple(a for a, label in zip(self.answers, self.labels, strict=True) if label == gold)
        if not self.masked:
            return own, (), 0
        # Each length is a pass of its own: take the right label's and, drawn by row, one other.
        lengths = set(map(len, own))
        others = [len(answer) for answer in self.answers if len(answer) not in lengths]
        lengths |= {random.Random(hash(tokens)).choice(others or [0])}
        key = (gold, frozenset(lengths))
        if key not in self._cheaper:
            pairs = list(zip(self.answers, self.labels, strict=True))
            dropped = {label for answer, label in pairs if len(answer) not in lengths}
            answers, labels = zip(*(pair for pair in pairs if pair[1] not in dropped), strict=True)
            self._cheaper[key] = answers, labels, gold
        return self._cheaper[key]
