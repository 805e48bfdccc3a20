"""Read and write PEFT's folders, for prompt tuning, P-tuning and prefix tuning."""

import hashlib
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
from softprompt.files.card import peft_readme
from softprompt.files.prompt_file import DAMAGE_ERRORS, PromptFile
from softprompt.files.tensors import Tensors, check_num_values, require_finite
from softprompt.tasks.example import Kind

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
_TENSOR_NAME = "prompt_embeddings"
_METHODS = {"PROMPT_TUNING": "PromptTuning", "P_TUNING": "PTuning", "PREFIX_TUNING": "PrefixTuning"}
_TASK_TYPES = {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}
_APPLIED_SETTINGS = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "num_virtual_tokens",
    "num_transformer_submodules",
    "num_attention_heads",
    "num_layers",
    "token_dim",
}
# These only say how the finished tensor was trained or saved.
_HARMLESS_SETTINGS = re.compile(
    r"peft_version|auto_mapping|inference_mode|init_weights|prefix_projection"
    r"|prompt_tuning_init(_text)?|tokenizer_(name_or_path|kwargs)"
    r"|encoder_(reparameterization_type|hidden_size|num_layers|dropout)"
)
# An output with such a suffix asks for another format. A folder's name may hold other dots.
_FILE_SUFFIXES = re.compile(
    r"\.(safetensors|npz|pt[h2e]?|bin|ckpt|pkl|pickle|joblib|msgpack|onnx|ort|gguf|ggml|tflite"
    r"|h5|hdf5|keras|pb|mlmodel|mlpackage|engine|trt|plan|xml|torchscript|zip|tar|gz|tgz"
    r"|jsonl?|ya?ml|[ct]sv|txt|parquet)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter, with its tensor laid out as in a prompt file."""

    method: str
    backbone_name: str
    tensors: Tensors
    revision: str | None = None
    """The branch, tag or commit of the backbone that it was trained on, unless the default."""

    def could_be_for(self, backbone_name: str) -> bool:
        """Whether it may have been trained on this backbone, of which PEFT keeps only a name."""
        loaded = backbone_name.rstrip("/").lower()
        trained_on = self.backbone_name.rstrip("/").lower()
        if not loaded or not trained_on:
            return True
        if all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) for name in (loaded, trained_on)):
            return loaded == trained_on
        # One is a folder, perhaps in the Hub's cache, or an old name with no owner.
        loaded_parts = re.split(r"[/\\]|--", loaded)
        trained_on_parts = re.split(r"[/\\]|--", trained_on)
        return loaded_parts[-1] in trained_on_parts or trained_on_parts[-1] in loaded_parts


def read(folder: Path, kind: Kind, decoder_layers: int) -> Adapter:
    """Read the adapter in a folder, as it acts on a backbone of this kind and depth."""
    try:
        config = _read_config(folder)
        _check_config(config, kind)
        table = _read_table(folder)
        if config["peft_type"] == "PREFIX_TUNING":
            tensors = {"prefix.decoder": _table_to_prefix(table, config, kind, decoder_layers)}
        else:
            tensors = {"embeddings": _table_to_embeddings(table, config)}
    except DAMAGE_ERRORS as error:
        raise SoftpromptError(
            f"it is damaged or is not a PEFT folder ({type(error).__name__}: "
            f"{first_line(error)[:200]}). Expected what PeftModel.save_pretrained writes."
        ) from error
    revision = str(config.get("revision") or "main")
    return Adapter(
        method=_METHODS[config["peft_type"]],
        backbone_name=backbone_name(folder),
        tensors=tensors,
        revision=None if revision == "main" else revision,
    )


def backbone_name(folder: Path) -> str:
    """The model that a folder names, or an empty string. `read` says what is wrong with it."""
    with suppress(*DAMAGE_ERRORS):
        return str(_read_config(folder)["base_model_name_or_path"] or "")
    return ""


def _read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / CONFIG_NAME).read_bytes()))


def _check_config(config: dict[str, Any], kind: Kind) -> None:
    if config["peft_type"] not in _METHODS:
        raise SoftpromptError(
            f"it is a {short_repr(config['peft_type'])} adapter, and only "
            f"{format_list(_METHODS)} are prompts. A LoRA is part of a backbone, so pass its "
            "folder to PromptModel.from_pretrained or --model."
        )
    if kind not in _TASK_TYPES or config["task_type"] != _TASK_TYPES[kind]:
        raise SoftpromptError(
            f"its task type is {short_repr(config['task_type'])}, and this backbone is of the kind "
            f"{kind!r}. Expected CAUSAL_LM on a decoder or SEQ_2_SEQ_LM on an encoder-decoder; "
            "the other types have a head of their own, which would not be applied."
        )
    unknown = [
        name
        for name, value in config.items()
        if value and name not in _APPLIED_SETTINGS and not _HARMLESS_SETTINGS.fullmatch(name)
    ]
    if unknown:
        raise SoftpromptError(
            f"it sets {format_list(unknown)}, which would not be applied. Load it with PEFT."
        )


def _read_table(folder: Path) -> np.ndarray:
    """PEFT's one tensor, `[rows, features]`, in fp32."""
    if not (folder / WEIGHTS_NAME).is_file():
        raise SoftpromptError(
            f"it has no {WEIGHTS_NAME}. A .bin file is a pickle, which can run code; if you trust "
            "it, load it with PEFT and save it again."
        )
    with safe_open(folder / WEIGHTS_NAME, "pt") as file:  # NumPy has no bf16.
        unknown = sorted(set(file.keys()) - {_TENSOR_NAME})
        if unknown:
            raise SoftpromptError(
                f"it also holds {format_list(unknown, 3)}, which would not be applied. "
                "Load it with PEFT."
            )
        num_rows, num_features = file.get_slice(_TENSOR_NAME).get_shape()
        check_num_values(num_rows * num_features)
        stored = file.get_tensor(_TENSOR_NAME)
    if not stored.is_floating_point():
        raise ValueError(f"its tensor is {stored.dtype}")
    table = stored.float().numpy().copy()
    require_finite(_TENSOR_NAME, table)
    return table


