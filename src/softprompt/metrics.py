"""Metrics that work offline. Each library is imported when needed, as they are slow to load."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks import Task
from softprompt.tasks.answers import Choices, Labels, Scale, Text

Metric = Any
"""A name, a function of `(predictions, references)`, or a metric from `evaluate.load`."""


def accuracy(predictions: Sequence[Any], references: Sequence[Any]) -> float:
    return statistics.fmean(p == r for p, r in zip(predictions, references, strict=True))


def f1(predictions: Sequence[Any], references: Sequence[Any]) -> float:
    from sklearn.metrics import f1_score

    return f1_score(list(map(str, references)), list(map(str, predictions)), average="macro")


def matthews(predictions: Sequence[Any], references: Sequence[Any]) -> float:
    from sklearn.metrics import matthews_corrcoef

    if len({*predictions, *references}) == 1:
        return 0.0
    return matthews_corrcoef(list(map(str, references)), list(map(str, predictions)))


def pearson(predictions: Sequence[Any], references: Sequence[Any]) -> float:
    try:
        return statistics.correlation(list(map(float, predictions)), list(map(float, references)))
    except statistics.StatisticsError:
        return 0.0  # One side is constant.
    except ValueError as error:
        raise SoftpromptError(f"pearson needs labels that are numbers: {error}.") from None


def spearman(predictions: Sequence[Any], references: Sequence[Any]) -> float:
    from scipy.stats import rankdata

    pearson(predictions, references)  # It refuses labels that aren't numbers.
    return pearson(*(rankdata(list(map(float, side))) for side in (predictions, references)))


def exact_match(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    return statistics.fmean(p in r for p, r in zip(predictions, references, strict=True))


def bleu(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    from sacrebleu import BLEU

    streams = list(zip_longest(*references))
    return BLEU(lowercase=True, force=True).corpus_score(predictions, streams).score


def rouge(predictions: Sequence[str], references: Sequence[list[str]]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(kinds, tokenizer=DefaultTokenizer())
    rows = [scorer.score_multi(r, p) for p, r in zip(predictions, references, strict=True)]
    return {kind: 100 * statistics.fmean(row[kind].fmeasure for row in rows) for kind in kinds}


# For each kind of answer: the usual metrics, and those that can be asked for as well.
_METRICS: dict[type, tuple[list[Callable[..., Any]], list[Callable[..., Any]]]] = {
    Labels: ([accuracy, f1, matthews], [pearson, spearman]),
    Choices: ([accuracy], []),
    Scale: ([pearson, spearman], []),
    Text: ([exact_match, bleu, rouge], []),
}


def choose(task: Task, metrics: Metric | Sequence[Metric] | None) -> list[Callable[..., Any]]:
    """The functions that the user asked for, or the usual ones for the task."""
    usual, others = _METRICS[type(task.answers)]
    if metrics is None:
        return list(usual)
    named = {metric.__name__: metric for metric in usual + others}
    chosen = []
    for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if hasattr(metric, "compute"):
            metric = _from_evaluate(metric, task)
        function = named.get(metric) if isinstance(metric, str) else metric
        if not callable(function):
            raise SoftpromptError(
                f"Expected a function or, for this task, one of the metrics {', '.join(named)}, "
                f"but found {short_repr(metric)}."
            )
        chosen.append(function)
    return chosen


def measure(
    metrics: Sequence[Callable[..., Any]],
    predictions: Sequence[Any],
    references: Sequence[Any],
    taken: Sequence[str] = (),
) -> dict[str, float]:
    """A figure whose name is in use, or `taken`, gains an underscore."""
    results: dict[str, float] = {}
    for metric in metrics:
        result = metric(predictions, references)
        if not isinstance(result, Mapping):
            result = {getattr(metric, "__name__", "metric"): result}
        numbers = {name: float(v) for name, v in result.items() if hasattr(v, "__float__")}
        if not numbers:
            raise SoftpromptError(
                f"Expected a number from a metric, but found {short_repr(result)}."
            )
        for name, number in numbers.items():
            while name in results or name in taken:
                name += "_"
            results[name] = number
    return results


def _from_evaluate(metric: Any, task: Task) -> Callable[..., Any]:
    numbers = {label: index for index, label in enumerate(task.labels)}

    def compute(predictions: Sequence[Any], references: Sequence[Any]) -> Any:
        # Its metrics take classes as numbers, and a lone reference as a string.
        if isinstance(task.answers, Labels):
            predictions, references = ([numbers[x] for x in xs] for xs in (predictions, references))
        elif not task.scored and all(len(texts) == 1 for texts in references):
            references = [texts[0] for texts in references]
        return metric.compute(predictions=predictions, references=references)

    return compute
