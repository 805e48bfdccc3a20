"""Train each of several candidate tasks on the same rows, and keep the best."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from softprompt.data.sources import Data, read_labelled_rows
from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, short_repr
from softprompt.model import PromptModel
from softprompt.recipes.few_shot_splits import split
from softprompt.recipes.model_tasks import has_one_label, temporary_task
from softprompt.tasks import Task
from softprompt.training import Trainer, hold_out, validate
from softprompt.training.full_tuning import tune_backbone

DEFAULT_TRAINING = {"steps": 40, "batch_size": 8, "progress": False}


class Trial(NamedTuple):
    """One candidate of a search.

    Attributes:
        task: Its template, label words and other options.
        scores: Its metrics and loss on the validation rows. These chose the winner, and so they
            flatter it.
    """

    task: Task
    scores: dict[str, float]


class Found(NamedTuple):
    """The result of `search` or `choose`.

    Attributes:
        model: The model that holds the winner: the one that was given or, with `tune=True`, a
            new one.
        best: The winner's trial.
        trials: Every trial, in the order in which they ran.
    """

    model: PromptModel
    best: Trial
    trials: list[Trial]


class _Best(NamedTuple):
    rank: list[float]
    trial: Trial
    model: PromptModel
    encoder: PromptEncoder | None


def choose(
    model: PromptModel,
    name: str,
    tasks: Iterable[Task],
    train: Data,
    validation: Data | None = None,
    **options: Any,
) -> Found:
    """Train and validate each of several tasks, and add the best one to the model.

    Args:
        model: The model to try the tasks on.
        name: The name under which the winner is added.
        tasks: The candidates, which all read the same rows.
        train: Labelled rows for each candidate to learn from.
        validation: Labelled rows to rank the candidates on; by default half of `train`.
        options: As for `search`.

    Returns:
        The `model` that holds the winner, the `best` trial and all the `trials`.
    """
    candidates = list(tasks)
    if not candidates:
        raise SoftpromptError("There are no tasks to choose from.")
    search = CandidateSearch(model, name, candidates[0], train, validation, **options)
    search.try_tasks(candidates)
    return search.finish()


class CandidateSearch:
    """The state of a search. Only the best candidate's prompt or weights stay in memory."""

    def __init__(
        self,
        model: PromptModel,
        name: str,
        task: Task,
        train: Data,
        validation: Data | None,
        *,
        encoder: PromptEncoder | None = None,
        tune: bool = False,
        report: Callable[[Trial], None] | None = None,
        **training: Any,
    ) -> None:
        if name in model.tasks and not tune:
            raise SoftpromptError(f"There is already a task named {name!r}. Choose another.")
        is_new_encoder = isinstance(encoder, PromptEncoder) and not encoder.built
        if encoder is not None and (tune or not is_new_encoder):
            found = "both" if tune else short_repr(encoder)
            raise SoftpromptError(
                "Expected a new encoder, such as sp.PrefixTuning(), or tune=True, but found "
                f"{found}."
            )
        seed = training.get("seed", 0)
        if validation is None and has_one_label(task):
            self.train_rows, self.validation_rows = split(task, train, shots=None, seed=seed)
        elif validation is None:
            rows = read_labelled_rows(train, task)
            self.train_rows, self.validation_rows = hold_out(rows, task, 0.5, seed)
        else:
            self.train_rows = read_labelled_rows(train, task)
            self.validation_rows = read_labelled_rows(validation, task)
        self._model = model
        self._name = name
        self._encoder = encoder
        self._tune = tune
        self._report = report
        self._training: dict[str, Any] = {**DEFAULT_TRAINING, **training}
        self._trials: list[Trial] = []
        self._best: _Best | None = None

    @property
    def best_task(self) -> Task:
        """The best of the tasks that have been tried."""
        assert self._best is not None
        return self._best.trial.task

    def try_tasks(self, tasks: Iterable[Task]) -> None:
        """Run a trial of each task that has not had one."""
        for task in tasks:
            if all(task != trial.task for trial in self._trials):
                self._run_trial(task)

    def finish(self) -> Found:
        """Add the best task, with what it learned, to its model."""
        best = self._best
        assert best is not None
        best.model.add_task(self._name, best.trial.task, best.encoder)
        return Found(best.model, best.trial, self._trials)

    def _run_trial(self, task: Task) -> None:
        model = self._model
        encoder = copy.deepcopy(self._encoder)
        data = (self.train_rows, self.validation_rows)
        with temporary_task(self._model, task, encoder) as name:
            if self._tune:
                model = tune_backbone(model, name, *data, **self._training)
            elif encoder is not None:
                # A candidate that predicts one label for every row needs no warning: it loses.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", f"'{name}' ")
                    Trainer(model, name, **self._training).fit(*data)
            result = validate(model, name, self.validation_rows, self._training.get("metrics"))
        if self._tune:
            model.remove_task(name)

        trial = Trial(task, result.metrics)
        self._trials.append(trial)
        if self._best is None or result.rank > self._best.rank:
            self._best = _Best(result.rank, trial, model, encoder)
        if self._report is not None:
            self._report(trial)
