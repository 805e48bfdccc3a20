"""Score a task on held-out rows, each counted once over all processes."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from softprompt import engine, inference, metrics
from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel
from softprompt.tasks import TruncationStats
from softprompt.tasks.rows import map_rows
from softprompt.training.distributed import start_accelerator
from softprompt.training.sampler import digest

_RECORD = ("task", "step", "seconds", "loss")


@dataclass(frozen=True)
class EvalResult:
    metrics: dict[str, float]
    rank: list[float]
    """Higher is better: the first metric, and then the lower loss."""
    only_label: Any
    """The one label that was predicted for rows of several, or None."""

    @property
    def figures(self) -> dict[str, float]:
        return self.metrics


class Validation:
    """By default a classifier is judged by accuracy, and a generator by its loss."""

    def __init__(
        self, model: PromptModel, name: str, data: Any, wanted: Any, stats: TruncationStats
    ) -> None:
        self._backbone, self._bound_task = model.runner, model.bound_task(name)
        task, renderer = self._bound_task.task, self._bound_task.renderer
        usual = metrics.choose(task, None)[:1] if task.scored else []
        wanted = [] if wanted == "loss" else wanted  # It is always measured.
        self.metrics = metrics.choose(task, usual if wanted is None else wanted)
        self.rows = read_rows(data, task.needs)
        if not self.rows:
            raise SoftpromptError("The validation data has no rows.")
        self.size = len(self.rows)
        where = row_locations(self.rows)
        self._references = map_rows(task.answers.reference, self.rows, where)
        self._examples = renderer.encode_for_training(self.rows, where, stats, exact=True)
        self.digest = digest(self._examples)
        self.tokens = sum(map(self._backbone.num_tokens, self._examples)) * (task.draws or 1)

    @torch.no_grad()
    def run(self, accelerator: Accelerator) -> EvalResult:
        own = range(len(self.rows))[accelerator.process_index :: accelerator.num_processes]
        prompt, task = self._bound_task.prompt(), self._bound_task.task
        rows = [engine.ModelInput(prompt, self._examples[index]) for index in own]
        texts = [self.rows[index] for index in own]
        losses: list[float] = []
        probs: list[list[float]] = []
        for batch in engine.batches(self._backbone, rows):
            table = engine.scores(self._backbone, [rows[index] for index in batch])
            losses += engine.losses([rows[index] for index in batch], table).tolist()
            probs += table.softmax(1).tolist()
        answers: list[Any] = [None] * len(own)
        if (scored := task.scored) and not (task.calibrate or task.draws):
            named = map(zip, map(scored.candidates, texts), probs)
            answers = [scored.decide(dict(pairs)) for pairs in named]
        elif self.metrics:
            pairs = inference.answer(
                self._backbone, texts, [self._bound_task] * len(own), TruncationStats(), {}
            )
            answers = [answer for answer, _ in pairs]

        results = sorted(gather_object(list(zip(own, losses, answers, strict=True))))
        predictions = [answer for _, _, answer in results]
        scores = metrics.measure(self.metrics, predictions, self._references, _RECORD)
        loss = statistics.fmean(loss for _, loss, _ in results)
        stuck = task.labels and len(set(predictions)) == 1 and len(set(self._references)) > 1
        first = [-math.inf if math.isnan(value) else value for value in scores.values()][:1]
        rank = [*first, -loss]
        return EvalResult({**scores, "loss": loss}, rank, predictions[0] if stuck else None)


def validate(model: PromptModel, name: str, data: Any, metrics: Any = None) -> EvalResult:
    """Score a task on held-out rows, as the trainer does when it picks the best step."""
    validation = Validation(model, name, data, metrics, TruncationStats())
    return validation.run(start_accelerator(None, None))
