"""Make and save charts. They need matplotlib, which is optional."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.errors import SoftpromptError, missing_packages, one_line
from softprompt.files.atomic import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def figure(width: float, height: float) -> "Figure":
    """An empty figure of this size in inches. It needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise missing_packages("Plotting", "matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def label(text: str, max_length: int = 40) -> str:
    """A user's text as one short line that matplotlib draws as it is."""
    # What lies between dollars would be read as a formula.
    return one_line(text, max_length).replace("$", r"\$")


def check_path(path: Path) -> None:
    """Fail now unless the path's suffix names a format that `save` writes."""
    if path.suffix.lower() not in FORMATS:
        raise SoftpromptError(f"Expected a chart's name to end in {', '.join(FORMATS)}: {path}.")


def save(chart: "Figure", path: str | os.PathLike[str]) -> None:
    """Write a chart in the format that its suffix names, whole or not at all."""
    path = Path(path)
    check_path(path)
    with atomic_write(path) as file:
        chart.savefig(file, format=path.suffix[1:].lower())
