"""8-bit linear layers against the fp32 model that they were made from."""

import copy
from unittest.mock import Mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from mixed import rows_for
from torch import nn

import softprompt as sp
from softprompt.engine import tiles
from softprompt.engine.attention import AttentionMetadata
from softprompt.engine.cpu import int8, int8_matmul


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def in_int8(layers, input_rms, prepack=True):
    weights = int8.Int8Weights(layers, input_rms, prepack)
    return [int8.Int8Linear(layer, weights, index) for index, layer in enumerate(layers)]


@pytest.fixture(params=[True, False], ids=["this processor", "no fast path"])
def either_processor(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(int8_matmul, "has_fast_int8", lambda: False)


def test_a_layer_with_a_huge_channel_is_close_in_both_directions(either_processor):
    torch.manual_seed(0)
    layer = nn.Linear(64, 48)
    layer.weight.data[:, 3] /= 100
    x = torch.randn(2, 5, 64)
    x[..., 3] *= 100
    x.requires_grad_()
    upstream = torch.randn(2, 5, 48)

    [smoothed] = in_int8([layer], x.detach().square().mean((0, 1)).sqrt())
    assert relative_error(smoothed(x), layer(x)) < 0.03
    [found] = torch.autograd.grad(smoothed(x), x, upstream)
    [expected] = torch.autograd.grad(layer(x), x, upstream)
    assert relative_error(found, expected) < 0.03
    assert smoothed(x * 0).equal(layer.bias.expand(2, 5, -1))


@pytest.mark.parametrize("prepack", [False, True])
def test_a_token_is_rounded_alike_whatever_is_beside_it(prepack, either_processor):
    [layer] = in_int8([nn.Linear(64, 48)], torch.ones(64), prepack)
    x = torch.randn(7, 64)
    x[1:] *= 1000
    assert layer(x)[:1].equal(layer(x[:1]))
    assert copy.deepcopy(layer)(x).equal(layer(x))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 processor")
@pytest.mark.parametrize("prepack", [False, True])
def test_the_fast_routines_give_the_plain_product_on_any_x86(prepack, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    # Without VNNI, oneDNN sums pairs of products in 16 bits, which 7-bit weights can't overflow.
    weight = torch.randint(-63, 64, (48, 64), dtype=torch.int8, generator=generator)
    scale = torch.rand(48, generator=generator)
    x = torch.randn(5, 64, generator=generator)
    monkeypatch.setattr(int8_matmul, "has_fast_int8", lambda: True)
    product, _ = int8_matmul.Int8Matmul(weight, scale, prepack)(x.clone())
    codes, _ = int8_matmul.quantize(x)
    torch.testing.assert_close(product, F.linear(codes.float(), weight.float()) * scale)


def test_layers_with_one_input_take_one_product_each_way(monkeypatch):
    torch.manual_seed(0)
    full = [nn.Linear(64, 48), nn.Linear(64, 16, bias=False), nn.Linear(64, 16)]
    rounded = in_int8(full, torch.ones(64))
    quantize = Mock(wraps=int8_matmul.quantize)
    monkeypatch.setattr(int8_matmul, "quantize", quantize)
    x = torch.randn(7, 64, requires_grad=True)
    upstream = torch.randn(7, 80)

    found = torch.cat([layer(x) for layer in rounded], 1)
    expected = torch.cat([layer(x) for layer in full], 1)
    assert relative_error(found, expected) < 0.03
    [found_gradient] = torch.autograd.grad(found, x, upstream)
    [expected_gradient] = torch.autograd.grad(expected, x, upstream)
    assert relative_error(found_gradient, expected_gradient) < 0.03
    assert quantize.call_count == 2


def test_layers_with_one_input_follow_a_change_to_it():
    torch.manual_seed(0)
    full = [nn.Linear(64, 48), nn.Linear(64, 48)]
    rounded = in_int8(full, torch.ones(64))
    x = torch.randn(7, 64)
    for indices in ([0], [0, 1], [1]):
        x.neg_()
        for index in indices:
            assert relative_error(rounded[index](x), full[index](x)) < 0.03


@pytest.mark.filterwarnings("ignore:.*8-bit")
@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_prompt_means_the_same_in_int8(family, folders, tmp_path, either_processor):
    full = sp.PromptModel.from_pretrained(folders[family])
    rounded = sp.PromptModel.from_pretrained(folders[family], dtype="int8")
    assert any(weight.dtype == torch.int8 for weight in rounded.backbone.parameters())
    rounded.add_task("mood", tiny.MOOD, sp.PrefixTuning(3, init=tiny.task_tokens))
    rounded.save_task("mood", tmp_path / "mood.safetensors")

    losses, gradients = [], []
    for model in (full, rounded):
        model.load_task(tmp_path / "mood.safetensors", replace=True)
        model.encoder("mood").unfreeze()
        output = model(model.collate(rows_for(family)))
        parts = torch.autograd.grad(output.loss, list(model.prompts.parameters()))
        losses.append(output.losses.detach())
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert relative_error(losses[1], losses[0]) < 0.03
    assert F.cosine_similarity(*gradients, dim=0) > 0.98


def test_a_processor_with_no_fast_path_is_named(folders, monkeypatch):
    monkeypatch.setattr(int8, "has_fast_int8", lambda: False)
    with pytest.warns(sp.SoftpromptWarning, match="no fast 8-bit"):
        sp.PromptModel.from_pretrained(folders["gpt2"], dtype="int8")


@pytest.mark.filterwarnings("ignore:.*8-bit")
@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_row_answers_the_same_alone_and_in_a_batch(family, folders):
    model = sp.PromptModel.from_pretrained(folders[family], dtype="int8")
    model.add_task("mood", tiny.MOOD, sp.PrefixTuning(3))
    words = tiny.WORDS.split()
    texts = [" ".join(words[start : 2 * start + 20]) for start in range(24)]
    for text, together in zip(texts, model.predict_proba(texts), strict=True):
        assert model.predict_proba([text]) == [pytest.approx(together, abs=1e-5)]


@pytest.mark.filterwarnings("ignore:.*8-bit")
@pytest.mark.parametrize("family", ["bert", "modernbert", "t5"])
def test_an_encoders_states_are_the_same_to_the_bit_in_any_pass(family, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_ROW_QUERIES", 16)
    backbone = tiny.model(family)
    int8.convert_to_int8(backbone.backbone, backbone.tokenizer)
    model = sp.PromptModel(backbone.backbone, backbone.tokenizer)
    methods = [sp.PrefixTuning(3), sp.PrefixTuning(5, read_once=True), sp.PromptTuning(2)]
    for index, method in enumerate(methods):
        model.add_task(f"task{index}", tiny.MOOD, method)
    words = tiny.WORDS.split()
    texts = [" ".join(words[start : 2 * start + 1]) for start in range(24)]
    names = [f"task{index % 3}" for index in range(len(texts))]

    # The last rounding would hide most differences, so look at what attention itself gives.
    vectors = []
    attend = AttentionMetadata.attend

    def record(*args, **options):
        output = attend(*args, **options)
        vectors.extend(vector.numpy().tobytes() for vector in output)
        return output

    monkeypatch.setattr(AttentionMetadata, "attend", record)
    model.predict(texts, names)
    together = set(vectors)
    for text, name in zip(texts, names, strict=True):
        model.predict([text], name)
    assert together and set(vectors) == together


@pytest.mark.parametrize("prepare", [lambda layers: layers, copy.deepcopy])
def test_layers_compute_with_a_state_dict_that_they_load(prepare):
    def make_layers():
        full = [nn.Linear(64, 48), nn.Linear(64, 16)]
        return nn.ModuleList(in_int8(full, torch.rand(64)))

    def output_and_gradient(layers):
        output = torch.cat([layer(x) for layer in layers], 1)
        return output, torch.autograd.grad(output.square().sum(), x)

    torch.manual_seed(0)
    x = torch.randn(7, 64, requires_grad=True)
    layers, others = prepare(make_layers()), make_layers()
    output_and_gradient(layers)  # This prepacks the old weights.
    layers.load_state_dict(others.state_dict())
    torch.testing.assert_close(output_and_gradient(layers), output_and_gradient(others))


def test_a_layer_takes_and_gives_float64():
    [layer] = in_int8([nn.Linear(64, 48)], torch.ones(64))
    x = torch.randn(7, 64)
    expected = layer(x).double()
    torch.testing.assert_close(layer.double()(x.double()), expected)
