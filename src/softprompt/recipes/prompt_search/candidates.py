"""Let each of several tasks learn from the same rows, and keep the best."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from softprompt.data.sources import read_rows
from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, short_repr
from softprompt.model import PromptModel
from softprompt.recipes.few_shot_splits import Split, split
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task, TruncationStats
from softprompt.training import Trainer
from softprompt.training.distributed import start_accelerator
from softprompt.training.validation import Validation


class Trial(NamedTuple):
    """A candidate and its scores."""

    task: Task
    scores: dict[str, float]
    """On the validation rows. Having chosen the winner, they flatter it."""


class Found(NamedTuple):
    """The result of a search."""

    model: PromptModel
    """It holds the winner: the model that was given or, if tuned, a new one."""
    best: Trial
    trials: list[Trial]


def choose(
    model: PromptModel,
    name: str,
    tasks: Iterable[Task],
    train: Any,
    validation: Any = None,
    **options: Any,
) -> Found:
    """Add the best of the tasks as `name`. Data and options are as for `search`."""
    if not (tasks := list(tasks)):
        raise SoftpromptError("There are no tasks to choose from.")
    contest = CandidateSearch(model, name, tasks[0], train, validation, **options)
    contest.enter(tasks)
    return contest.close()


class CandidateSearch:
    """Only the leader's prompt or weights are kept."""

    def __init__(
        self,
        model: PromptModel,
        name: str,
        task: Task,
        train: Any,
        validation: Any,
        *,
        encoder: PromptEncoder | None = None,
        tune: bool = False,
        report: Callable[[Trial], None] | None = None,
        **training: Any,
    ) -> None:
        if name in model.tasks and not tune:
            raise SoftpromptError(f"There is already a task named {name!r}. Choose another.")
        if encoder is not None and (tune or getattr(encoder, "built", True)):
            raise SoftpromptError(
                "Expected a new encoder, such as sp.PrefixTuning(), or tune=True, but found "
                f"{'both' if tune else short_repr(encoder)}."
            )
        if validation is None:
            self.data = split(task, train, None, training.get("seed", 0))
        else:
            self.data = Split(read_rows(train, task.needs), read_rows(validation, task.needs))
        self._model, self._name, self._encoder, self._tune = model, name, encoder, tune
        self._report = report
        self._training = {"steps": 40, "batch_size": 8, "progress": False, **training}
        self._trials: list[Trial] = []
        self._rank: list[float] = []

    def enter(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if all(task != trial.task for trial in self._trials):
                self._try(task)

    def close(self) -> Found:
        self._owner.add_task(self._name, self.best.task, self._learned)
        return Found(self._owner, self.best, self._trials)

    def _try(self, task: Task) -> None:
        owner, learned = self._model, copy.deepcopy(self._encoder)
        with temporary_task(owner, task, learned) as name:
            if self._tune:
                from softprompt.training.full_tuning import tune_backbone  # Slow to import.

                owner = tune_backbone(owner, name, *self.data, **self._training)
            elif learned is not None:
                with warnings.catch_warnings():  # A candidate that is stuck just loses.
                    warnings.filterwarnings("ignore", f"'{name}' predicts")
                    Trainer(owner, name, **self._training).fit(*self.data)
            metrics = self._training.get("metrics")
            held_out = Validation(owner, name, self.data.validation, metrics, TruncationStats())
            verdict = held_out.run(start_accelerator(None, None))
        if self._tune:
            owner.remove_task(name)
        self._trials.append(trial := Trial(task, verdict.figures))
        if verdict.rank > self._rank:
            self._rank, self.best, self._owner, self._learned = verdict.rank, trial, owner, learned
        if self._report:
            self._report(trial)
