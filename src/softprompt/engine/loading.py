"""Load a transformers model and wrap it, or refuse it with the reason."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from softprompt.engine.probe import probe
from softprompt.engine.runner import (
    DecoderRunner,
    EncoderDecoderRunner,
    MaskedLMRunner,
    ModelRunner,
)
from softprompt.engine.stack import UnsupportedModel
from softprompt.errors import SoftpromptError, first_line, format_list, short_repr

_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
}
_SOURCE = ("trust_remote_code", "revision", "token", "cache_dir", "local_files_only", "subfolder")
_AUTO = {
    DecoderRunner: "AutoModelForCausalLM",
    EncoderDecoderRunner: "AutoModelForSeq2SeqLM",
    MaskedLMRunner: "AutoModelForMaskedLM",
}


def load(name: str, dtype: Any, device: Any, **options: Any) -> tuple[Any, Any]:
    """A model and its tokenizer. `options` go to transformers' `from_pretrained`."""
    dtype = _DTYPES.get(dtype, dtype)
    if dtype not in (None, "auto", *_DTYPES.values()):
        raise SoftpromptError(
            f"dtype must be float32, bfloat16 or float16, but is {short_repr(dtype)}."
        )
    # Said outright, or transformers would offer to run a stranger's code.
    options.setdefault("trust_remote_code", False)
    source = {key: options[key] for key in _SOURCE if key in options}
    device = _default_device() if device is None else _usable(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise SoftpromptError(f"Can't load the model {name!r}: there is no such folder.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        auto = getattr(transformers, _AUTO[_adapter(config)])
        if device.type != "cpu":
            options.setdefault("device_map", device)
        model, report = auto.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise SoftpromptError(
            f"Can't load the model {name!r}: {first_line(error)} "
            "(Expected a model's name on the Hugging Face Hub, or a folder that holds one.)"
        ) from error
    if report["missing_keys"]:
        raise SoftpromptError(
            f"{name!r} has no weights for {format_list(sorted(report['missing_keys']), 3)}, so they "
            "would be random. Use a checkpoint that has its language-modelling head."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SoftpromptError(f"{name!r} has no tokenizer. Save one there with save_pretrained.")
    return model, tokenizer


def wrap(model: Any) -> ModelRunner:
    if not isinstance(model, transformers.PreTrainedModel):
        raise SoftpromptError(
            f"Expected a transformers model, but found {type(model).__name__}. "
            "To load one by name, use PromptModel.from_pretrained."
        )
    adapter = _adapter(model.config)
    name = type(model).__name__ + (f" ({model.name_or_path})" if model.name_or_path else "")
    if model.get_output_embeddings() is None:
        raise SoftpromptError(
            f"{name} has no language-modelling head. Load it with {_AUTO[adapter]}."
        )
    try:
        if not model._supports_attention_backend and not model._can_set_attn_implementation():
            raise UnsupportedModel(
                "it doesn't compute attention through transformers' AttentionInterface"
            )
        runner = adapter(model)
        probe(runner)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        failure = f"it fails on a packed batch ({first_line(error)})"
        reason = error if isinstance(error, UnsupportedModel) else failure
        raise SoftpromptError(
            f"{name} can't be run exactly: {reason}. Choose a backbone from a supported family, "
            "such as Llama, Qwen, GPT-2, T5, BART, BERT or RoBERTa."
        ) from error
    model.requires_grad_(False).eval()
    return runner


def _adapter(config: Any) -> Any:
    if config.is_encoder_decoder:
        return EncoderDecoderRunner
    fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (
        MaskedLMRunner
        if fills_masks and not getattr(config, "is_decoder", False)
        else DecoderRunner
    )


def _usable(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise SoftpromptError(
            f"Can't use the device {device!r}: {first_line(error)}. Try 'cpu'."
        ) from error


def _default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))
