"""Score a task on held-out rows, and keep the weights of the step that scores best."""

import math
import statistics
from dataclasses import dataclass, field

from torch import Tensor, nn

from softprompt import inference
from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.metrics import Metric, choose, measure
from softprompt.model import PromptModel
from softprompt.tasks import Label, TruncationStats
from softprompt.tasks.rows import map_rows
from softprompt.training.distributed import Processes, distributed_map, join_processes
from softprompt.training.history import RECORD_KEYS
from softprompt.training.sampler import digest


@dataclass(frozen=True)
class EvalResult:
    """A task's scores on some held-out rows.

    Attributes:
        metrics: Each metric's value by its name, and then the mean `loss`.
        rank: What results are compared by, the higher the better: the first metric, and then the
            negated loss.
        only_label: The one label that was predicted for rows that have several, or None.
    """

    metrics: dict[str, float]
    rank: list[float]
    only_label: Label | None


class Validation:
    """Held-out rows, checked and rendered once so that they can be scored again and again.

    With no `metrics`, a task that chooses its answer is judged by its first default metric, such
    as accuracy, and a task that generates is judged by its loss.
    """

    def __init__(
        self,
        model: PromptModel,
        name: str,
        data: Data,
        metrics: Metric | None,
        stats: TruncationStats,
    ) -> None:
        self._runner = model.runner
        self._bound_task = model.bound_task(name)
        task = self._bound_task.task
        if metrics is None:
            self.metrics = choose(task, None)[:1] if task.scored else []
        elif metrics == "loss":
            self.metrics = []  # The loss is always measured.
        else:
            self.metrics = choose(task, metrics)

        self.rows = read_labelled_rows(data, task)
        if not self.rows:
            raise SoftpromptError("The validation data has no rows.")
        locations = row_locations(self.rows)
        self._references = map_rows(task.answers.reference, self.rows, locations)
        renderer = self._bound_task.renderer
        self._examples = renderer.encode_for_training(self.rows, locations, stats, exact=True)
        self.digest = digest(self._examples)
        self.num_tokens = sum(map(self._runner.num_tokens, self._examples)) * (task.draws or 1)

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
        if self._bound_task.task.labels and len(set(predictions)) == 1 < len(set(self._references)):
            only_label = predictions[0]
        return EvalResult({**scores, "loss": loss}, rank, only_label)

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
