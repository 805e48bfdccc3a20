"""Load what the commands share. torch is imported only when one of these is called."""

import inspect
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from softprompt.errors import SoftpromptError
from softprompt.files.prompt_file import PromptFile

if TYPE_CHECKING:
    from softprompt.encoders import PromptEncoder
    from softprompt.model import PromptModel


def open_prompts(files: Mapping[str, PromptFile], arguments: Namespace) -> "PromptModel":
    """Load the prompts' backbone, and each prompt under its name."""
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


def open_backbone(name: str, source: Path | None, arguments: Namespace) -> "PromptModel":
    """Load the model that `--model` names or, without it, the `name` that `source` gives."""
    if arguments.model:
        return open_model(arguments)
    if not name:
        raise SoftpromptError(f"{source} doesn't name its backbone. Name it with --model.")
    from softprompt.model import PromptModel

    try:
        # A stranger's file may name any model, so that model's weights must not be a pickle.
        return PromptModel.from_pretrained(
            name, arguments.dtype, arguments.device, use_safetensors=True
        )
    except SoftpromptError as error:
        raise SoftpromptError(f"{error} Use --model to say where it is.") from None


def open_model(arguments: Namespace) -> "PromptModel":
    """Load the model that `--model` names."""
    from softprompt.model import PromptModel

    return PromptModel.from_pretrained(arguments.model, arguments.dtype, arguments.device)


def build_encoder(arguments: Namespace) -> "PromptEncoder":
    """Return an untrained prompt of the method that `--method` names."""
    from softprompt.encoders import PrefixTuning, PromptTuning, PTuning

    methods = {"prefix": PrefixTuning, "prompt": PromptTuning, "p-tuning": PTuning}
    method = methods[arguments.method or "prefix"]
    options = {"length": arguments.length, "seed": arguments.seed}
    if arguments.before_bos:
        if "before_bos" not in inspect.signature(method).parameters:
            raise SoftpromptError("--before-bos goes with --method prompt or p-tuning.")
        options["before_bos"] = True
    return method(**options)


def decoding(arguments: Namespace) -> dict[str, Any]:
    """Return the decoding options that were given, as keyword arguments for the model."""
    options = {"num_beams": arguments.num_beams, "max_new_tokens": arguments.max_new_tokens}
    return {name: value for name, value in options.items() if value is not None}
