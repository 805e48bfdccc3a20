"""Between a bound task and the files that people pass around: ours, PEFT's and arrays."""

from dataclasses import replace
from pathlib import Path

import torch

from softprompt.bound_task import BoundTask, check_shapes
from softprompt.encoders import Ensemble, Prompt, PromptEncoder, SavedPrompt
from softprompt.engine import ModelRunner
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.files import arrays, peft
from softprompt.files.prompt_file import PromptFile
from softprompt.tasks import Task
from softprompt.tasks.template import Soft


def to_file(name: str, bound_task: BoundTask, backbone: ModelRunner) -> PromptFile:
    with torch.no_grad():
        prompts = bound_task.prompts()
    tensors, *others = (
        {n: t.detach().float().cpu().numpy().copy() for n, t in prompt.tensors().items()}
        for prompt in prompts
    )
    method = bound_task.encoder.method if bound_task.encoder else None
    placement = backbone.offset(prompts[0]), prompts[0].before_bos
    return PromptFile(
        name,
        bound_task.task,
        method,
        backbone.identity,
        tensors,
        *placement,
        *bound_task.results(),
        others,
    )


def is_foreign(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".npy"


def read_foreign(
    path: Path, name: str, task: Task | None, backbone: ModelRunner, vouched: bool
) -> PromptFile:
    """A PEFT folder or an array, as the prompt file that does the same on this backbone."""
    if path.is_dir():
        layers = backbone.sites.get("decoder", (0,))[0]
        adapter = peft.read(path, backbone.kind, layers)
    else:
        adapter = peft.Adapter("PromptTuning", "", {"embeddings": arrays.read(path)})
    if not vouched and not adapter.names(backbone.identity.name):
        raise SoftpromptError(
            f"it was made for {short_repr(adapter.backbone)}, but this backbone is {backbone.identity}. "
            "If they are one model, pass same_backbone=True or --same-backbone."
        )
    if not isinstance(task, Task):
        raise SoftpromptError(
            "it holds no template. Give a Task with the one that it was trained with, as in "
            "task=sp.Task('{text}'), or make a prompt file of it with `softprompt import`."
        )
    file = PromptFile(name, task, adapter.method, backbone.identity, adapter.tensors)
    if "embeddings" in file.tensors:
        return replace(file, before_bos=True)
    return replace(file, position_offset=file.length)


def vet(file: PromptFile, backbone: ModelRunner) -> None:
    if not backbone.identity.matches(file.backbone):
        raise SoftpromptError(
            f"it was made for {file.backbone}, but this backbone, {backbone.identity}, has other "
            "weights. Load the model that it was made for, or train the prompt again."
        )
    check_shapes(file.tensors, file.task, backbone)


def to_encoder(file: PromptFile, task: Task, backbone: ModelRunner) -> PromptEncoder | None:
    """A file's tensors, once it is sure that they mean the same for this task and backbone."""
    vet(file, backbone)
    placement = {"before_bos": file.before_bos, "shifts": file.position_offset > 0}
    prompt, *others = (
        Prompt.from_tensors({name: torch.tensor(own[name]) for name in own}, **placement)
        for own in file.members
    )
    if file.position_offset != (offset := backbone.offset(prompt)):
        raise SoftpromptError(
            f"it starts its tokens at position {file.position_offset}, but this release would "
            f"start them at {offset}. Get a fresh copy, or upgrade softprompt."
        )
    if prompt.label_vectors is not None and task.labels != file.task.labels:
        raise SoftpromptError(
            f"it learned a vector for each of {format_list(file.task.labels)}. "
            "Give task= those labels, in that order."
        )
    if file.method is None:
        return None
    members = [SavedPrompt(own, file.method) for own in (prompt, *others)]
    return Ensemble(members) if others else members[0]


def export(file: PromptFile, bound_task: BoundTask, backbone: ModelRunner, path: Path) -> None:
    file.check_finite()
    as_array = path.suffix.lower() == ".npy"
    if reason := _inexpressible(file, bound_task, backbone, as_array):
        target = "An array" if as_array else "PEFT"
        raise SoftpromptError(f"{target} can't express {file.name!r}: {reason}")
    if as_array:
        arrays.write(path, file.tensors["embeddings"])
    else:
        peft.write(path, file, backbone.kind)


def _inexpressible(
    file: PromptFile, bound_task: BoundTask, backbone: ModelRunner, as_array: bool
) -> str:
    names, layout = set(file.tensors), bound_task.renderer.layout
    if not names:
        return "it is a hard prompt, with nothing learned. Share its template."
    if file.others:
        return "it is an ensemble. Export the prompts that it was made of."
    if "label_vectors" in names:
        return "it has label vectors. Train it with label_vectors=False."
    if backbone.kind == "masked" and not as_array:
        return "PEFT gives a masked LM a new head, and this prompt is for the model's own."
    if names != {"embeddings"} and as_array:
        return "an array holds only input embeddings. Train it with PromptTuning."
    if names not in ({"embeddings"}, {"prefix.decoder"}):
        return (
            f"it has {format_list(sorted(names))}, but PEFT has either input embeddings or a prefix "
            "in the decoder's self-attention. Train it with PromptTuning, or decoder_only=True."
        )
    if names == {"prefix.decoder"}:
        return "" if file.position_offset else "PEFT's prefixes move the decoder's positions."
    if layout.lead[: file.length] == tuple(range(-1, -1 - file.length, -1)):
        return ""
    if any(isinstance(piece, Soft) for piece in file.task.pieces):
        return "its learned tokens lie inside the input, not before it. Train it without {soft}."
    return (
        "its learned tokens follow the model's first token (BOS), but would have to precede it. "
        "Train it with before_bos=True or --before-bos."
    )
