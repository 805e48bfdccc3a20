"""How alike prompts are: the cosine between their mean tokens (as in SPoT; Vu and others, 2022)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softprompt.errors import SoftpromptError
from softprompt.files import charts
from softprompt.files.prompt_file import PromptFile


def similarities(files: Sequence[PromptFile]) -> np.ndarray:
    """`[files, files]`, from -1 to 1. The prompts' lengths may differ."""
    means = [_mean_token(file) for file in files]
    for file, mean in zip(files, means, strict=True):
        if (
            file.others
            or not (mean and files[0].backbone.matches(file.backbone))
            or _form(mean) != _form(means[0])
        ):
            raise SoftpromptError(
                f"{file.name!r} can't be compared with {files[0].name!r}. Expected single "
                "learned prompts for one backbone, either all embeddings or all prefixes."
            )
    vectors = np.stack([np.concatenate([*mean.values()]) for mean in means])
    return vectors @ vectors.T / len(means[0])


def _mean_token(file: PromptFile) -> dict[str, np.ndarray]:
    """A unit vector for the embeddings, and for each layer's keys and values: scales differ."""
    parts = {}
    for name, tensor in sorted(file.tensors.items()):
        if name == "embeddings":
            parts[name] = tensor.mean(0, np.float64)
        elif name.startswith("prefix."):
            means = tensor.mean(2, np.float64).reshape(2 * len(tensor), -1)
            parts |= {f"{name}.{index}": mean for index, mean in enumerate(means)}
    return {name: part / (np.linalg.norm(part) or 1) for name, part in parts.items()}


def _form(mean: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: len(part) for name, part in mean.items()}


def draw(table: np.ndarray, names: Sequence[str], path: Path) -> None:
    side = min(3 + 0.45 * len(names), 30)
    figure = charts.figure(side + 1, side)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(table, cmap="Blues", vmax=1), label="cosine of the mean tokens")
    labels = [charts.label(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), labels)
    for (row, column), value in np.ndenumerate(table) if len(names) <= 16 else ():
        colour = "white" if value > (table.min() + 1) / 2 else "black"
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)
    charts.save(figure, path)
