"""Metrics that work offline. Each library is imported when needed, as they are slow to load.

Each kind of answer in `tasks/answers/` lists the functions that suit it.
"""

import statistics
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import regex

from softprompt.errors import SoftpromptError, short_repr

if TYPE_CHECKING:
    from softprompt.tasks import Task

Label = str | int | float
MetricFunction = Callable[[Any, Any], object]
"""Maps a list of predictions and a list of references to a number, or to a dict of them."""


@runtime_checkable
class EvaluateMetric(Protocol):
    """A metric from `evaluate.load`."""

    def compute(self, *, predictions: Any, references: Any) -> object: ...


Metric = str | MetricFunction | EvaluateMetric
"""A name, a function of `(predictions, references)`, or a metric from `evaluate.load`."""

_NO_ANSWER = "\ue000"
"""Stands for None among labels as strings, where a label may be called "None"."""

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_CHARACTER = regex.compile(rf"[{_UNSPACED}\u3000-\u303f\uff00-\uffef]")
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{Nd}}]--[{_UNSPACED}]]+")


def accuracy(predictions: Sequence[Label], references: Sequence[Label]) -> float:
    """The share of predictions that equal their reference."""
    pairs = zip(predictions, references, strict=True)
    return statistics.fmean(prediction == reference for prediction, reference in pairs)


def coverage(predictions: Sequence[Label | None], references: Sequence[Label]) -> float:
    """The share of rows that were answered, and not left as None by the task's `threshold`."""
    return statistics.fmean(prediction is not None for prediction in predictions)


def answered_accuracy(predictions: Sequence[Label | None], references: Sequence[Label]) -> float:
    """The accuracy over the rows that were answered, or 0 if none was."""
    pairs = zip(predictions, references, strict=True)
    right = [prediction == reference for prediction, reference in pairs if prediction is not None]
    return statistics.fmean(right) if right else 0.0


def f1(predictions: Sequence[Label | None], references: Sequence[Label]) -> float:
    """The mean of the labels' F1 scores (macro F1). A prediction of None is a miss."""
    from sklearn.metrics import f1_score

    labels = sorted(set(_as_strings([*predictions, *references])) - {_NO_ANSWER})
    return f1_score(
        _as_strings(references), _as_strings(predictions), labels=labels, average="macro"
    )


def macro_f1(predictions: Sequence[Label | None], references: Sequence[Label]) -> float:
    """The same score as `f1`, under the name that balanced training prints."""
    return f1(predictions, references)


def matthews(predictions: Sequence[Label | None], references: Sequence[Label]) -> float:
    """The Matthews correlation coefficient, from -1 to 1."""
    from sklearn.metrics import matthews_corrcoef

    if len({*predictions, *references}) == 1:
        return 0.0
    return matthews_corrcoef(_as_strings(references), _as_strings(predictions))


def pearson(predictions: Sequence[Label], references: Sequence[Label]) -> float:
    """Pearson's correlation, or 0 if either side is constant."""
    try:
        return statistics.correlation(_as_numbers(predictions), _as_numbers(references))
    except statistics.StatisticsError:
        return 0.0


def spearman(predictions: Sequence[Label], references: Sequence[Label]) -> float:
    """Spearman's rank correlation, or 0 if either side is constant."""
    from scipy.stats import rankdata

    return pearson(rankdata(_as_numbers(predictions)), rankdata(_as_numbers(references)))


