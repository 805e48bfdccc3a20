"""Which backbones are accepted when they are wrapped, and which are refused."""

import copy
import re
from types import MethodType

import pytest
import tiny
import torch
import transformers

import softprompt as sp
from softprompt import engine
from softprompt.engine import attention

DTYPES = [torch.float32, torch.bfloat16]


def prompt_gradient(model):
    model.add_task("t", tiny.ECHO, sp.PromptTuning(3), replace=True)
    model(model.collate(tiny.moods(4))).loss.backward()
    return next(model.prompts.parameters()).grad


def change_attention(monkeypatch, change):
    """Pass the engine's attention output through `change`."""
    attend = attention.AttentionMetadata.attend
    monkeypatch.setattr(
        attention.AttentionMetadata, "attend", lambda *a, **k: change(attend(*a, **k))
    )


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bloom", "AttentionInterface"),
        ("mpnet", "AttentionInterface"),
        ("lfm2", "outside attention"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_backbone_that_cannot_be_packed_is_padded(family, reason, dtype):
    backbone, tokenizer = tiny.backbone(family)
    runner = sp.PromptModel(backbone.to(dtype), tokenizer).runner
    assert runner.description.startswith("padded, since") and reason in runner.description
    assert runner.pads and runner.sites and runner.head.gradient_error is None


def test_a_decoder_that_sees_later_tokens_is_refused_and_left_as_it_was():
    backbone, tokenizer = tiny.backbone("bloom")
    backbone.transformer.h[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(-1, 1))
    with pytest.raises(sp.SoftpromptError, match=r"BloomForCausalLM can't be run exactly.*causal"):
        sp.PromptModel(backbone, tokenizer)
    assert all(weight.requires_grad for weight in backbone.parameters())


def test_a_model_that_mixes_rows_runs_each_alone():
    backbone, tokenizer = tiny.backbone("mpnet")
    layer = backbone.mpnet.encoder.layer[0].output
    layer.register_forward_hook(lambda _, __, out: out + out.mean(0))
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("t", tiny.MOOD)
    texts = ["the cat", "the dog"]
    assert model.predict_proba(texts) == [model.predict_proba([text])[0] for text in texts]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_can_train_in_half_precision(family):
    backbone, tokenizer = tiny.backbone(family)
    assert sp.PromptModel(backbone.bfloat16(), tokenizer).runner.head.gradient_error is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_slightly_wrong_logits_rule_packing_out(dtype, monkeypatch):
    change_attention(monkeypatch, lambda output: output * 1.2)
    backbone, tokenizer = tiny.backbone("gpt2")
    description = sp.PromptModel(backbone.to(dtype), tokenizer).runner.description
    assert re.match(
        r"padded, since its logits for a batch with a prompt differ .* by 1?\d\.\d%", description
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_right_logits_with_a_wrong_gradient_rule_packing_out(dtype, monkeypatch):
    change_attention(monkeypatch, lambda output: (output + output.detach()) / 2)
    backbone, tokenizer = tiny.backbone("llama")
    description = sp.PromptModel(backbone.to(dtype), tokenizer).runner.description
    assert description.startswith("padded, since its gradients for a batch with a prompt differ")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer_name", ["mlp", "input_layernorm"])
def test_a_layer_with_no_backward_pass_predicts_but_does_not_train(layer_name, dtype):
    backbone, tokenizer = tiny.backbone("llama")
    for block in backbone.model.layers:
        block.get_submodule(layer_name).register_forward_hook(lambda _, __, out: out.detach())
    model = sp.PromptModel(backbone.to(dtype), tokenizer)
    model.add_task("t", tiny.MOOD)
    assert model.predict(["the cat"])[0] in tiny.MOOD.labels
    with pytest.raises(sp.SoftpromptError, match="no true backward pass"):
        prompt_gradient(model)


def test_hub_kernels_are_left_out_of_a_model_wrapped_by_hand():
    backbone, tokenizer = tiny.backbone("llama")
    norm = backbone.model.layers[0].input_layernorm
    if not hasattr(norm, "kernel_layer_name"):
        pytest.skip("The kernels library is not installed.")
    # As `kernelize` does on a GPU, with kernels that have no backward pass.
    norm.forward = MethodType(torch.no_grad()(type(norm).forward), norm)
    for function in getattr(backbone.model.layers[1].self_attn, "_kernel_funcs", {}).values():
        function.forward = MethodType(torch.no_grad()(type(function).forward), function)
    backbone._use_kernels = True
    gradient = prompt_gradient(sp.PromptModel(backbone, tokenizer))
    torch.testing.assert_close(gradient, prompt_gradient(tiny.model("llama")))
    assert "forward" in vars(norm)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("No available kernel. Aborting execution."),
        RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
    ],
)
def test_a_devices_error_is_not_blamed_on_the_model(error, monkeypatch):
    def fail(output):
        raise error

    change_attention(monkeypatch, fail)
    with pytest.raises(RuntimeError) as raised:
        tiny.model("llama")
    assert raised.value is error


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_a_random_head_is_refused_until_it_is_trained(family, tmp_path):
    backbone, tokenizer = tiny.backbone(family)
    backbone.base_model.save_pretrained(tmp_path)
    loaded = type(backbone).from_pretrained(tmp_path)
    with pytest.raises(sp.SoftpromptError, match="has a random head"):
        sp.PromptModel(loaded, tokenizer)

    ids = torch.arange(5, 25)[None]
    loaded(ids, labels=ids).loss.backward()
    torch.optim.Adam(loaded.parameters(), 0.05).step()
    sp.PromptModel(loaded, tokenizer)


