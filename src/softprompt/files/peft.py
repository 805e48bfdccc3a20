"""PEFT's folders, for prompt tuning, P-tuning and prefix tuning."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from softprompt.errors import SoftpromptError, first_line, format_list, require_count, short_repr
from softprompt.files.atomic import atomic_write
from softprompt.files.prompt_file import MOST_BYTES, PromptFile, finite

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OURS = {"exported_by": "softprompt"}
_TENSOR = "prompt_embeddings"
_METHODS = {"PROMPT_TUNING": "PromptTuning", "P_TUNING": "PTuning", "PREFIX_TUNING": "PrefixTuning"}
_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}
# Settings that are applied below, or that only say how the finished tensor was trained.
_UNDERSTOOD = re.compile(
    r"(peft|task)_type|peft_version|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|num_(virtual_tokens|transformer_submodules|attention_heads|layers)|token_dim|init_weights"
    r"|prompt_tuning_init(_text)?|tokenizer_(name_or_path|kwargs)|prefix_projection"
    r"|encoder_(reparameterization_type|hidden_size|num_layers|dropout)"
)


@dataclass(frozen=True)
class Adapter:
    method: str
    backbone: str
    tensors: dict[str, np.ndarray]

    def names(self, backbone: str) -> bool:
        """Whether it could be for this backbone. A name is all that PEFT keeps of one."""
        names = [name.rstrip("/").lower() for name in (backbone, self.backbone)]
        if all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) for name in names):
            return names[0] == names[1]
        # One is a folder, or an old name with no owner.
        ours, theirs = (re.split(r"[/\\]|--", name) for name in names)
        return not all(names) or ours[-1] in theirs or theirs[-1] in ours


def read(folder: Path, kind: str, decoder_layers: int) -> Adapter:
    """The adapter in a folder, as it acts on a backbone of this kind."""
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
        _check_config(config, kind)
        table = _table(folder)
        length = require_count("num_virtual_tokens", config["num_virtual_tokens"])
        parts = config["num_transformer_submodules"]
        if config["peft_type"] == "PREFIX_TUNING":
            tensors = {"prefix.decoder": _prefix(table, config, kind, decoder_layers)}
        elif parts in (1, 2) and len(table) == length * parts:
            tensors = {"embeddings": table[:length]}  # PEFT never uses a second half either.
        else:
            raise ValueError(f"its tensor has {len(table)} rows for {length} tokens")
        name = str(config.get("base_model_name_or_path") or "")
        return Adapter(_METHODS[config["peft_type"]], name, tensors)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise SoftpromptError(
            f"it is damaged or is not a PEFT folder ({type(error).__name__}: "
            f"{first_line(error)[:200]}). Expected what PeftModel.save_pretrained writes."
        ) from error


def backbone_name(folder: Path) -> str:
    """The model that a folder names, or nothing; `read` says what is wrong with a folder."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads((folder / CONFIG).read_bytes())["base_model_name_or_path"] or "")
    return ""


def _check_config(config: dict[str, Any], kind: str) -> None:
    if config["peft_type"] not in _METHODS:
        raise SoftpromptError(
            f"it is a {short_repr(config['peft_type'])} adapter, and only {format_list(_METHODS)} are "
            "prompts that can be applied here. Load it with PEFT."
        )
    if kind not in _TASK_TYPES or config["task_type"] != _TASK_TYPES[kind]:
        raise SoftpromptError(
            f"its task type is {short_repr(config['task_type'])}, and this backbone is of the kind "
            f"{kind!r}. Expected CAUSAL_LM on a decoder or SEQ_2_SEQ_LM on an encoder-decoder; "
            "the other types have a head of their own, which would not be applied."
        )
    if extra := [key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)]:
        raise SoftpromptError(
            f"it sets {format_list(extra)}, which would not be applied. Load it with PEFT."
        )


