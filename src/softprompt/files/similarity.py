"""How alike prompts are: the cosine between their mean tokens (SPoT; Vu and others, 2022)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softprompt.errors import SoftpromptError
from softprompt.files import charts
from softprompt.files.prompt_file import PromptFile

_MAX_ANNOTATED = 16
"""With more prompts than this, a chart's cells have no room for their numbers."""


def similarities(files: Sequence[PromptFile]) -> np.ndarray:
    """The `[files, files]` similarities, from -1 to 1. The prompts' lengths may differ."""
    mean_tokens = [_mean_tokens(file) for file in files]
    for file, parts in zip(files, mean_tokens, strict=True):
        is_single_prompt = bool(parts) and not file.is_ensemble
        is_same_method = _sizes(parts) == _sizes(mean_tokens[0])
        if not (is_single_prompt and is_same_method and files[0].backbone.matches(file.backbone)):
            raise SoftpromptError(
                f"{file.name!r} can't be compared with {files[0].name!r}. Expected single "
                "learned prompts for one backbone, either all embeddings or all prefixes."
            )
    # [files, features]. Each part is a unit vector, so a dot product sums the parts' cosines.
    vectors = np.stack([np.concatenate(list(parts.values())) for parts in mean_tokens])
    return vectors @ vectors.T / len(mean_tokens[0])


def _mean_tokens(file: PromptFile) -> dict[str, np.ndarray]:
    """A unit vector for the embeddings, and for each layer's keys and values: scales differ."""
    parts = {}
    for name, tensor in sorted(file.tensors.items()):
        if name == "embeddings":
            parts[name] = tensor.mean(0, np.float64)
        elif name.startswith("prefix."):
            # [layers * 2, heads * head_size]
            means = tensor.mean(2, np.float64).reshape(2 * len(tensor), -1)
            parts |= {f"{name}.{index}": mean for index, mean in enumerate(means)}
    return {name: part / (np.linalg.norm(part) or 1) for name, part in parts.items()}


def _sizes(parts: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: len(part) for name, part in parts.items()}


def draw(table: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Save `[names, names]` similarities as a heat map."""
    side = min(3 + 0.45 * len(names), 30)
    figure = charts.figure(side + 1, side)
    axes = figure.subplots()
    image = axes.imshow(table, cmap="Blues", vmax=1)
    figure.colorbar(image, label="cosine of the mean tokens")
    labels = [charts.label(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), labels)
    if len(names) <= _MAX_ANNOTATED:
        midpoint = (table.min() + 1) / 2
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if value > midpoint else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)
    charts.save(figure, path)
