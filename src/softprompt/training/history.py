"""What happened during a run."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from softprompt.files import charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]
"""A JSON object with the keys in `RECORD_KEYS` and, for a validation, each metric's name."""
RECORD_KEYS = ("task", "step", "seconds", "loss")


@dataclass
class History:
    """What `Trainer.fit` returns. Each record is a dict with `task`, `step`, `seconds` and `loss`.

    Attributes:
        steps: A record for each task and training step.
        validations: A record for each task and validation, which holds its metrics too. The
            first, at step 0, is of the prompt before training.
        best: For each task that was validated, the record of the step that was kept.
        commonest: For each validated task that has labels, its metrics if every row got the
            commonest answer of the training data. A prompt that scores no more has learned nothing.
        num_validation_rows: How many rows each task was validated on.
        warm_started: The tasks whose prompts had been trained before this run.
        fitted_at_start: The tasks whose label vectors were fitted to the training rows before the
            first step, so that step 0 has learned from the data already.
    """

    steps: list[Record] = field(default_factory=list)
    validations: list[Record] = field(default_factory=list)
    best: dict[str, Record] = field(default_factory=dict)
    commonest: dict[str, dict[str, float]] = field(default_factory=dict)
    num_validation_rows: dict[str, int] = field(default_factory=dict)
    warm_started: list[str] = field(default_factory=list)
    fitted_at_start: list[str] = field(default_factory=list)

    @property
    def untrained(self) -> dict[str, Record]:
        """For each task that was validated, the record of step 0."""
        return {record["task"]: record for record in self.validations if record["step"] == 0}

    def summary(self, task: str) -> str:
        """Return a line with a task's main score beside its baselines, or "" if it has no score."""
        if task not in self.best:
            return ""
        metric, score = next(iter(scores(self.best[task]).items()))
        line = f"{metric} {score:.3f} on {self.num_validation_rows[task]:,} validation rows"
        start = "untrained prompt"
        if task in self.warm_started:
            start = "starting prompt"
        elif task in self.fitted_at_start:
            start = "fitted label vectors alone"
        baselines = {start: self.untrained, "commonest answer": self.commonest}
        shown = []
        for baseline, by_task in baselines.items():
            if metric in by_task.get(task, {}):
                shown.append(f"{baseline} {by_task[task][metric]:.3f}")
        return f"{line} ({', '.join(shown)})" if shown else line

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the losses and the validation metrics, and return the matplotlib figure.

        Args:
            path: An image file to save the figure to as well.
        """
        panels = [("training loss", self.steps, "loss", "-")]
        for key in dict.fromkeys(key for record in self.validations for key in scores(record)):
            panels.append((f"validation {key}", self.validations, key, "o-"))
        tasks = dict.fromkeys(record["task"] for record in self.steps)

        figure = charts.figure(4 * len(panels), 3)
        [all_axes] = figure.subplots(1, len(panels), squeeze=False)
        for axes, (title, records, key, line_style) in zip(all_axes, panels, strict=True):
            for task in tasks:
                points = {r["step"]: r[key] for r in records if r["task"] == task and key in r}
                axes.plot(list(points), list(points.values()), line_style, label=charts.label(task))
            axes.set(title=title, xlabel="step")
        all_axes[0].legend()
        if path is not None:
            charts.save(figure, path)
        return figure


def scores(record: Record) -> dict[str, float]:
    """Return a record's loss and metrics, without its task, step and time."""
    return {key: value for key, value in record.items() if key not in ("task", "step", "seconds")}
