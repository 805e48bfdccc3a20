"""Score a task on held-out rows, and keep the weights of the step that scores best."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor, nn

from softprompt import inference
from softprompt.bound_task import BoundTask
from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.inference.offline import score
from softprompt.metrics import Metric, MetricFunction, choose, measure
from softprompt.model import PromptModel
from softprompt.report.confidence import GradedAnswers
from softprompt.report.labels import built_in_only, count_confusion, score_commonest, score_labels
from softprompt.tasks import Label, Task, TruncationStats
from softprompt.tasks.rows import Row, map_rows
from softprompt.training import temperature
from softprompt.training.distributed import Processes, distributed_map, join_processes
from softprompt.training.history import RECORD_KEYS
from softprompt.training.sampler import RowExamples, digest


@dataclass(frozen=True)
class EvalResult:
    """A task's scores on some held-out rows.

    Attributes:
        metrics: Each metric's value by its name, and then the mean `loss`.
        rank: What results are compared by, the higher the better: the first metric, and then the
            negated loss.
        only_label: The one answer that was predicted for rows whose labels differ, or None.
    """

    metrics: dict[str, float]
    rank: list[float]
    only_label: Label | None


class Validation:
    """Held-out rows, checked and rendered once so that they can be scored again and again.

    With no `metrics`, a task that chooses its answer is judged by its first default metric, such
    as accuracy, or by macro F1 if it is `balanced`. A task that generates is judged by its loss.
    A task's `threshold` is ignored.
    """

    def __init__(
        self,
        model: PromptModel,
        name: str,
        data: Data,
        metrics: Metric | None,
        stats: TruncationStats,
        balanced: bool = False,
    ) -> None:
        self._runner = model.runner
        self._bound_task = model.bound_task(name)
        task, encoder = self._bound_task.task, self._bound_task.encoder
        if task.threshold is not None:
            # Counting abstentions as errors would favour whichever step is most overconfident.
            task = task.replace(threshold=None)
            self._bound_task = BoundTask(task, encoder, model.runner, model.vocabulary)
        if metrics is None and balanced:
            self.metrics = [_macro_f1(task), choose(task, None)[0]]
        elif metrics is None:
            self.metrics = [] if task.answers.generates else choose(task, None)[:1]
        elif metrics == "loss":
            self.metrics = []  # The loss is always measured.
        else:
            self.metrics = choose(task, metrics)
        is_default = metrics is None
        self._baseline_metrics = self.metrics if is_default else built_in_only(task, self.metrics)

        self.rows = read_labelled_rows(data, task)
        if not self.rows:
            raise SoftpromptError("The validation data has no rows.")
        locations = row_locations(self.rows)
        self._references = map_rows(task.answers.reference, self.rows, locations)
        renderer = self._bound_task.renderer
        self._examples = renderer.training_examples(self.rows, locations, stats, exact=True)
        self.digest = digest(self._examples)
        self.num_tokens = count_tokens(model, self._examples) * (task.draws or 1)

    def run(self, processes: Processes) -> EvalResult:
        """Score the prompt as it is now. Each row is run by one process, and all get the result."""
        outputs = distributed_map(processes, range(len(self.rows)), self._run_rows)
        predictions = [output.prediction for output in outputs]
        loss = statistics.fmean(output.loss for output in outputs)
        scores = {}
        if not math.isnan(loss):  # After an overflow there are no predictions to measure.
            scores = measure(self.metrics, predictions, self._references, RECORD_KEYS)

        rank = [-math.inf if math.isnan(value) else value for value in scores.values()][:1]
        rank.append(-loss)
        only_label = None
        references_differ = any(other != self._references[0] for other in self._references)
        predictions_differ = any(other != predictions[0] for other in predictions)
        if self._bound_task.task.labels and references_differ and not predictions_differ:
            only_label = predictions[0]
        return EvalResult({**scores, "loss": loss}, rank, only_label)

    def score_commonest(self, train_rows: Sequence[Row]) -> dict[str, float]:
        """Score the training rows' commonest answer, if the task has a fixed set of answers."""
        task = self._bound_task.task
        known = [task.answers.reference(row) for row in train_rows] if task.labels else []
        return score_commonest(task, self._baseline_metrics, known, self._references)

    def fit_temperature(self, processes: Processes) -> float:
        """Find the temperature that calibrates the prompt's probabilities on these rows."""
        answers = self._bound_task.task.scored
        if answers is None or self._has_soft_labels():
            return 1.0
        stride = math.ceil(len(self.rows) / temperature.MAX_ROWS)
        rows, references = self.rows[::stride], self._references[::stride]
        bound_tasks = [self._bound_task] * len(rows)
        requests = inference.label_requests(rows, bound_tasks, TruncationStats())
        all_scores = distributed_map(processes, requests, partial(score, self._runner))

        def grade(value: float) -> GradedAnswers | None:
            probabilities = [
                replace(request, temperature=value).output(row_scores).probabilities
                for request, row_scores in zip(requests, all_scores, strict=True)
            ]
            return GradedAnswers.collect(answers, probabilities, references)

        return temperature.fit_temperature(grade)

    def _has_soft_labels(self) -> bool:
        """If the rows give probabilities, the prompt has learned to match those already."""
        return any(0 < prob < 1 for first, *_ in self._examples for prob in first.target_probs)

    def _run_rows(self, indices: list[int]) -> list[inference.RequestOutput]:
        rows = [self.rows[index] for index in indices]
        examples = [self._examples[index] for index in indices]
        return inference.validate(
            self._runner, self._bound_task, rows, examples, predict=bool(self.metrics)
        )


@dataclass
class BestStep:
    """The best result of a run so far, and a copy of the weights that gave it.

    Both prompt training and full tuning offer it step 0 first, so that a run never ends with
    weights that validate worse than those it began with. A tie goes to the earlier step.
    """

    rank: list[float] | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, result: EvalResult, module: nn.Module) -> bool:
        """Keep the module's weights if the result is the best so far, and say whether it is."""
        if self.rank is not None and not result.rank > self.rank:
            return False
        self.rank = result.rank
        self.weights = {name: t.to("cpu", copy=True) for name, t in module.state_dict().items()}
        return True


def validate(
    model: PromptModel, name: str, data: Data, metrics: Metric | None = None
) -> EvalResult:
    """Score the task `name` on held-out rows, as the trainer does when it picks the best step."""
    validation = Validation(model, name, data, metrics, TruncationStats())
    return validation.run(join_processes(model.device))


def count_tokens(model: PromptModel, rows: Sequence[RowExamples]) -> int:
    """How many tokens the backbone reads for all of the rows' examples."""
    return sum(model.runner.num_tokens(example) for examples in rows for example in examples)


def _macro_f1(task: Task) -> MetricFunction:
    def macro_f1(predictions: Sequence[object], references: Sequence[object]) -> float:
        scores = score_labels(task.labels, count_confusion(task.answers, predictions, references))
        return statistics.fmean(label.f1 for label in scores.values()) if scores else 0.0

    return macro_f1
