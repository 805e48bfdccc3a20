"""Score a task on held-out rows, each counted once over all processes."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from softprompt import answering, engine, metrics
from softprompt.errors import SoftpromptError
from softprompt.files.data import read_rows
from softprompt.files.records import places
from softprompt.model import PromptModel
from softprompt.tasks import Notes
from softprompt.tasks.rows import each
from softprompt.training.feeds import digest

_RECORD = ("task", "step", "seconds", "loss")


@dataclass(frozen=True)
class Verdict:
    figures: dict[str, float]
    rank: list[float]
    """Higher is better: the first metric, and then the lower loss."""
    only_label: Any
    """The one label that was predicted for rows of several, or None."""


class Validation:
    """By default a classifier is judged by accuracy, and a generator by its loss."""

    def __init__(self, model: PromptModel, name: str, data: Any, wanted: Any, notes: Notes) -> None:
        self._backbone, self._binding = model.engine, model.binding(name)
        task, renderer = self._binding.task, self._binding.renderer
        usual = metrics.choose(task, None)[:1] if task.scored else []
        wanted = [] if wanted == "loss" else wanted  # It is always measured.
        self.metrics = metrics.choose(task, usual if wanted is None else wanted)
        self.rows = read_rows(data, task.needs)
        if not self.rows:
            raise SoftpromptError("The validation data has no rows.")
        self.size = len(self.rows)
        where = places(self.rows)
        self._references = each(task.answers.reference, self.rows, where)
        self._examples = renderer.lessons(self.rows, where, notes, exact=True)
        self.digest = digest(self._examples)
        self.tokens = sum(map(self._backbone.cost, self._examples)) * (task.draws or 1)

    @torch.no_grad()
    def run(self, accelerator: Accelerator) -> Verdict:
        own = range(len(self.rows))[accelerator.process_index :: accelerator.num_processes]
        prompt, task = self._binding.prompt(), self._binding.task
        rows = [engine.Row(prompt, self._examples[index]) for index in own]
        texts = [self.rows[index] for index in own]
        losses: list[float] = []
        chances: list[list[float]] = []
        for batch in engine.batches(self._backbone, rows):
            table = engine.scores(self._backbone, [rows[index] for index in batch])
            losses += engine.losses([rows[index] for index in batch], table).tolist()
            chances += table.softmax(1).tolist()
        answers: list[Any] = [None] * len(own)
        if (scored := task.scored) and not (task.calibrate or task.draws):
            named = map(zip, map(scored.candidates, texts), chances)
            answers = [scored.decide(dict(pairs)) for pairs in named]
        elif self.metrics:
            pairs = answering.answer(self._backbone, texts, [self._binding] * len(own), Notes(), {})
            answers = [answer for answer, _ in pairs]

        results = sorted(gather_object(list(zip(own, losses, answers, strict=True))))
        predictions = [answer for _, _, answer in results]
        figures = metrics.measure(self.metrics, predictions, self._references, _RECORD)
        loss = statistics.fmean(loss for _, loss, _ in results)
        stuck = task.labels and len(set(predictions)) == 1 and len(set(self._references)) > 1
        first = [-math.inf if math.isnan(value) else value for value in figures.values()][:1]
        rank = [*first, -loss]
        return Verdict({**figures, "loss": loss}, rank, predictions[0] if stuck else None)
