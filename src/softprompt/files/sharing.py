"""Convert between a task on a backbone and the files that people share: ours, PEFT's and arrays."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from softprompt.bound_task import BoundTask, check_shapes, needs_label_vectors
from softprompt.encoders import Ensemble, Prompt, PromptEncoder, SavedPrompt
from softprompt.encoders.base import Temperature
from softprompt.engine import ModelRunner, peft_support
from softprompt.errors import SoftpromptError, error_context, format_list, short_repr
from softprompt.files import arrays, hub, peft
from softprompt.files.identity import Identity
from softprompt.files.prompt_file import PLACEMENT_FLAGS, Placement, PromptFile
from softprompt.files.tensors import Tensors
from softprompt.tasks import Task
from softprompt.tasks.template import Soft


def to_prompt_file(
    name: str, bound_task: BoundTask, runner: ModelRunner, identity: Identity
) -> PromptFile:
    """A copy of a task's finished prompt, with all that a file records about it."""
    with torch.no_grad():
        prompts = bound_task.prompts()
    flags = frozenset(flag for flag in PLACEMENT_FLAGS if getattr(prompts[0], flag))
    run, scores = bound_task.results()
    file = PromptFile(
        name=name,
        task=bound_task.task,
        method=bound_task.encoder.method if bound_task.encoder else None,
        backbone=identity,
        tensors={},
        placement=Placement(runner.offset(prompts[0]), flags),
        run=run,
        scores=scores,
        temperature=bound_task.temperature,
    )
    if bound_task.encoder is None:
        return file  # A hard prompt's label vectors are made again from its words.
    return file.with_members([_to_arrays(prompt) for prompt in prompts])


def _to_arrays(prompt: Prompt) -> dict[str, np.ndarray]:
    return {
        name: tensor.detach().float().cpu().numpy().copy()
        for name, tensor in prompt.tensors().items()
    }


def read_prompt(
    source: str | os.PathLike[str],
    task: Task | None,
    runner: ModelRunner,
    identity: Identity,
    *,
    revision: str | None = None,
    same_backbone: bool = False,
) -> PromptFile:
    """Read a prompt file, a PEFT folder or an array for this backbone, from a path or the Hub.

    The arguments are those of `PromptModel.load_task`. A PEFT folder or an array comes back as
    the prompt file that does the same.
    """
    path = hub.locate(source, revision)
    if not path.is_dir() and not _names_array(path):
        return PromptFile.read(path, lambda file: _check_compatible(file, runner, identity))
    with error_context(f"Can't use {source}"):
        adapter = _read_adapter(path, runner)
        if not same_backbone:
            _check_adapter_backbone(adapter, identity)
        if not isinstance(task, Task):
            raise SoftpromptError(
                "it holds no template. Give a Task with the one that it was trained with, as in "
                "task=sp.Task('{text}'), or make a prompt file of it with `softprompt import`."
            )
    file = PromptFile(Path(source).stem, task, adapter.method, identity, adapter.tensors)
    # PEFT puts embeddings before everything else, and starts the positions after a prefix.
    if "embeddings" in file.tensors:
        return replace(file, placement=Placement(flags=frozenset(["before_bos"])))
    return replace(file, placement=Placement(position_offset=file.length))


def _names_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _read_adapter(path: Path, runner: ModelRunner) -> peft.Adapter:
    if not path.is_dir():
        return peft.Adapter("PromptTuning", "", {"embeddings": arrays.read(path)})
    decoder_layers = runner.sites["decoder"][0] if "decoder" in runner.sites else 0
    adapter = peft.read(path, runner.kind, decoder_layers)
    if "embeddings" in adapter.tensors:
        peft_support.require_plain_embeddings(runner)
    return adapter


def _check_adapter_backbone(adapter: peft.Adapter, identity: Identity) -> None:
    made_for = short_repr(adapter.backbone_name)
    if not adapter.could_be_for(identity.name):
        raise SoftpromptError(
            f"it was made for {made_for}, but this backbone is {identity}. "
            "If they are one model, pass same_backbone=True or --same-backbone."
        )
    if adapter.revision is not None:
        # A loaded model doesn't say which revision it is, so only the user can.
        revision = short_repr(adapter.revision)
        raise SoftpromptError(
            f"it was made for revision {revision} of {made_for}, which this backbone may not be. "
            f"Load the backbone with revision={revision} and pass same_backbone=True. On the "
            "command line, download it with `hf download --revision`, and pass --model with its "
            "folder and --same-backbone."
        )


def _check_compatible(file: PromptFile, runner: ModelRunner, identity: Identity) -> None:
    mismatch = identity.mismatch(file.backbone)
    if mismatch:
        raise SoftpromptError(
            f"it was made for {file.backbone}, but this backbone, {identity}, {mismatch}. "
            "Load the model that it was made for, or train the prompt again."
        )
    check_shapes(file.tensors, file.task, runner)


