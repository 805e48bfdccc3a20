"""What the commands share."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softprompt.errors import SoftpromptError
from softprompt.files.prompt_file import PromptFile
from softprompt.model import PromptModel


def open_prompts(
    paths: Sequence[Path | str],
    names: Sequence[str],
    files: Sequence[PromptFile],
    arguments: Namespace,
) -> PromptModel:
    """The prompts' backbone, with each loaded under its name."""
    backbone = files[0].backbone
    for path, file in zip(paths, files, strict=True):
        if not backbone.matches(file.backbone):
            raise SoftpromptError(
                f"{paths[0]} was made for {backbone}, but {path} for {file.backbone}. "
                "Prompts that run together need one backbone; run these apart."
            )
    model = open_backbone(backbone.name, paths[0], arguments)
    for path, name in zip(paths, names, strict=True):
        model.load_task(path, name)
    return model


def open_backbone(name: str, source: Path | str, arguments: Namespace) -> PromptModel:
    """The model that `source` names, unless `--model` names another."""
    if not (name := arguments.model or name):
        raise SoftpromptError(f"{source} doesn't name its backbone. Name it with --model.")
    try:
        return PromptModel.from_pretrained(name, arguments.dtype, arguments.device)
    except SoftpromptError as error:
        advice = "" if arguments.model else " Use --model to say where it is."
        raise SoftpromptError(f"{error}{advice}") from None


def decoding(arguments: Namespace) -> dict[str, Any]:
    options = {"num_beams": arguments.num_beams, "max_new_tokens": arguments.max_new_tokens}
    return {name: value for name, value in options.items() if value is not None}
