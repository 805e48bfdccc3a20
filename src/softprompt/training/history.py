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
    """

    steps: list[Record] = field(default_factory=list)
    validations: list[Record] = field(default_factory=list)
    best: dict[str, Record] = field(default_factory=dict)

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
