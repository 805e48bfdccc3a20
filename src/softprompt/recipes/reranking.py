"""Sample several candidates and rank them (Suzgun, Melas-Kyriazi and Jurafsky, 2022)."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch

from softprompt.data.sources import Data, read_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.model import PromptModel, embed_sentences
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import get_cell
from softprompt.tasks.task import EMBEDDER

Fields = dict[str, str]
Scorer = Callable[[Sequence[Fields], Sequence[str]], Sequence[float]]
"""A function from rows' fields, and a candidate text for each, to scores of zero or more."""

FLUENCY_BATCH_SIZE = 32


def rerank(
    model: PromptModel,
    rows: Data,
    task: str,
    scorers: Sequence[Scorer],
    samples: int = 3,
    **options: Any,
) -> list[list[tuple[str, float]]]:
    """Sample several texts for each row, and rank them by the product of their scores.

    Args:
        model: The model that holds the task.
        rows: The inputs.
        task: The name of a task that generates.
        scorers: Functions such as those from `label_scorer`. Each takes a list of rows and a list
            of as many texts, and returns a score of zero or more for each pair.
        samples: How many texts to sample for each row.
        options: Generation options, as for `model.generate`. The default temperature is 0.9.

    Returns:
        For each row, its different texts with their scores, best first. A row for which nothing
        was written gets `[("", 0.0)]`.
    """
    definition = model.get_task(task)
    require_count("samples", samples, 1, 1000)
    if not isinstance(scorers, Sequence) or not all(callable(scorer) for scorer in scorers):
        raise SoftpromptError(f"Expected a list of scorers, but found {short_repr(scorers)}.")
    inputs = read_rows(rows, definition.columns)
    repeated_rows = [row for row in inputs for _ in range(samples)]
    sampled = model.generate(repeated_rows, task, **{"temperature": 0.9, **options})

    # Pairs of a row's index and a text, with no repeats.
    candidates = dict.fromkeys(
        (index // samples, text) for index, text in enumerate(sampled) if text
    )
    fields = [definition.fields(inputs[row_index]) for row_index, _ in candidates]
    texts = [text for _, text in candidates]
    scores = _multiply_scores(scorers, fields, texts)

    rankings: list[list[tuple[str, float]]] = [[] for _ in inputs]
    for (row_index, text), score in zip(candidates, scores, strict=True):
        rankings[row_index].append((text, score))
    for ranking in rankings:
        ranking.sort(key=lambda pair: pair[1], reverse=True)
        if not ranking:
            ranking.append(("", 0.0))
    return rankings


def label_scorer(model: PromptModel, task: str, label: Label) -> Scorer:
    """Make a scorer for `rerank` that gives a classifier's probability of one label for a text.

    Args:
        model: The model that holds the classifier.
        task: The name of the classifier, whose template must have a single field.
        label: The label that a good text has.
    """
    classifier = model.get_task(task)
    if not classifier.scored:
        raise SoftpromptError(f"{task!r} gives no probabilities. Name a task that classifies.")
    labels = classifier.labels
    if label not in labels:
        raise SoftpromptError(
            f"{task!r} has no label {short_repr(label)}, only {format_list(labels)}."
        )

    def score(rows: Sequence[Fields], texts: Sequence[str]) -> list[float]:
        return [probs[label] for probs in model.predict_proba(texts, task)]

    return score


def similarity_scorer(column: str, embedder: str = EMBEDDER) -> Scorer:
    """Make a scorer for `rerank` that gives how close a text is in meaning to its row's input.

    Args:
        column: The field of the row to compare the text with.
        embedder: The sentence encoder. The score is the cosine of its two embeddings, or zero if
            that is negative.
    """

    def score(rows: Sequence[Fields], texts: Sequence[str]) -> list[float]:
        # Both are [texts, width], and of unit length.
        input_vectors = embed_sentences([get_cell(row, column) for row in rows], embedder)
        text_vectors = embed_sentences(texts, embedder)
        cosines = (input_vectors * text_vectors).sum(1)
        return cosines.clip(min=0).tolist()

    return score


def fluency_scorer(model: PromptModel) -> Scorer:
    """Make a scorer for `rerank` that gives how likely a decoder finds a text.

    The score is the geometric mean of the tokens' probabilities, so short texts aren't favoured.
    """

    @torch.no_grad()
    def score(rows: Sequence[Fields], texts: Sequence[str]) -> list[float]:
        # Each text is scored as the answer to an empty line.
        examples = [{"nothing": "", "target": text} for text in texts]
        scores = []
        with temporary_task(model, Task("{nothing}\n")) as name:
            for start in range(0, len(examples), FLUENCY_BATCH_SIZE):
                batch = model.collate(examples[start : start + FLUENCY_BATCH_SIZE], name)
                scores += torch.exp(-model(batch).losses).tolist()
        return scores

    return score


def _multiply_scores(
    scorers: Sequence[Scorer], fields: list[Fields], texts: list[str]
) -> list[float]:
    if not texts:
        return []
    factors: list[list[float]] = [[] for _ in texts]
    for scorer in scorers:
        scores = scorer(fields, texts)
        if not isinstance(scores, Sized) or len(scores) != len(texts):
            raise SoftpromptError(
                f"A scorer takes lists of rows and candidates, and returns a score for each. "
                f"Expected {len(texts)} scores, but found {short_repr(scores)}."
            )
        if not all(score >= 0 for score in scores):
            raise SoftpromptError(
                "Scores are multiplied, so they can't be negative, but found "
                f"{short_repr(scores)}. Give probabilities, not their logarithms."
            )
        for text_factors, score in zip(factors, scores, strict=True):
            text_factors.append(float(score))
    return [math.prod(text_factors) for text_factors in factors]
