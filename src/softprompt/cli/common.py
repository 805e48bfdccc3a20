"""Load what the commands share. torch is imported only when one of these is called."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from softprompt.cli.console import say
from softprompt.errors import SoftpromptError
from softprompt.files.prompt_file import PromptFile

if TYPE_CHECKING:
    from softprompt.encoders import PromptEncoder
    from softprompt.model import PromptModel

_ENCODER_OPTIONS = ("length", "seed", "before_bos", "read_once", "label_vectors")
_MIN_ROWS_FOR_INT8 = 1000
_MIN_WIDTH_FOR_INT8 = 384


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


def build_encoder(arguments: Namespace, model: "PromptModel") -> "PromptEncoder":
    """Return an untrained prompt of the method that `--method` names, or that suits the model.

    A command need not have all of the options that are read here.
    """
    from softprompt.encoders import PrefixTuning, PromptTuning, PTuning

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    options = {name: given[name] for name in _ENCODER_OPTIONS if name in given}
    method = given.get("method", "prefix")
    if "method" not in given and "read_once" not in given and not model.takes_prefix:
        say("This backbone can't take a prefix, so the method is prompt tuning.")
        method = "prompt"
    classes = {"prefix": PrefixTuning, "prompt": PromptTuning, "p-tuning": PTuning}
    return classes[method](**options)


def suggest_int8(model: "PromptModel", arguments: Namespace, num_rows: int) -> None:
    """Mention `--dtype int8` where it would save much time: a long job, a wide model, a fit CPU."""
    from softprompt.engine.cpu.int8_matmul import has_vnni

    if arguments.dtype or model.device.type != "cpu" or num_rows < _MIN_ROWS_FOR_INT8:
        return
    if model.runner.width >= _MIN_WIDTH_FOR_INT8 and has_vnni():
        say("This processor has fast 8-bit arithmetic, so --dtype int8 would be much quicker.")


def with_answering_options(files: Sequence[PromptFile], arguments: Namespace) -> list[PromptFile]:
    """Return the files with `--threshold` and `--long-texts` in each task that can take them."""
    files = list(files)
    for option in ("threshold", "long_texts"):
        value = getattr(arguments, option)
        if value is None:
            continue
        refusals = []
        for index, file in enumerate(files):
            try:
                files[index] = replace(file, task=file.task.replace(**{option: value}))
            except SoftpromptError as error:
                refusals.append(error)
        if len(refusals) == len(files):
            raise refusals[0]
    return files


def decoding(arguments: Namespace) -> dict[str, Any]:
    """Return the decoding options that were given, as keyword arguments for the model."""
    options = {"num_beams": arguments.num_beams, "max_new_tokens": arguments.max_new_tokens}
    return {name: value for name, value in options.items() if value is not None}
