"""Load a transformers model by name, on the right device and in the right dtype."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from softprompt.engine.cpu.int8 import convert_to_int8
from softprompt.engine.pooling import as_sentence_encoder
from softprompt.engine.pretrained import load_pretrained
from softprompt.engine.tokenizer_backend import with_tokenizers_backend
from softprompt.engine.wrapping import auto_class_for, wrap
from softprompt.errors import SoftpromptError, first_line, short_repr

__all__ = ["load", "load_embedder", "with_tokenizers_backend", "wrap"]

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}


def load(
    name: str, dtype: torch.dtype | str | None, device: torch.device | str | None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a backbone and its tokenizer.

    Args:
        name: The folder or Hub name of a model, or of a LoRA adapter, which brings its base model.
        dtype: By default float32 on a CPU, and the checkpoint's own elsewhere. With "int8", the
            linear layers compute in 8 bits, on the CPU.
        device: By default this process's accelerator, if there is one.
        options: These go to transformers' `from_pretrained`. Pass `use_safetensors=True` for a
            name that came from someone else's file: no pickle is then opened.
    """
    if dtype in ("int8", torch.int8):
        return _load_int8(name, device, **options)
    device = _default_device() if device is None else _require_device(device)
    options["dtype"] = _choose_dtype(dtype, options.pop("torch_dtype", None), device)
    if device.type != "cpu":
        options.setdefault("device_map", device)
    with _explain_failure("model", name):
        model, tokenizer = load_pretrained(
            name, auto_class_for, options, if_headless=as_sentence_encoder
        )
    return model, with_tokenizers_backend(tokenizer)


def _load_int8(
    name: str, device: torch.device | str | None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if device is not None and _require_device(device).type != "cpu":
        raise SoftpromptError(
            f"int8 is for a CPU, but the device is {device}. Use dtype='bfloat16' there."
        )
    model, tokenizer = load(name, torch.float32, "cpu", **options)
    convert_to_int8(model, tokenizer)
    return model, tokenizer


def load_embedder(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load an encoder without a head, in float32 on the CPU, and its tokenizer.

    A stranger's prompt file may name it, so it can bring neither code nor a pickle.
    """
    options = {"dtype": torch.float32, "use_safetensors": True}
    with _explain_failure("embedder", name):
        model, tokenizer = load_pretrained(
            name, lambda _: transformers.AutoModel, options, unused_modules=("pooler.",)
        )
    # Callers cut long texts themselves, so the tokenizer need not warn of them.
    tokenizer.model_max_length = 10**6
    return model, tokenizer


@contextmanager
def _explain_failure(role: str, name: str) -> Iterator[None]:
    opening = f"Can't load the {role} {name!r}:"
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise SoftpromptError(f"{opening} there is no such folder.")
    try:
        yield
    except SoftpromptError as error:
        raise SoftpromptError(f"{opening} {error}") from None
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except OSError as error:
        raise SoftpromptError(
            f"{opening} {first_line(error)} "
            "(Expected a model's name on the Hugging Face Hub, or a folder that holds one.)"
        ) from error
    except (
        ValueError,
        TypeError,
        KeyError,
        RuntimeError,
        ImportError,
        SafetensorError,
        StrictDataclassError,
    ) as error:
        raise SoftpromptError(f"{opening} {first_line(error)}") from error


def _choose_dtype(
    dtype: torch.dtype | str | None, torch_dtype: torch.dtype | str | None, device: torch.device
) -> torch.dtype | str:
    """`torch_dtype` is transformers' older name for `dtype`."""
    if dtype is not None and torch_dtype is not None:
        raise SoftpromptError("dtype and torch_dtype are one option. Pass only dtype.")
    if dtype is None:
        dtype = torch_dtype
    if dtype is None:
        return torch.float32 if device.type == "cpu" else "auto"
    if isinstance(dtype, str) and dtype in _DTYPES:
        return _DTYPES[dtype]
    if dtype == "auto" or dtype in _DTYPES.values():
        return dtype
    raise SoftpromptError(
        f"dtype must be float32, bfloat16, float16 or int8, but is {short_repr(dtype)}."
    )


def _require_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise SoftpromptError(
            f"Can't use the device {device!r}: {first_line(error)}. Try 'cpu'."
        ) from error


def _default_device() -> torch.device:
    """The device that accelerate would give this process."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    local_rank = max(int(os.environ.get("LOCAL_RANK", 0)), 0)
    return torch.device(accelerator.type, local_rank % torch.accelerator.device_count())