def test_a_model_without_weights_is_refused():
    backbone, tokenizer = tiny.backbone("llama")
    for weight in backbone.parameters():
        weight.data.zero_()
    with pytest.raises(sp.SoftpromptError, match="no weights in this process"):
        sp.PromptModel(backbone, tokenizer)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", tiny.KINDS)
def test_gradient_checkpointing_may_already_be_on(family):
    backbone, tokenizer = tiny.backbone(family)
    backbone.gradient_checkpointing_enable()
    model = sp.PromptModel(backbone, tokenizer)
    assert model.identity.matches(tiny.model(family).identity)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 4.0}]
)
def test_rope_follows_the_model_but_not_its_long_inputs(rope):
    backbone, tokenizer = tiny.backbone("llama", rope_parameters={**rope, "rope_theta": 1e4})
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("t", tiny.ECHO)
    # `to` replaces each buffer through `_apply`. Halving them shows which ones are then used.
    backbone.model.rotary_emb._apply(lambda buffer: buffer / 2)
    ids = torch.tensor([model.inputs(tiny.TEXTS[3:4])[0].example.tokens])
    expected = copy.deepcopy(backbone)(ids).logits[:, -1]
    backbone(torch.zeros(1, 400, dtype=torch.long))
    torch.testing.assert_close(model.logits(tiny.TEXTS[3:4]), expected)


def test_a_reason_quotes_an_exception_only_if_the_model_fails_without_softprompt(monkeypatch):
    monkeypatch.delattr(attention.AttentionMetadata, "attend")
    description = tiny.model("llama").runner.description
    assert description == "padded, since its code can't read a packed batch"

    config = transformers.XLNetConfig(vocab_size=500, d_model=32, n_layer=2, n_head=4, d_inner=32)
    with pytest.raises(sp.SoftpromptError, match=r"a prompt can't be put into it\. Choose"):
        engine.wrap(transformers.XLNetLMHeadModel(config))

    broken, _ = tiny.backbone("llama")
    broken.model.norm.weight = torch.nn.Parameter(torch.ones(5))
    with pytest.raises(sp.SoftpromptError, match="even without softprompt: The size of tensor"):
        engine.wrap(broken)
