"""Draw several candidates and rank them (Suzgun, Melas-Kyriazi and Jurafsky, 2022)."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

import torch

from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Label, Task
from softprompt.tasks.neighbours import embed
from softprompt.tasks.rows import get_cell
from softprompt.tasks.task import EMBEDDER

Scorer = Callable[[Sequence[dict[str, str]], Sequence[str]], Sequence[float]]
"""From rows' fields, and a candidate for each, to scores of zero or more."""


def rerank(
    model: PromptModel,
    rows: Any,
    task: str,
    scorers: Sequence[Scorer],
    samples: int = 3,
    **options: Any,
) -> list[list[tuple[str, float]]]:
    """Each row's different candidates with the product of their scores, best first."""
    spec, samples = model.bound_task(task).task, require_count("samples", samples, most=1000)
    if not isinstance(scorers, Sequence) or not all(map(callable, scorers)):
        raise SoftpromptError(f"Expected a list of scorers, but found {short_repr(scorers)}.")
    rows = read_rows(rows, spec.columns)
    repeated = [row for row in rows for _ in range(samples)]
    texts = model.generate(repeated, task, **{"temperature": 0.9, **options})
    pairs = list(dict.fromkeys((n // samples, text) for n, text in enumerate(texts) if text))
    fields, candidates = [spec.fields(rows[n]) for n, _ in pairs], [text for _, text in pairs]
    columns = [scorer(fields, candidates) for scorer in scorers] if pairs else []
    for column in columns:
        if not isinstance(column, Sized) or len(column) != len(pairs):
            raise SoftpromptError(
                f"A scorer takes lists of rows and candidates, and returns a score for each. "
                f"Expected {len(pairs)} scores, but found {short_repr(column)}."
            )
    ranked: list[list[tuple[str, float]]] = [[] for _ in rows]
    for (index, text), *scores in zip(pairs, *columns, strict=True):
        if not all(score >= 0 for score in scores):
            raise SoftpromptError(
                f"Scores are multiplied, so they can't be negative, but found {short_repr(scores)}. "
                "Give probabilities, not their logarithms."
            )
        ranked[index].append((text, math.prod(map(float, scores))))
    return [sorted(own, key=lambda pair: -pair[1]) or [("", 0.0)] for own in ranked]


def label_scorer(model: PromptModel, task: str, label: Label) -> Scorer:
    """The probability that a classifier with one field gives the candidate this label."""
    if label not in (labels := model.bound_task(task).task.labels):
        raise SoftpromptError(
            f"{task!r} has no label {short_repr(label)}, only {format_list(labels)}."
        )
    return lambda _, texts: [probs[label] for probs in model.predict_proba(texts, task)]


def similarity_scorer(column: str, embedder: str = EMBEDDER) -> Scorer:
    """The cosine between the candidate and a field of its row, by sentence embedding."""

    def score(rows: Sequence[dict[str, str]], texts: Sequence[str]) -> list[float]:
        sources = embed(embedder, [get_cell(row, column) for row in rows])
        return (sources * embed(embedder, texts)).sum(1).clip(min=0).tolist()

    return score


def fluency_scorer(model: PromptModel) -> Scorer:
    """A decoder's probability per token for the candidate, so that short ones aren't favoured."""

    @torch.no_grad()
    def score(rows: Sequence[dict[str, str]], texts: Sequence[str]) -> list[float]:
        lessons = [{"nothing": "", "target": text} for text in texts]
        with temporary_task(model, Task("{nothing}\n")) as name:
            batches = (model.collate(lessons[n : n + 32], name) for n in range(0, len(texts), 32))
            return torch.cat([model(batch).losses for batch in batches]).neg().exp().tolist()

    return score
