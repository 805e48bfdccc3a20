"""Work out the `Identity` of a loaded backbone."""

import base64
import hashlib
import json
import zlib
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from softprompt.encoders import Prompt
from softprompt.engine import ModelInput, ModelRunner, quirks
from softprompt.engine.head import SentenceHead
from softprompt.files.identity import LOGIT, SAMPLES_PER_WEIGHT, STAMP, WEIGHT_SAMPLE, Identity
from softprompt.tasks import Example

# Saved files depend on these four, and on how they are used below.
_TEXT = (
    "The old bridge over the river was closed in 1987, so Maria takes the ferry to work. "
    "She says that it is slower, but she doesn't mind the view."
)
_MAX_INPUT_TOKENS = 32
_ANSWER_TOKENS = 12
_MAX_LOGIT = 6e4  # It has to fit in float16.

_identities: WeakKeyDictionary[ModelRunner, tuple[Hashable, Identity]] = WeakKeyDictionary()


def identify(runner: ModelRunner, tokenizer: PreTrainedTokenizerBase) -> Identity:
    """The identity of a runner's backbone as it is now, with this tokenizer.

    It takes one short forward pass, which is repeated only after the weights have changed.
    """
    config = runner.model.config
    stamp = getattr(config, STAMP, "")
    version = (runner.weights_version(), config.name_or_path, stamp, id(tokenizer))
    cached = _identities.get(runner)
    if cached is not None and cached[0] == version:
        return cached[1]

    name = config.name_or_path
    if name and Path(name).is_dir():
        name = str(Path(name).resolve())
    token_ids = tokenizer(_TEXT, verbose=False)["input_ids"]
    identity = Identity(
        name=name,
        architecture=config.model_type,
        fingerprint=_sample_weights(runner.model),
        stamp=stamp,
        tokenizer=_hash_tokenizer(tokenizer, token_ids),
        logits=_sample_logits(runner, token_ids),
        precision=quirks.precision(runner.model),
        structure=_describe_structure(runner),
        num_tensors=len(list(runner.model.named_parameters(remove_duplicate=False))),
        adapter_tensor=_first_adapter_tensor(runner.model),
    )
    _identities[runner] = version, identity
    return identity


def _sample_weights(model: nn.Module) -> str:
    """A few values of each tensor, at places that its name decides. Format 1 has the same."""
    entries = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        if quirks.is_quantized(weight) or weight.is_meta:
            continue  # Quantised and offloaded weights have no values to compare.
        name_hash = zlib.crc32(name.encode())
        indices = [
            zlib.crc32(bytes([sample]), name_hash) * (sample + 1) % weight.numel()
            for sample in range(SAMPLES_PER_WEIGHT)
        ]
        values = weight.detach().flatten()[indices].float().clamp(-6e4, 6e4)
        entries.append((name_hash, values.tolist()))
    return _to_base64(np.array(entries, WEIGHT_SAMPLE))


def _hash_tokenizer(tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> str:
    vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    # Users add special tokens such as <pad>, and loaders differ on where they keep <extra_id_0>.
    ordinary_tokens = sorted(
        (token_id, token) for token, token_id in vocabulary.items() if not token.endswith(">")
    )
    return hashlib.sha256(json.dumps([token_ids, ordinary_tokens]).encode()).hexdigest()[:16]


@torch.no_grad()
def _sample_logits(runner: ModelRunner, token_ids: list[int]) -> str:
    """The logits of the text's own tokens, as the model reads the text and starts to repeat it."""
    vocabulary_size = len(runner.embedding.weight)
    length = _MAX_INPUT_TOKENS
    if runner.spec.positions is not None:
        length = min(length, runner.spec.positions // 2)
    tokens = tuple(token_id % vocabulary_size for token_id in token_ids[:length])
    example = Example(
        tokens,
        mask_index=len(tokens) // 2,
        decoder_start_ids=runner.spec.decoder_start_ids[:1],
        answers=(tokens[:_ANSWER_TOKENS],),
    )
    with torch.autocast(runner.device.type, enabled=False):
        output = runner.forward([ModelInput(Prompt(), example)])
        states = output.states[output.answer_index]  # [answer tokens, hidden]
        columns = torch.tensor(sorted(set(tokens)), device=states.device)
        logits = runner.head(states, columns)  # [answer tokens, distinct tokens]
    if not logits.isfinite().all():
        return ""
    # A softmax ignores each row's mean, and GPT-2's is far larger than the spread.
    logits = logits - logits.mean(1, keepdim=True)
    return _to_base64(logits.clamp(-_MAX_LOGIT, _MAX_LOGIT).cpu().numpy().astype(LOGIT))


def _describe_structure(runner: ModelRunner) -> str:
    """Such as "30 layers and RoPE base 100000", or "6 layers with mean pooling"."""
    config = getattr(runner.model.config, "text_config", runner.model.config)
    description = f"{getattr(config, 'num_hidden_layers', 'unknown')} layers"
    bases = sorted(set(_rope_bases(getattr(config, "rope_parameters", None) or {})))
    if bases:
        description += " and RoPE base " + ", ".join(f"{base:.0f}" for base in bases)
    if isinstance(runner.head, SentenceHead):
        description += f" with {runner.head.pooling}"
    return description


def _rope_bases(parameters: Mapping[str, object]) -> Iterator[float]:
    """A model with several types of layer has a mapping of parameters for each."""
    for key, value in parameters.items():
        if isinstance(value, Mapping):
            yield from _rope_bases(value)
        elif key == "rope_theta" and isinstance(value, int | float):
            yield value


def _first_adapter_tensor(model: nn.Module) -> int:
    for module_name, module in model.named_modules():
        # PEFT's layers list the attributes that hold their adapters' weights.
        attributes = getattr(module, "adapter_layer_names", ())
        if not attributes:
            continue
        for name, _ in module.named_parameters():
            if name.split(".")[0] in attributes:
                return zlib.crc32(f"{module_name}.{name}".encode())
    return 0


def _to_base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
