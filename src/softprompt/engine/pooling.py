"""How a sentence encoder turns its tokens' states into one embedding, as its checkpoint declares.

A sentence-transformers checkpoint lists its steps in `modules.json`: the transformer, a pooling,
and then any dense layers and normalisations.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.engine.forest import Array
from softprompt.engine.pretrained import Repository
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError, format_list, short_repr

_ATTRIBUTE = "softprompt_pooling"
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older checkpoints have a flag for each mode. Several modes are joined in this order."""
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_NO_LENGTH = 10**6
"""A tokenizer with no limit states a length beyond this."""

Layer = Callable[[Tensor], Tensor]


class Pooling:
    """From the last hidden states of texts' tokens to an embedding for each text.

    Args:
        modes: The poolings whose results are joined, by sentence-transformers' names.
        layers: What is applied after that, in order.
        max_length: How many tokens the checkpoint says that it reads.
        files: The contents of the checkpoint's files that declare all this, by their names.
    """

    def __init__(
        self,
        modes: Sequence[str] = ("mean",),
        layers: Sequence[Layer] = (),
        max_length: int | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        self.modes = tuple(modes)
        self.layers = tuple(layers)
        self.max_length = max_length
        self.files = dict(files or {})

    def __call__(self, states: Tensor, lengths: Array) -> Tensor:
        """From `[tokens, hidden]`, with texts of `lengths` end to end, to `[texts, features]`."""
        states = states.float()
        with torch.autocast(states.device.type, enabled=False):
            embeddings = torch.cat([_pool(mode, states, lengths) for mode in self.modes], 1)
            for layer in self.layers:
                embeddings = layer(embeddings)
        return embeddings

    def num_features(self, hidden_size: int) -> int:
        """The size of an embedding that is pooled from states of this size."""
        return self(torch.ones(1, hidden_size), np.array([1])).shape[1]

    def __str__(self) -> str:
        """Such as "mean pooling", or "cls pooling and 1 dense layer"."""
        description = " and ".join(self.modes) + " pooling"
        num_dense = sum(isinstance(layer, Dense) for layer in self.layers)
        if num_dense:
            description += f" and {num_dense} dense layer{'s' if num_dense > 1 else ''}"
        return description


class Dense:
    """A frozen linear layer and its activation, which follow their input to its device."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: nn.Module) -> None:
        self.weight = weight
        self.bias = bias
        self.activation = activation

    def __call__(self, embeddings: Tensor) -> Tensor:
        self.weight = self.weight.to(embeddings)
        self.bias = None if self.bias is None else self.bias.to(embeddings)
        return self.activation(F.linear(embeddings, self.weight, self.bias))


def pooling_of(model: PreTrainedModel) -> Pooling:
    """The pooling that a model was loaded with or, failing that, that its source declares."""
    if _ATTRIBUTE not in vars(model):
        pooling = Pooling()
        if model.name_or_path:
            commit = getattr(model.config, "_commit_hash", None)
            try:
                pooling = read_pooling(Repository(model.name_or_path, {"revision": commit}))
            except (OSError, SoftpromptError) as error:
                raise SoftpromptError(
                    f"Can't tell how {model.name_or_path} pools its embeddings: {error}"
                ) from error
        vars(model)[_ATTRIBUTE] = pooling
    return vars(model)[_ATTRIBUTE]


def as_sentence_encoder(model: PreTrainedModel, repository: Repository) -> PreTrainedModel:
    """The body of a model whose checkpoint has no head, with the pooling that it declares."""
    encoder = model.base_model
    encoder.name_or_path = model.name_or_path
    # It is kept with the model, so that copies of the model have it too.
    vars(encoder)[_ATTRIBUTE] = read_pooling(repository)
    return encoder


def read_pooling(repository: Repository) -> Pooling:
    """The pooling that a checkpoint declares, which is the mean if it declares none."""
    path = repository.find("modules.json")
    if path is None and repository.may_hide("modules.json"):
        raise SoftpromptError(
            "its modules.json, which says how it pools, has not been downloaded, and the Hub is "
            "out of reach. Load it once while online, or pass a folder that holds all its files."
        )
    if path is None:
        return Pooling()
    modules = _read_modules(path)
    names = [name for name, _ in modules]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Normalize"}:
        raise SoftpromptError(
            f"its modules.json lists {format_list(names, 8)}, but only a Transformer, a Pooling "
            "and then Dense and Normalize modules can be run. Choose another sentence encoder."
        )
    layers: list[Layer] = []
    for name, folder in modules[2:]:
        layers.append(_read_dense(repository, folder) if name == "Dense" else F.normalize)
    _, pooling_folder = modules[1]
    modes = _read_modes(_read_config(repository, pooling_folder))

    filenames = ["modules.json", "sentence_bert_config.json", f"{pooling_folder}/config.json"]
    for name, folder in modules[2:]:
        if name == "Dense":
            filenames += [f"{folder}/config.json", f"{folder}/model.safetensors"]
    paths = {filename: repository.find(filename) for filename in filenames}
    files = {filename: found.read_bytes() for filename, found in paths.items() if found}
    return Pooling(modes, layers, _read_max_length(repository), files)


def save_pooling(model: PreTrainedModel, folder: Path) -> None:
    """Write a sentence encoder's pooling, which `save_pretrained` leaves out, beside the model."""
    for filename, content in vars(model).get(_ATTRIBUTE, Pooling()).files.items():
        path = folder / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _pool(mode: str, states: Tensor, lengths: Array) -> Tensor:
    """From `[tokens, hidden]` to `[texts, hidden]`."""
    device = states.device
    starts = np.cumsum(lengths) - lengths  # [texts]
    if mode == "cls":
        return states.index_select(0, to_device(starts, device))
    if mode == "lasttoken":
        return states.index_select(0, to_device(starts + lengths - 1, device))

    text_index = np.repeat(np.arange(len(lengths)), lengths)  # [tokens]
    zeros = states.new_zeros(len(lengths), states.shape[1])
    if mode == "max":
        index = to_device(text_index, device)[:, None].expand_as(states)
        return zeros.scatter_reduce(0, index, states, "amax", include_self=False)

    text_lengths = lengths[text_index]  # [tokens]
    if mode == "mean":
        weights = 1 / text_lengths
    elif mode == "mean_sqrt_len_tokens":
        weights = 1 / np.sqrt(text_lengths)
    else:  # "weightedmean" weighs each token by its position, counted from 1.
        positions = np.arange(len(text_index)) - starts[text_index] + 1
        weights = positions / (text_lengths * (text_lengths + 1) / 2)
    weighted = states * to_device(weights, device, torch.float32)[:, None]
    return zeros.index_add(0, to_device(text_index, device), weighted)


def _read_modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each module. A class from another package keeps its full name."""
    try:
        modules = []
        for entry in json.loads(path.read_bytes()):
            name = entry["type"]
            if name.startswith("sentence_transformers."):
                name = name.rpartition(".")[2]
            modules.append((name, str(entry["path"])))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SoftpromptError(
            "its modules.json is not a list of modules that each have a type and a path."
        ) from error
    return modules


def _read_config(repository: Repository, folder: str) -> dict[str, Any]:
    if not folder or Path(folder).is_absolute() or ".." in Path(folder).parts:
        raise SoftpromptError(f"its modules.json names {short_repr(folder)}, not a folder in it.")
    config = repository.read_json(f"{folder}/config.json")
    if config is None:
        raise SoftpromptError(
            f"its modules.json names {folder}/config.json, which is missing. Copy the whole folder."
        )
    return config


def _read_modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)]
    declared = config.get("pooling_mode") or flagged or "mean"
    modes = declared if isinstance(declared, list) else [declared]
    if any(mode not in _MODE_FLAGS.values() for mode in modes):
        raise SoftpromptError(
            f"its pooling is {short_repr(declared)}, but only "
            f"{format_list(_MODE_FLAGS.values(), 6)} can be run."
        )
    return modes


def _read_dense(repository: Repository, folder: str) -> Dense:
    config = _read_config(repository, folder)
    activation = str(config.get("activation_function", "torch.nn.Tanh"))
    activation_name = activation.rpartition(".")[2]
    if not activation.startswith("torch.") or activation_name not in _ACTIVATIONS:
        raise SoftpromptError(
            f"its module {folder} has the activation {short_repr(activation)}, but only torch's "
            f"{format_list(_ACTIVATIONS, 6)} can be run."
        )
    ends = {config.get("module_input_name"), config.get("module_output_name")}
    if config.get("use_residual") or not ends <= {None, "sentence_embedding"}:
        raise SoftpromptError(
            f"its module {folder} has a residual connection or doesn't act on the sentence's "
            "embedding, and so can't be run. Choose another sentence encoder."
        )
    path = repository.find(f"{folder}/model.safetensors")
    if path is None:
        raise SoftpromptError(
            f"it has no {folder}/model.safetensors, and other formats are pickles. If you trust "
            "it, load it with sentence-transformers and write it to a folder with save_pretrained."
        )
    weights = load_file(path)
    if "linear.weight" not in weights:
        raise SoftpromptError(f"its {folder}/model.safetensors has no linear.weight.")
    activation_class = getattr(nn, activation_name)
    return Dense(weights["linear.weight"], weights.get("linear.bias"), activation_class())


def _read_max_length(repository: Repository) -> int | None:
    """Newer checkpoints keep their `max_seq_length` as the tokenizer's `model_max_length`."""
    config = repository.read_json("sentence_bert_config.json") or {}
    tokenizer_config = repository.read_json("tokenizer_config.json") or {}
    if config.get("do_lower_case") and not tokenizer_config.get("do_lower_case"):
        raise SoftpromptError(
            "it expects text to be put in lower case, which its tokenizer doesn't do. Set "
            "do_lower_case to false in its sentence_bert_config.json, and pass lower-case text."
        )
    length = config.get("max_seq_length") or tokenizer_config.get("model_max_length")
    return length if isinstance(length, int) and 0 < length < _NO_LENGTH else None
