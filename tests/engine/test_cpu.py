"""The CPU's kernels against the plain computation."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from mixed import assert_same_gradients, close, loaded, rows_for
from plain import Plain

import softprompt as sp
from softprompt.engine import attention
from softprompt.engine.cpu import folding, linear, prepacking


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_upcast_product_rounds_once(dtype, monkeypatch):
    monkeypatch.setattr(linear, "UPCAST_CHUNK_ELEMENTS", 100)
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(shape, generator=generator).to(dtype) for shape in [(5, 32), (13, 32), 13]]
    exact = torch.nn.functional.linear(*(part.double() for part in parts))
    torch.testing.assert_close(linear.upcast_matmul(*parts), exact.to(dtype))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("family", tiny.ENCODER_DECODERS)
def test_cross_attention_folded_and_not(family, folds, monkeypatch):
    model = loaded(family)
    assert model.runner.stacks[1].folds
    monkeypatch.setattr(folding, "pays", lambda *_: folds)
    names = list(model.tasks)
    batch = model.collate([rows_for(family)[n % 5] for n in range(len(names))], names)
    pairs = zip(names, batch.examples, strict=True)
    expected = torch.stack([Plain(model, name).loss([example]) for name, example in pairs])
    output = model(batch, gradient_checkpointing=True)
    close(output.losses, expected)
    assert_same_gradients(output.loss, expected.mean(), list(model.prompts.parameters()))


@pytest.mark.parametrize("product", [linear.onednn_matmul, linear.sliced_matmul])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bart"])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_other_matrix_routines(family, product, monkeypatch):
    monkeypatch.setattr(linear, "choose_matmul", lambda *_: product)
    model, name = loaded(family), "echo/prompt"
    batch = model.collate(rows_for(family), name)
    loss, expected = model(batch).loss, Plain(model, name).loss(batch.examples)
    close(loss, expected)
    assert_same_gradients(loss, expected, list(model.encoder(name).parameters()))


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize(
    ("instruction_set", "threads", "rows", "outputs", "expected"),
    [
        ("AVX512", 1, 400, 512, linear.onednn_matmul),
        ("AVX512", 1, 400, 8, F.linear),
        ("AVX512", 1, 400, 128, linear.onednn_matmul),
        ("AVX512", 1, 16, 128, F.linear),
        ("AVX512", 1, 0, 512, F.linear),
        ("AVX2", 2, 16, 512, linear.sliced_matmul),
        ("AVX2", 1, 16, 512, F.linear),
        ("AVX2", 2, 400, 512, F.linear),
        (None, 2, 16, 512, F.linear),
    ],
)
def test_the_routine_suits_the_processor_and_the_shape(
    instruction_set, threads, rows, outputs, expected, monkeypatch
):
    monkeypatch.setattr(linear, "_amd_instruction_set", lambda: instruction_set)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert linear.choose_matmul(torch.empty(rows, 512), torch.empty(outputs, 512)) is expected


@pytest.mark.parametrize(("rows", "expected"), [(1, F.linear), (16, linear.upcast_matmul)])
def test_emulated_half_precision_is_multiplied_in_fp32(rows, expected, monkeypatch):
    monkeypatch.setattr(linear, "emulated", lambda dtype: True)
    x, weight = torch.empty(rows, 512).bfloat16(), torch.empty(512, 512).bfloat16()
    assert linear.choose_matmul(x, weight) is expected


@needs_onednn
@pytest.mark.parametrize("instruction_set", ["AVX512", "AVX2", None])
def test_weights_of_a_real_size_give_the_plain_gradient(instruction_set, monkeypatch):
    monkeypatch.setattr(linear, "_amd_instruction_set", lambda: instruction_set)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = tiny.model("gpt2", n_inner=4096)
    model.add_task("echo", tiny.ECHO, sp.PromptTuning(3))
    batch = model.collate(rows_for("gpt2"))
    loss, expected = model(batch).loss, Plain(model, "echo").loss(batch.examples)
    close(loss, expected)
    assert_same_gradients(loss, expected, list(model.prompts.parameters()))
    close(copy.deepcopy(model)(batch).loss, expected)


@needs_onednn
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[0, 5].add_(1),
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", weight.data.flip(1)),
    ],
)
def test_a_prepacked_weight_follows_the_original(change):
    x, weight = torch.randn(3, 48), torch.randn(64, 48)
    prepacked = prepacking.PrepackedWeight()
    assert prepacked.get(weight) is prepacked.get(weight)
    change(weight)
    close(linear.onednn_matmul(x, prepacked.get(weight), None), F.linear(x, weight))


def test_bf16_attention_that_runs_in_fp32_gives_the_same_gradient(monkeypatch):
    monkeypatch.setattr(attention, "emulated", lambda dtype: False)
    model = tiny.model("llama")
    model.backbone.bfloat16()
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning(3))
    batch = model.collate(rows_for("llama"))
    gradients = []
    for is_slow in (False, True):
        monkeypatch.setattr(attention, "has_slow_bf16_attention", lambda slow=is_slow: slow)
        [gradient] = torch.autograd.grad(model(batch).loss, list(model.prompts.parameters()))
        gradients.append(gradient.flatten())
    assert F.cosine_similarity(*gradients, dim=0) > 0.99
