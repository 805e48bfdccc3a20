"""Charts, which need the `plot` extra."""

import os
from pathlib import Path
from typing import Any

from softprompt.errors import SoftpromptError
from softprompt.files.atomic import atomic_write

FORMATS = (".png", ".svg", ".pdf")


def figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SoftpromptError("Plotting needs matplotlib: pip install '.[plot]'.") from error
    return Figure(figsize=(width, height), layout="constrained")


def label(text: str, most: int = 40) -> str:
    """A user's text on one line. matplotlib would read what lies between dollars as a formula."""
    text = " ".join(text.replace("\n", r"\n").split())
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SoftpromptError(f"Expected a chart's name to end in {', '.join(FORMATS)}: {path}.")


def save(chart: Any, path: str | os.PathLike[str]) -> None:
    check_path(path := Path(path))
    with atomic_write(path) as file:
        chart.savefig(file, format=path.suffix[1:].lower())
