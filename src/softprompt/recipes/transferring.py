"""Start a prompt from another task's (SPoT; Vu and others, 2022)."""

import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from softprompt import sharing
from softprompt.encoders import PrefixTuning, PromptEncoder, PromptTuning
from softprompt.errors import SoftpromptError, SoftpromptWarning, blaming
from softprompt.files.prompt_file import PromptFile, prompt_paths
from softprompt.model import PromptModel
from softprompt.recipes.likeness import similarities
from softprompt.recipes.trying import prompt_of, trying
from softprompt.tasks import Task
from softprompt.training import Trainer


def start_from(model: PromptModel, source: str | os.PathLike[str]) -> PromptEncoder:
    """An encoder for `add_task` that starts as a loaded task's prompt, a file's or a Hub id's."""
    file = _bare(prompt_of(model, source))
    with blaming(f"Can't start from {source}"):
        if not file.tensors or file.others:
            raise SoftpromptError("expected one learned prompt, but it is hard or an ensemble.")
        encoder = sharing.to_encoder(file, file.task, model.engine)
    assert encoder is not None
    encoder.unfreeze()
    return encoder


def most_similar(
    model: PromptModel, task: Task, data: Any, folder: str | os.PathLike[str], steps: int = 20
) -> list[tuple[Path, float]]:
    """A folder's prompts for this backbone, each with its likeness to the task, the best first.

    A prompt is trained on the task for a few `steps`, and its mean token compared with theirs.
    """
    files = {}
    for path in prompt_paths(Path(folder)):
        try:
            start_from(model, path)
            files[path] = _bare(PromptFile.read(path))
        except SoftpromptError as error:
            warnings.warn(f"Skipped: {error}", SoftpromptWarning, stacklevel=2)
    if not files:
        raise SoftpromptError(f"{folder} has no learned prompt for {model.engine.identity}.")
    # Embeddings and prefixes have no common measure, so the folder's commonest form is taken.
    [(form, _)] = Counter(frozenset(file.tensors) for file in files.values()).most_common(1)
    if others := [path.name for path, file in files.items() if file.tensors.keys() != form]:
        message = f"Skipped, as their method is not the folder's commonest: {', '.join(others)}."
        warnings.warn(message, SoftpromptWarning, stacklevel=2)
    files = {path: file for path, file in files.items() if file.tensors.keys() == form}
    only = form == {"prefix.decoder"}
    probe = PromptTuning() if "embeddings" in form else PrefixTuning(decoder_only=only)
    with trying(model, task, probe) as name, warnings.catch_warnings(action="ignore"):
        Trainer(model, name, steps, progress=False).fit(data)
        own = model.prompt_file(name)
    cosines = [float(similarities([own, file])[0, 1]) for file in files.values()]
    return sorted(zip(files, cosines, strict=True), key=lambda pair: -pair[1])


def _bare(file: PromptFile) -> PromptFile:
    """Label vectors belong to the old task's labels."""
    return replace(file, tensors={n: t for n, t in file.tensors.items() if n != "label_vectors"})
