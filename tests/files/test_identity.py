"""A backbone is recognised by what it computes, whatever its dtype or folder."""

import copy
from dataclasses import asdict, replace

import peft
import pytest
import tiny
import torch
import transformers

import softprompt as sp
from softprompt.files.identity import Identity

SIZE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
OTHER_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}
QUANTIZED = {
    "quantization_config": transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4"
    ),
    "device_map": "cpu",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    for part in tiny.backbone("llama", **SIZE):
        part.save_pretrained(folder)
    return folder


def load(folder, **options):
    return sp.PromptModel.from_pretrained(folder, device="cpu", **options)


def with_lora(folder, **options):
    model = load(folder, **options)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return sp.PromptModel(peft.get_peft_model(model.backbone, config), model.tokenizer)


def as_format_1(identity):
    return Identity(identity.name, identity.architecture, identity.fingerprint, identity.stamp)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, QUANTIZED])
def test_the_same_model_matches_at_any_precision(options, folder):
    full, narrow = load(folder).identity, load(folder, **options).identity
    assert narrow.logit_distance(full) > 0
    for first, second in [(full, narrow), (narrow, full)]:
        assert first.mismatch(second) is None
        assert first.mismatch(as_format_1(second)) is None


@pytest.mark.parametrize("family", ["llama", *tiny.KINDS])
def test_a_rounded_copy_matches_and_another_seed_does_not(family):
    backbone, tokenizer = tiny.backbone(family)
    identity = sp.PromptModel(backbone, tokenizer).identity
    rounded = sp.PromptModel(copy.deepcopy(backbone).bfloat16().float(), tokenizer)
    assert rounded.identity.matches(Identity(**asdict(identity)))
    assert tiny.model(family, seed=1).identity.mismatch(identity) == "has other weights"


@pytest.mark.parametrize("precision", [{}, QUANTIZED])
def test_another_structure_is_told_even_when_quantised(precision, folder):
    original = load(folder).identity
    shallow = load(folder, num_hidden_layers=1, **precision).identity
    assert shallow.mismatch(original).startswith("has 1 layers")
    assert shallow.mismatch(as_format_1(original)) == "has fewer layers"
    assert "RoPE base 10," in load(folder, **OTHER_ROPE, **precision).identity.mismatch(original)
    lora = with_lora(folder, **precision).identity
    assert "has an adapter" in lora.mismatch(original)
    assert "has an adapter" in lora.mismatch(as_format_1(original))
    assert lora.matches(as_format_1(lora))
    assert not original.matches(lora)
    if not precision:  # Format 1 lists too few of a quantised model's tensors to tell.
        assert not original.matches(as_format_1(lora))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_weights_that_compute_something_else_are_told(dtype, folder):
    other = load(folder, dtype=dtype, hidden_act="tanh").identity
    assert other.mismatch(load(folder).identity) == "computes other logits for the same text"


@pytest.mark.parametrize("style", ["unigram", "gpt"])
def test_another_tokenizer_is_told(style):
    model = tiny.model("llama")
    other = sp.PromptModel(model.backbone, tiny.tokenizer(style))
    assert other.identity.mismatch(model.identity) == "has another tokenizer"


def test_an_added_padding_token_is_the_same_tokenizer():
    model = tiny.model("gpt2")
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    assert sp.PromptModel(model.backbone, tokenizer).identity.matches(model.identity)


def test_the_identity_follows_weights_that_change_in_place():
    model, other = tiny.model("gpt2"), tiny.model("gpt2", seed=1)
    before = model.identity
    assert model.identity is before
    model.backbone.load_state_dict(other.backbone.state_dict())
    assert not model.identity.matches(before)
    assert model.identity.matches(other.identity)


def test_the_identity_does_not_depend_on_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        identity = tiny.model("gpt2").identity
    assert identity == tiny.model("gpt2").identity


@pytest.mark.parametrize(
    "change", [{"logits": "AH4="}, {"logits": "!"}, {"precision": "any"}, {"num_tensors": "3"}]
)
def test_a_malformed_identity_is_refused(change):
    with pytest.raises((TypeError, ValueError)):
        replace(tiny.model("gpt2").identity, **change)
