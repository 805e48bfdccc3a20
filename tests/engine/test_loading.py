"""Which backbones are accepted, and which are refused."""

import pytest
import tiny
import torch
import transformers
from accelerate import dispatch_model

import softprompt as sp


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_backbone_with_offloaded_layers(family, tmp_path):
    backbone, tokenizer = tiny.backbone(family)
    last = "model.layers.1" if family == "llama" else "model.decoder.layers.1"
    places = {name: "cpu" for name in backbone.state_dict() if not name.startswith(last)}
    dispatch_model(backbone, {**places, last: "disk"}, main_device="cpu", offload_dir=tmp_path)
    results = []
    for model in (tiny.model(family), sp.PromptModel(backbone, tokenizer)):
        model.add_task("t", tiny.MOOD, sp.PrefixTuning(3))
        model(model.collate(tiny.moods())).loss.backward()
        results.append([p.grad for p in model.prompts.parameters()])
    assert backbone.get_submodule(last).self_attn.q_proj.weight.is_meta
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_backbone_gives_nearly_the_same_gradient(bits, tmp_path):
    backbone, tokenizer = tiny.backbone("llama", hidden_size=64, intermediate_size=64, head_dim=16)
    for part in (backbone, tokenizer):
        part.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4"
    )
    gradients = []
    for options in ({}, {"quantization_config": config, "device_map": "cpu"}):
        model = sp.PromptModel.from_pretrained(tmp_path, "float32", "cpu", **options)
        if not options:
            model.add_task("t", tiny.ECHO, sp.PromptTuning(8))
            model.save_task("t", tmp_path / "t")
        model.load_task(tmp_path / "t", replace=True)
        model.predict(["the cat"])
        model.encoder("t").unfreeze()
        model(model.collate(tiny.moods())).loss.backward()
        gradients.append(next(model.prompts.parameters()).grad.flatten())
    assert (0.98 if bits == 8 else 0.6) < torch.cosine_similarity(*gradients, dim=0) < 0.999999


def test_rope_that_depends_on_the_batch_is_kept_to_its_fixed_range():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 5.0,
        "original_max_position_embeddings": 32,
    }
    model = tiny.model(
        "llama", rope_parameters={**rope, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    )
    model.add_task("t", tiny.MOOD)
    with pytest.warns(sp.SoftpromptWarning, match="1 of 2 rows"):
        beside_long = model.predict_proba(["the cat", "a dog " * 50])[0]
    assert beside_long == pytest.approx(model.predict_proba(["the cat"])[0], abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("bloom", {}, "AttentionInterface"),
        ("deberta-v2", {}, "AttentionInterface"),
        ("mamba", {}, "AttentionInterface"),
        (
            "lfm2",
            {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
            "outside attention",
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backbones_that_cannot_be_run_exactly_are_refused(model_type, options, reason, dtype):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=500, **tiny.BERT, **options)
    auto = (
        transformers.AutoModelForMaskedLM
        if "bert" in model_type
        else transformers.AutoModelForCausalLM
    )
    backbone = auto.from_config(config).to(dtype)
    with pytest.raises(
        sp.SoftpromptError, match=f"{type(backbone).__name__} can't be run exactly.*{reason}"
    ):
        sp.PromptModel(backbone, tiny.tokenizer("gpt"))


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    backbone, tokenizer = tiny.backbone("bert")
    for part in (backbone.base_model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(sp.SoftpromptError, match="would be random"):
        sp.PromptModel.from_pretrained(tmp_path)
