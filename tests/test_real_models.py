"""Real checkpoints and tokenizers against plain transformers.

A test downloads its checkpoint the first time, and skips only if the Hub can't be reached.
"""

import json
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoTokenizer

import softprompt as sp
from softprompt.files.identity import Identity

TEXTS = ["The film was a joy from start to finish.", "Dull,  slow, and far too long."]


def require(name, filename):
    """Download a file and its repository's configs and tokenizer, unless it is in the cache."""
    if isinstance(try_to_load_from_cache(name, filename), str):
        return
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja"], etag_timeout=5)
        hf_hub_download(name, filename)  # Last, so that a cached file means a whole download.
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{name} isn't cached, and the Hub can't be reached: {error}")


def load(name, dtype=None):
    require(name, "model.safetensors")
    return sp.PromptModel.from_pretrained(name, dtype, "cpu", local_files_only=True)


def encode(model, text):
    return model.tokenizer(text, return_tensors="pt")


def test_distilgpt2_generates_as_transformers_does():
    model = load("distilbert/distilgpt2")
    model.add_task("t", sp.Task("Review: {text} In short, it was"))
    for text, logits in zip(TEXTS, model.logits(TEXTS), strict=True):
        expected = model.backbone(**encode(model, f"Review: {text} In short, it was")).logits
        torch.testing.assert_close(logits, expected[0, -1], atol=1e-3, rtol=0)

    inputs = encode(model, f"Review: {TEXTS[0]} In short, it was")
    ids = model.backbone.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
    assert model.generate(TEXTS, max_new_tokens=4)[0] == model.tokenizer.decode(ids).strip()


def test_a_saved_identity_still_matches():
    """A change to the fixed text, or to how it is read, would lock out every saved prompt."""
    saved = json.loads((Path(__file__).parent / "fixtures/distilgpt2-identity.json").read_text())
    identity = load("distilbert/distilgpt2").identity
    assert identity.mismatch(Identity(**saved)) is None
    assert identity.fingerprint == saved["fingerprint"]


def test_flan_t5_scores_labels_as_transformers_does():
    model = load("google/flan-t5-small")
    labels = ["positive", "negative"]
    model.add_task("t", sp.Task("Is this review positive or negative? {text}", labels))
    label_ids = [model.tokenizer(label).input_ids[0] for label in labels]
    for text, probabilities in zip(TEXTS, model.predict_proba(TEXTS), strict=True):
        inputs = encode(model, f"Is this review positive or negative? {text}")
        logits = model.backbone(**inputs, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        expected = logits[label_ids].softmax(0).tolist()
        assert list(probabilities.values()) == pytest.approx(expected, abs=1e-4)

    assert load("google/flan-t5-small", "bfloat16").identity.matches(model.identity)


def test_distilbert_fills_a_mask_as_transformers_does():
    model = load("distilbert/distilbert-base-uncased")
    model.add_task("t", sp.Task("{text} It was {mask}.", ["great", "terrible"]))
    label_ids = model.tokenizer.convert_tokens_to_ids(["great", "terrible"])
    for text, probabilities in zip(TEXTS, model.predict_proba(TEXTS), strict=True):
        logits = model.backbone(encode(model, f"{text} It was [MASK].").input_ids).logits[0, -3]
        expected = logits[label_ids].softmax(0).tolist()
        assert list(probabilities.values()) == pytest.approx(expected, abs=1e-4)


def test_smollm2s_chat_is_tokenised_as_its_template_says():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    require(name, "tokenizer.json")
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
    backbone, _ = tiny.backbone("llama", vocab_size=len(tokenizer))
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("t", sp.Task("{text}", chat=True))
    for text, row in zip(TEXTS, model.inputs(TEXTS), strict=True):
        messages = [{"role": "user", "content": text}]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert list(row.example.tokens) == expected["input_ids"]


@pytest.mark.parametrize("name", ["google/flan-t5-small", "distilbert/distilbert-base-uncased"])
def test_an_untrained_prefix_answers_nearly_as_the_hard_prompt_does(name):
    model = load(name)
    task = sp.Task("{text} It was", ["terrible", "great"])
    model.add_task("hard", task)
    model.add_task("neutral", task, sp.PrefixTuning())
    model.add_task("tokens", task, sp.PrefixTuning(init=tiny.task_tokens))
    hard, neutral, tokens = (
        torch.tensor([probs["great"] for probs in model.predict_proba(TEXTS, task_name)])
        for task_name in ("hard", "neutral", "tokens")
    )
    assert hard.dist(neutral) < 0.1 < hard.dist(tokens)