def exact_match(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    """The share of predictions that equal one of their row's references."""
    pairs = zip(predictions, references, strict=True)
    return statistics.fmean(prediction in texts for prediction, texts in pairs)


def bleu(predictions: Sequence[str], references: Sequence[list[str]]) -> float:
    """sacreBLEU's corpus score in lower case, from 0 to 100. Each row has a list of references."""
    from sacrebleu import BLEU

    hypotheses = [space_characters(text) for text in predictions]
    spaced = [[space_characters(text) for text in texts] for texts in references]
    # Without `effective_order`, a corpus in which no answer has four words scores 0.
    scorer = BLEU(lowercase=True, force=True, effective_order=True)
    return scorer.corpus_score(hypotheses, list(zip_longest(*spaced))).score


def rouge(predictions: Sequence[str], references: Sequence[list[str]]) -> dict[str, float]:
    """ROUGE-1, ROUGE-2 and ROUGE-L, from 0 to 100: the mean F1 with each row's best reference."""
    from rouge_score.rouge_scorer import RougeScorer

    variants = ["rouge1", "rouge2", "rougeL"]
    tokenizer = _WordTokenizer()
    scorer = RougeScorer(variants, tokenizer=tokenizer)
    rows = []
    for prediction, texts in zip(predictions, references, strict=True):
        words = tokenizer.tokenize(prediction)
        if any(words == tokenizer.tokenize(text) for text in texts):
            # One word has no bigram, so the scorer would give a perfect answer 0.
            rows.append(dict.fromkeys(variants, 1.0))
        else:
            scores = scorer.score_multi(texts, prediction)
            rows.append({variant: scores[variant].fmeasure for variant in variants})
    return {variant: 100 * statistics.fmean(row[variant] for row in rows) for variant in variants}


def choose(task: "Task", metrics: Metric | Sequence[Metric] | None) -> list[MetricFunction]:
    """The functions for the metrics that the user asked for or, with None, the task's defaults."""
    answers = task.answers
    if metrics is None:
        return list(answers.default_metrics)
    by_name = {f.__name__: f for f in (*answers.default_metrics, *answers.other_metrics)}
    requested = metrics if isinstance(metrics, list | tuple) else [metrics]
    functions = []
    for metric in requested:
        if isinstance(metric, EvaluateMetric):
            functions.append(_from_evaluate(metric, task))
        elif callable(metric):
            functions.append(metric)
        elif isinstance(metric, str) and metric in by_name:
            functions.append(by_name[metric])
        else:
            raise SoftpromptError(
                f"Expected a function or, for this task, one of the metrics {', '.join(by_name)}, "
                f"but found {short_repr(metric)}."
            )
    return functions


def measure(
    metrics: Sequence[MetricFunction],
    predictions: Sequence[object],
    references: Sequence[object],
    taken: Sequence[str] = (),
) -> dict[str, float]:
    """Every number that the metrics give, by name.

    A nested result is flattened, so `{"cat": {"f1": 1}}` gives `cat_f1`. A name that is already in
    use, or among `taken`, gains an underscore.
    """
    results: dict[str, float] = {}
    for metric in metrics:
        result = metric(predictions, references)
        if not isinstance(result, Mapping):
            result = {getattr(metric, "__name__", "metric"): result}
        numbers = _flatten(result, path=())
        if not numbers:
            raise SoftpromptError(
                f"Expected a number from a metric, but found {short_repr(result)}."
            )
        # Training keeps its best step by the first result, which should be an overall score.
        numbers.sort(key=lambda entry: len(entry[0]))
        for path, number in numbers:
            name = "_".join(path)
            while name in results or name in taken:
                name += "_"
            results[name] = number
    return results


def _flatten(value: object, path: tuple[str, ...]) -> list[tuple[tuple[str, ...], float]]:
    """Each number in a metric's result, with the keys and indices that lead to it."""
    if hasattr(value, "tolist"):  # An array or a tensor.
        value = value.tolist()
    if hasattr(value, "_asdict"):  # A named tuple.
        value = value._asdict()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        numbers = []
        for key, inner in value.items():
            numbers += _flatten(inner, (*path, str(key)))
        return numbers
    return [(path, float(value))] if hasattr(value, "__float__") else []


def _from_evaluate(metric: EvaluateMetric, task: "Task") -> MetricFunction:
    def compute(predictions: Sequence[object], references: Sequence[object]) -> object:
        predictions, references = task.answers.to_evaluate_format(predictions, references)
        return metric.compute(predictions=predictions, references=references)

    return compute


class _WordTokenizer:
    """Splits English as rouge-score's default does, but keeps the letters of every script."""

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text).lower()
        words = _WORD.findall(text)
        return words if words else text.split()  # An answer may be all symbols.


def space_characters(text: str) -> str:
    """Do what sacreBLEU's `zh` and `char` tokenizers do, but leave other scripts as they are."""
    return _UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def _as_strings(labels: Sequence[Label | None]) -> list[str]:
    return [_NO_ANSWER if label is None else str(label) for label in labels]


def _as_numbers(labels: Sequence[Label]) -> list[float]:
    try:
        return [float(label) for label in labels]
    except (TypeError, ValueError) as error:
        raise SoftpromptError(f"A correlation needs labels that are numbers: {error}.") from None
