"""The data sets and backbones that the benchmarks share."""

import sys
import warnings
from functools import lru_cache
from pathlib import Path

import tokenizers
import torch
import transformers

import softprompt as sp

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # They read the same data.
from data import read

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.simplefilter("ignore")

BACKBONES = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "flan-t5-small": "google/flan-t5-small",
    "flan-t5-base": "google/flan-t5-base",
    "bart-base": "facebook/bart-base",
    "roberta-base": "FacebookAI/roberta-base",
}
# Built with random weights, and so with no download. name: (model type, config)
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_T5 = {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 1}
SHAPES = {
    "tiny": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 16000}),
    "gpt2-shape": ("gpt2", {}),
    "llama-1b-shape": (
        "llama",
        {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    ),
    "llama-8b-shape": (
        "llama",
        {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    ),
    "roberta-large-shape": (
        "roberta",
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
        | {"num_attention_heads": 16},
    ),
    "t5-small-shape": ("t5", {**_T5, "d_ff": 1024, "num_layers": 8, "num_heads": 6}),
    "t5-xl-shape": (
        "t5",
        {**_T5, "d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32},
    ),
}
# What `NAME-toy` changes in `NAME-shape`, to rehearse a GPU's cells on a CPU.
_TOY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 2000}
TOY_SIZES = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 2000},
    "llama": _TOY,
    "roberta": _TOY,
    "t5": {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 2, "vocab_size": 2000},
}
TEMPLATES = {
    "sst2": "{text} It was",
    "trec": "Question: {text}\nType:",
    "banking77": "Message: {text}\nIntent:",
    "rte": "{premise}\nQuestion: {hypothesis} True or false?\nAnswer:",
    "e2e": "Facts: {source}\nText:",
}
# LM-BFF's label words, where they differ from the labels' names, and RTE's.
WORDS = {"negative": "terrible", "positive": "great", "abbreviation": "expression"}
WORDS |= {"entailment": "true", "not_entailment": "false"}


def task_for(name, rows):
    labels = sorted({row["label"] for row in rows if "label" in row})
    words = {label: WORDS.get(label, label.replace("_", " ").lower()) for label in labels}
    return sp.Task(TEMPLATES[name], words or None)


@lru_cache(1)
def load(name, folder, dtype="float32", device="cpu"):
    """A backbone and its tokenizer. Both libraries are given these same objects."""
    if name in BACKBONES:
        model = sp.PromptModel.from_pretrained(BACKBONES[name], dtype, device)
        model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
        return model.backbone, model.tokenizer
    kind, shape = SHAPES[name.replace("-toy", "-shape")]
    if name.endswith("-toy"):
        shape = shape | TOY_SIZES[kind]
    config = transformers.AutoConfig.for_model(kind, eos_token_id=0, pad_token_id=1, **shape)
    auto = "AutoModelFor" + {"t5": "Seq2SeqLM", "roberta": "MaskedLM"}.get(kind, "CausalLM")
    with torch.device(device):
        backbone = getattr(transformers, auto).from_config(config, dtype=getattr(torch, dtype))
    return backbone.eval(), _tokenizer_from(folder)


def save_tiny_model(data, folder):
    """With next to no arithmetic, it shows what everything else costs."""
    for part in load("tiny", data):
        part.save_pretrained(folder / "tiny")
    return folder / "tiny"


@lru_cache(1)
def _tokenizer_from(folder):
    """Trained on the spot, so that rows are about as long as real tokenizers make them."""
    rows = read(folder, "sst2", "train") + read(folder, "e2e", "train")
    core = tokenizers.ByteLevelBPETokenizer()
    texts = (" ".join(map(str, row.values())) for row in rows)
    special = {"eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    core.train_from_iterator(texts, 16000, show_progress=False, special_tokens=[*special.values()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, **special)
