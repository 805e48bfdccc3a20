"""A row's candidate answers as token ids."""

import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from softprompt.errors import SoftpromptError, SoftpromptWarning, format_list, short_repr
from softprompt.tasks.example import TokenIds
from softprompt.tasks.layout import Layout
from softprompt.tasks.vocabulary import AnswerContext, Vocabulary, common_length

# With this many labels, and either this many nodes in their trie or, on a masked LM, this many
# lengths, scoring every label would cost a training row several times its input.
MANY_LABELS = 20
MANY_TRIE_NODES = 64
MANY_LENGTHS = 3


class Candidates(NamedTuple):
    """The fields of an `Example` that say what is scored."""

    answers: tuple[TokenIds, ...]
    labels: tuple[int, ...]
    gold: int


@dataclass
class Verbalizer:
    """The tokens of each label's words."""

    answers: tuple[TokenIds, ...]
    labels: tuple[int, ...]
    """The index of the label that each answer spells."""
    masked: bool = False
    expensive: bool = False
    """Whether training should `subsample` the labels."""
    _subsamples: dict[tuple[int, frozenset[int]], Candidates] = field(default_factory=dict)

    @classmethod
    def from_words(
        cls, label_words: Iterable[Sequence[str]], layout: Layout, context: AnswerContext
    ) -> "Verbalizer":
        """Tokenise each label's synonyms as they read in `context`."""
        labels, words = [], []
        for label, synonyms in enumerate(label_words):
            labels += [label] * len(synonyms)
            words += [layout.clip(word) for word in synonyms]
        encoded = layout.vocabulary.encode_answers(words, context)
        _check_distinct(labels, words, encoded)

        # In sorted order, an answer that begins others comes just before one of them.
        neighbours = list(pairwise([(), *sorted(set(encoded))]))
        masked = layout.spec.kind == "masked"
        if masked:  # Its number of masks tells a label from a longer one.
            answers = tuple(encoded)
            is_long = len(set(map(len, answers))) > MANY_LENGTHS
        else:
            prefixes = {ids for ids, following in neighbours if following[: len(ids)] == ids}
            answers = tuple(ids + layout.closing_ids if ids in prefixes else ids for ids in encoded)
            nodes = sum(len(ids) - 1 - common_length(previous, ids) for previous, ids in neighbours)
            is_long = nodes > MANY_TRIE_NODES
        num_labels = labels[-1] + 1
        return cls(answers, tuple(labels), masked, expensive=is_long and num_labels > MANY_LABELS)

    @classmethod
    def from_label_vectors(cls, num_labels: int) -> "Verbalizer":
        """Labels that are learned vectors, and not words."""
        labels = tuple(range(num_labels))
        return cls(tuple((-1 - label,) for label in labels), labels)

    @cached_property
    def max_length(self) -> int:
        """The number of tokens in the longest answer."""
        return max(map(len, self.answers))

    def subsample(self, gold: int, seed: int) -> Candidates:
        """What to train on in place of every label: the right one alone, or against a few."""
        pairs = list(zip(self.answers, self.labels, strict=True))
        gold_answers = tuple(answer for answer, label in pairs if label == gold)
        if not self.masked:
            return Candidates(gold_answers, labels=(), gold=0)

        # Each length is a forward pass of its own, so take the right label's and one other.
        lengths = set(map(len, gold_answers))
        other_lengths = [len(answer) for answer in self.answers if len(answer) not in lengths]
        if other_lengths:
            lengths.add(random.Random(seed).choice(other_lengths))
        key = (gold, frozenset(lengths))
        if key not in self._subsamples:
            dropped = {label for answer, label in pairs if len(answer) not in lengths}
            answers = tuple(answer for answer, label in pairs if label not in dropped)
            labels = tuple(label for label in self.labels if label not in dropped)
            self._subsamples[key] = Candidates(answers, labels, gold)
        return self._subsamples[key]


def check_spelling(words: Sequence[str], vocabulary: Vocabulary, refuse: bool) -> None:
    """Warn of label words that hold `<unk>`. With `refuse`, one that is only that is an error."""
    advice = "Give each such label a word that the model knows: labels={name: word}."
    with_unknown = []
    for word, ids in zip(words, vocabulary.encode_answers(words), strict=True):
        if vocabulary.unknown not in ids:
            continue
        known_part = vocabulary.decode([token for token in ids if token != vocabulary.unknown])
        if refuse and not known_part.strip():
            raise SoftpromptError(
                f"This model's vocabulary can't spell the label word {short_repr(word)}, "
                f"which would be scored as <unk>. {advice}"
            )
        with_unknown.append(word)
    if with_unknown:
        message = f"Some of the label words {format_list(with_unknown)} became <unk>. {advice}"
        warnings.warn(message, SoftpromptWarning, stacklevel=2)


def _check_distinct(labels: list[int], words: list[str], encoded: list[TokenIds]) -> None:
    first_seen: dict[TokenIds, tuple[int, str]] = {}
    for label, word, ids in zip(labels, words, encoded, strict=True):
        first_label, first_word = first_seen.setdefault(ids, (label, word))
        if not ids or first_label != label:
            problem = f"the same tokens as {short_repr(first_word)}" if ids else "no tokens"
            raise SoftpromptError(
                f"The label word {short_repr(word)} has {problem} in this model's vocabulary. "
                "Give each label words that the model can tell apart: labels={name: word}."
            )
