"""Look inside a prompt file, and rebuild the backbones that the saved fixtures were made for."""

import copy
import json
import zlib
from pathlib import Path

import numpy as np
import tiny
import torch
from safetensors import safe_open
from tokenizers import processors

import softprompt as sp

FIXTURES = Path(__file__).parent / "fixtures"
# The answer follows the assistant's marker with no space, and after an empty block of thought.
THINKING_CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["softprompt"])


def fixture_model(family):
    """A tiny model whose weights are the same in every release of torch and NumPy."""
    backbone, tokenizer = tiny.backbone(family)
    with torch.no_grad():
        for name, weight in backbone.named_parameters():
            values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, weight.shape)
            is_norm_scale = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(torch.from_numpy(values + 1 if is_norm_scale else values))
    tokenizer = copy.deepcopy(tokenizer)
    if family == "bert":
        pair_frame = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        tokenizer.backend_tokenizer.post_processor = pair_frame
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        tokenizer.chat_template = THINKING_CHAT
    return sp.PromptModel(backbone, tokenizer)
