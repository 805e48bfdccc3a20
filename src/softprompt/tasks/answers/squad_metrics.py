"""SQuAD's two scores, from 0 to 1. A row with no references has the empty text as its answer."""

import string
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

import regex

from softprompt.metrics import space_characters

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = regex.compile(r"\b(a|an|the)\b")


def exact_match(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    """The share of predictions that equal a reference, but for case, punctuation and articles."""
    return _mean_of_best(lambda first, second: float(first == second), predictions, references)


def f1(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    """The mean F1 of the words that a prediction shares with its row's closest reference."""
    return _mean_of_best(_word_f1, predictions, references)


def _mean_of_best(
    compare: Callable[[list[str], list[str]], float],
    predictions: Sequence[str],
    references: Sequence[list[str]],
) -> float:
    scores = []
    for prediction, texts in zip(predictions, references, strict=True):
        answers = [words for words in map(_words, texts) if words] or [[]]
        scores.append(max(compare(_words(prediction), words) for words in answers))
    return fmean(scores)


def _words(text: str) -> list[str]:
    """SQuAD's normalising. In a script with no spaces, each character counts as a word."""
    text = space_characters(text).lower().translate(_NO_PUNCTUATION)
    return _ARTICLE.sub(" ", text).split()


def _word_f1(predicted: list[str], expected: list[str]) -> float:
    if not predicted or not expected:
        return float(predicted == expected)
    shared = (Counter(predicted) & Counter(expected)).total()
    return 2 * shared / (len(predicted) + len(expected))
