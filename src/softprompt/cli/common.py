"""What the commands share."""

import inspect
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from softprompt.encoders import PrefixTuning, PromptEncoder, PromptTuning, PTuning
from softprompt.errors import SoftpromptError
from softprompt.files.prompt_file import PromptFile
from softprompt.model import PromptModel

METHODS: dict[str, Any] = {"prefix": PrefixTuning, "prompt": PromptTuning, "p-tuning": PTuning}


def open_prompts(files: Mapping[str, PromptFile], arguments: Namespace) -> PromptModel:
    """The prompts' backbone, with each loaded under its name."""
    first, *others = files.values()
    for file in others:
        if not first.backbone.matches(file.backbone):
            raise SoftpromptError(
                f"{first.path} was made for {first.backbone}, but {file.path} for {file.backbone}. "
                "Prompts that run together need one backbone; run these apart."
            )
    model = open_backbone(first.backbone.name, first.path, arguments)
    for name, file in files.items():
        model.load_task(file, name)
    return model


def open_backbone(name: str, source: Path | None, arguments: Namespace) -> PromptModel:
    """The model that `source` names, unless `--model` names another."""
    if not (name := arguments.model or name):
        raise SoftpromptError(f"{source} doesn't name its backbone. Name it with --model.")
    # A stranger's file may name any model, so that model's weights must not be a pickle.
    options = {} if arguments.model else {"use_safetensors": True}
    try:
        return PromptModel.from_pretrained(name, arguments.dtype, arguments.device, **options)
    except SoftpromptError as error:
        advice = "" if arguments.model else " Use --model to say where it is."
        raise SoftpromptError(f"{error}{advice}") from None


def encoder(arguments: Namespace) -> PromptEncoder:
    method = METHODS[arguments.method or "prefix"]
    options = {"length": arguments.length, "seed": arguments.seed}
    if arguments.before_bos:
        if "before_bos" not in inspect.signature(method).parameters:
            raise SoftpromptError("--before-bos goes with --method prompt or p-tuning.")
        options["before_bos"] = True
    return method(**options)


def decoding(arguments: Namespace) -> dict[str, Any]:
    options = {"num_beams": arguments.num_beams, "max_new_tokens": arguments.max_new_tokens}
    return {name: value for name, value in options.items() if value is not None}