def _table(folder: Path) -> np.ndarray:
    if not (folder / WEIGHTS).is_file():
        raise SoftpromptError(
            f"it has no {WEIGHTS}. A .bin file is a pickle, which can run code; if you trust it, "
            "load it with PEFT and save it again."
        )
    if (folder / WEIGHTS).stat().st_size > MOST_BYTES:
        raise SoftpromptError("it is over 4 GiB, the limit for a prompt.")
    with safe_open(folder / WEIGHTS, "pt") as file:  # NumPy has no bf16.
        if extra := set(file.keys()) - {_TENSOR}:
            raise SoftpromptError(
                f"it also holds {format_list(sorted(extra), 3)}, which would not be applied. "
                "Load it with PEFT."
            )
        table = file.get_tensor(_TENSOR)
    if table.ndim != 2 or not table.is_floating_point():
        raise ValueError(f"its tensor is {table.dtype} {list(table.shape)}")
    return finite(_TENSOR, table.float().numpy().copy())


def _prefix(table: np.ndarray, config: dict[str, Any], kind: str, needed: int) -> np.ndarray:
    layers, heads = (
        require_count(key, config[key]) for key in ("num_layers", "num_attention_heads")
    )
    parts, size = 1 if kind == "decoder" else 2, config["token_dim"] // heads
    if config["num_transformer_submodules"] != parts or layers < needed:
        raise SoftpromptError(f"it has no prefix for each of this decoder's {needed} layers.")
    if size * heads != config["token_dim"]:
        raise SoftpromptError(
            f"its token_dim, {config['token_dim']}, doesn't divide among {heads} heads, so PEFT "
            "can't run it either. Train it with token_dim set to the heads times their size."
        )
    pairs = table.reshape(config["num_virtual_tokens"], layers, 2, heads, size)
    prefix = pairs.transpose(1, 2, 0, 3, 4)
    return prefix if parts == 1 else prefix[_slots(needed, layers)]


def _slots(decoder_layers: int, layers: int) -> np.ndarray:
    """On an encoder-decoder, PEFT gives the decoder every second pair, and then starts over."""
    return 2 * np.arange(decoder_layers) % layers


def _check_free(folder: Path) -> None:
    """An earlier export may be replaced, but not an adapter that was made some other way."""
    if folder.suffix.lower() in (".safetensors", ".npz", ".pt", ".pth", ".bin", ".json"):
        raise SoftpromptError(
            f"Expected a folder's name or a .npy file, but found {folder}. "
            "save_task writes a .safetensors prompt file."
        )
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "numpy") as file:
        if _OURS.items() <= (file.metadata() or {}).items():
            return
    if any(folder.glob("adapter_*")):
        raise SoftpromptError(f"{folder} already holds an adapter. Name another folder.")


def write(folder: Path, file: PromptFile, kind: str) -> None:
    """The caller has checked that the prompt's tokens stand where PEFT would put them."""
    _check_free(folder)
    parts = 1 if kind == "decoder" else 2
    config: dict[str, Any] = {
        "task_type": _TASK_TYPES[kind],
        "base_model_name_or_path": file.backbone.name or None,
        "inference_mode": True,
        "num_virtual_tokens": file.length,
    }
    if "embeddings" in file.tensors:
        table = file.tensors["embeddings"]
        config |= {"peft_type": "PROMPT_TUNING", "token_dim": table.shape[1]}
        config["num_transformer_submodules"] = 1
    else:
        prefix = file.tensors["prefix.decoder"]
        length, heads, size = prefix.shape[2:]
        if parts == 2:
            # PEFT's table is as deep as the config says, and in a deeper one no layers share.
            prefix = np.repeat(prefix, 2, axis=0)
        table = prefix.transpose(2, 0, 1, 3, 4).reshape(length, -1)
        config |= {"peft_type": "PREFIX_TUNING", "token_dim": heads * size}
        config |= {"num_layers": len(prefix), "num_attention_heads": heads}
        config["num_transformer_submodules"] = parts
    with atomic_write(folder / CONFIG) as settings, atomic_write(folder / WEIGHTS) as weights:
        settings.write(json.dumps(config, indent=2).encode())
        weights.write(save({_TENSOR: np.ascontiguousarray(table)}, {"format": "pt", **_OURS}))