def _table_to_embeddings(table: np.ndarray, config: dict[str, Any]) -> np.ndarray:
    length = require_count("num_virtual_tokens", config["num_virtual_tokens"])
    num_stacks = config["num_transformer_submodules"]
    if num_stacks not in (1, 2) or len(table) != length * num_stacks:
        raise ValueError(f"its tensor has {len(table)} rows for {length} tokens")
    return table[:length]  # PEFT never uses a second half either.


def _table_to_prefix(
    table: np.ndarray, config: dict[str, Any], kind: Kind, decoder_layers: int
) -> np.ndarray:
    """From `[length, layers * 2 * token_dim]` to `[layers, 2, length, heads, head_size]`."""
    length = require_count("num_virtual_tokens", config["num_virtual_tokens"])
    layers = require_count("num_layers", config["num_layers"])
    heads = require_count("num_attention_heads", config["num_attention_heads"])
    head_size, remainder = divmod(config["token_dim"], heads)
    if config["num_transformer_submodules"] != _num_stacks(kind) or layers < decoder_layers:
        raise SoftpromptError(
            f"it has no prefix for each of this decoder's {decoder_layers} layers."
        )
    if remainder:
        raise SoftpromptError(
            f"its token_dim, {config['token_dim']}, doesn't divide among {heads} heads, so PEFT "
            "can't run it either. Train it with token_dim set to the heads times their size."
        )
    prefix = table.reshape(length, layers, 2, heads, head_size).transpose(1, 2, 0, 3, 4)
    if kind == "encoder-decoder":
        # PEFT gives the decoder every second layer of the table, and then starts over.
        prefix = prefix[2 * np.arange(decoder_layers) % layers]
    return np.ascontiguousarray(prefix)


def _num_stacks(kind: Kind) -> int:
    return 2 if kind == "encoder-decoder" else 1


def write(folder: Path, file: PromptFile, kind: Kind) -> None:
    """Write a PEFT folder, with a README that holds the template and labels.

    The caller has checked that the prompt's tokens stand where PEFT would put them.
    """
    earlier_metadata = _read_metadata(folder)
    _check_output(folder, earlier_metadata)
    table, method_settings = _to_table(file, kind)
    config = {
        "task_type": _TASK_TYPES[kind],
        "base_model_name_or_path": file.backbone.name or None,
        "inference_mode": True,
        "num_virtual_tokens": file.length,
        **method_settings,
    }
    readme = peft_readme(file).encode()
    metadata = {"format": "pt", "exported_by": "softprompt", "readme_sha256": _sha256(readme)}
    with (
        atomic_write(_readme_path(folder, earlier_metadata)) as readme_file,
        atomic_write(folder / CONFIG_NAME) as config_file,
        atomic_write(folder / WEIGHTS_NAME) as weights_file,
    ):
        readme_file.write(readme)
        config_file.write(json.dumps(config, indent=2).encode())
        weights_file.write(save({_TENSOR_NAME: np.ascontiguousarray(table)}, metadata))


def _to_table(file: PromptFile, kind: Kind) -> tuple[np.ndarray, dict[str, object]]:
    """PEFT's one tensor, and the settings that say how to read it."""
    if "embeddings" in file.tensors:
        embeddings = file.tensors["embeddings"]
        return embeddings, {
            "peft_type": "PROMPT_TUNING",
            "token_dim": embeddings.shape[1],
            "num_transformer_submodules": 1,
            # PEFT doesn't use these two, but fails where it can't find them in a model's config.
            "num_attention_heads": 1,
            "num_layers": 1,
        }
    # An encoder-decoder reads every second layer of the table, so there each layer comes twice.
    prefix = np.repeat(file.tensors["prefix.decoder"], _num_stacks(kind), axis=0)
    layers, _, length, heads, head_size = prefix.shape
    table = prefix.transpose(2, 0, 1, 3, 4).reshape(length, -1)
    return table, {
        "peft_type": "PREFIX_TUNING",
        "token_dim": heads * head_size,
        "num_layers": layers,
        "num_attention_heads": heads,
        "num_transformer_submodules": _num_stacks(kind),
    }


def _read_metadata(folder: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS_NAME, "numpy") as file:
        return file.metadata() or {}
    return {}


def _check_output(folder: Path, earlier_metadata: dict[str, str]) -> None:
    """An earlier export may be replaced, but not an adapter that was made some other way."""
    if _FILE_SUFFIXES.fullmatch(folder.suffix):
        raise SoftpromptError(
            f"Expected a name for a PEFT folder, or a .npy file, but found {folder}. A prompt "
            f"can't be exported as {folder.suffix}; save_task writes a .safetensors prompt file."
        )
    if any(folder.glob("adapter_*")) and earlier_metadata.get("exported_by") != "softprompt":
        raise SoftpromptError(f"{folder} already holds an adapter. Name another folder.")


def _readme_path(folder: Path, earlier_metadata: dict[str, str]) -> Path:
    """README.md, unless the folder has one that someone wrote or edited."""
    path = folder / "README.md"
    if path.is_file() and _sha256(path.read_bytes()) != earlier_metadata.get("readme_sha256"):
        return folder / "README-softprompt.md"
    return path


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
