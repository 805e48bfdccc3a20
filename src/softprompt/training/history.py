"""What happened during a run."""

import os
from dataclasses import dataclass, field
from typing import Any

from softprompt.files import charts


@dataclass
class History:
    """Each record is a dict with `task`, `step`, `seconds` and `loss`."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    """A record per task and training step."""
    validations: list[dict[str, Any]] = field(default_factory=list)
    """A record per task and validation, with its metrics too."""
    best: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Per validated task, the record of the step that was kept."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the losses and the validation metrics; return the matplotlib figure."""
        panels = [("training loss", self.steps, "loss")]
        for name in dict.fromkeys(key for record in self.validations for key in record):
            if name not in ("task", "step", "seconds"):
                panels.append((f"validation {name}", self.validations, name))
        figure = charts.figure(4 * len(panels), 3)
        for axes, (title, records, name) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            for task in dict.fromkeys(record["task"] for record in self.steps):
                own = [r for r in records if r["task"] == task and name in r]
                style = "-" if records is self.steps else "o-"
                points = [r["step"] for r in own], [r[name] for r in own]
                axes.plot(*points, style, label=charts.label(task))
            axes.set(title=title, xlabel="step")
        figure.axes[0].legend()
        if path is not None:
            charts.save(figure, path)
        return figure