def build_encoder(
    file: PromptFile, task: Task, runner: ModelRunner, identity: Identity
) -> PromptEncoder | None:
    """A frozen encoder with a file's tensors, or None for a hard prompt.

    It first makes sure that the tensors mean the same for this task and backbone.
    """
    _check_compatible(file, runner, identity)
    prompts = [_to_prompt(member, file.placement) for member in file.members]
    offset = runner.offset(prompts[0])
    if offset != file.placement.position_offset:
        raise SoftpromptError(
            f"it starts its tokens at position {file.placement.position_offset}, but this release "
            f"would start them at {offset}. Get a fresh copy, or upgrade softprompt."
        )
    if prompts[0].label_vectors is not None:
        _check_same_vectors(task, file.task)
    if file.method is None:
        return None
    members = [SavedPrompt(prompt, file.method) for prompt in prompts]
    if file.is_ensemble:
        return Ensemble(members)
    if file.temperature != 1:
        members[0].temperature = Temperature(file.temperature, prompts[0].digest(), file.task)
    return members[0]


def _check_same_vectors(task: Task, saved_task: Task) -> None:
    saved_names = list(saved_task.answers.label_vector_words())
    is_same_kind = type(task.answers) is type(saved_task.answers)
    if not is_same_kind or list(task.answers.label_vector_words()) != saved_names:
        raise SoftpromptError(
            f"it learned a vector for each of {format_list(saved_task.labels or saved_names)}. "
            "Give task= those labels, in that order, and the same kind of answer."
        )


def _to_prompt(member: Tensors, placement: Placement) -> Prompt:
    tensors = {name: torch.tensor(array) for name, array in member.items()}
    flags = dict.fromkeys(placement.flags, True)
    return Prompt.from_tensors(tensors, shifts=placement.position_offset > 0, **flags)


def export(file: PromptFile, bound_task: BoundTask, runner: ModelRunner, path: Path) -> None:
    """Write a prompt as a PEFT folder or, if the path ends in `.npy`, as an array."""
    file.check_finite()
    if needs_label_vectors(file.task, runner):
        raise SoftpromptError(
            f"Neither PEFT nor an array can express {file.name!r}, since its answers are scored "
            "with label vectors. Share the file that save_task writes."
        )
    if _names_array(path):
        with error_context(f"An array can't express {file.name!r}"):
            _check_single_prompt(file)
            _check_fits_array(file, bound_task)
        arrays.write(path, file.tensors["embeddings"])
        return
    with error_context(f"PEFT can't express {file.name!r}"):
        _check_single_prompt(file)
        _check_fits_peft(file, bound_task, runner)
    if not hub.is_hub_name(file.backbone.name):
        # An export is made to be passed on, and a folder's path may be private.
        file = replace(file, backbone=replace(file.backbone, name=""))
    peft.write(path, file, runner.kind)


def _check_single_prompt(file: PromptFile) -> None:
    if not file.tensors:
        raise SoftpromptError("it is a hard prompt, with nothing learned. Share its template.")
    if file.is_ensemble:
        raise SoftpromptError("it is an ensemble. Export the prompts that it was made of.")
    if "label_vectors" in file.tensors:
        raise SoftpromptError("it has label vectors. Train it with label_vectors=False.")
    other_flags = sorted(file.placement.flags - {"before_bos"})
    if other_flags:
        raise SoftpromptError(f"it sets {format_list(other_flags)}. Train it without that.")


def _check_fits_array(file: PromptFile, bound_task: BoundTask) -> None:
    if set(file.tensors) != {"embeddings"}:
        raise SoftpromptError("an array holds only input embeddings. Train it with PromptTuning.")
    _check_embeddings_come_first(file, bound_task)


def _check_fits_peft(file: PromptFile, bound_task: BoundTask, runner: ModelRunner) -> None:
    if runner.kind == "masked":
        raise SoftpromptError(
            "PEFT gives a masked LM a new head, and this prompt is for the model's own."
        )
    names = sorted(file.tensors)
    if names == ["embeddings"]:
        peft_support.require_plain_embeddings(runner)
        _check_embeddings_come_first(file, bound_task)
    elif names != ["prefix.decoder"]:
        raise SoftpromptError(
            f"it has {format_list(names)}, but PEFT has either input embeddings or a prefix in "
            "the decoder's self-attention. Train it with PromptTuning, or decoder_only=True."
        )
    elif file.placement.position_offset == 0:
        raise SoftpromptError("PEFT's prefixes move the decoder's positions, and this one doesn't.")
    else:
        peft_support.require_plain_prefix(runner)


def _check_embeddings_come_first(file: PromptFile, bound_task: BoundTask) -> None:
    soft_ids = tuple(range(-1, -1 - file.length, -1))  # Learned tokens have negative ids.
    if bound_task.renderer.layout.shared_prefix[: file.length] == soft_ids:
        return
    if any(isinstance(piece, Soft) for piece in file.task.pieces):
        raise SoftpromptError(
            "its learned tokens lie inside the input, not before it. Train it without {soft}."
        )
    raise SoftpromptError(
        "its learned tokens follow the model's first token (BOS), but would have to precede it. "
        "Train it with before_bos=True or --before-bos."
    )
