"""8-bit linear layers against the fp32 model that they were made from."""

import copy
import pickle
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


@pytest.mark.skipif(not int8.has_fast_int8(), reason="needs an x86 processor")
@pytest.mark.parametrize("prepack", [False, True])
@pytest.mark.parametrize("vnni_routines", [False, True])
@pytest.mark.parametrize("num_tokens", [1, 2, 37])
@pytest.mark.parametrize("shape", [(48, 64), (1, 7), (33, 130), (515, 257)])
def test_the_fast_routines_give_the_exact_product(
    shape, num_tokens, vnni_routines, prepack, monkeypatch
):
    limit_pairs = int8_matmul.saturates()
    monkeypatch.setattr(int8_matmul, "has_vnni", lambda: vnni_routines)
    torch.manual_seed(0)
    # One large weight in each pair gets nearly the largest code, which is the nearest to overflow.
    checkered = (torch.arange(shape[0])[:, None] + torch.arange(shape[1])) % 2
    for weight in (torch.randn(shape), torch.ones(shape), -torch.ones(shape), checkered.float()):
        weight_codes, _ = int8_matmul.quantize_weight(weight, limit_pairs)
        for matrix in (weight_codes, weight_codes.T):
            scale = 2.0 ** torch.randint(-4, 4, [len(matrix)])  # Powers of two multiply exactly.
            matmul = int8_matmul.Int8Matmul(matrix, scale, prepack, torch.tensor(True))
            size = (num_tokens, matrix.shape[1])
            for x in (torch.randn(size), torch.ones(size)):
                product, _ = matmul(x.clone())
                codes, _ = int8_matmul.quantize(x)
                assert product.equal(F.linear(codes.float(), matrix.float()) * scale)


def test_weights_with_limited_pairs_keep_more_than_seven_bits():
    torch.manual_seed(0)
    weight = torch.randn(255, 769)
    weight[3] = 0
    codes, full_scale = int8_matmul.quantize_weight(weight, limit_pairs=True)
    wide_codes = codes.int()
    assert (wide_codes[1:] + wide_codes[:-1]).abs().max() <= 128
    assert (wide_codes[:, 1:] + wide_codes[:, :-1]).abs().max() <= 128
    seven_bit_step = weight.abs().amax(1, keepdim=True) / 63
    seven_bit = (weight / seven_bit_step).round().nan_to_num() * seven_bit_step
    error = relative_error(codes * full_scale[:, None] / 127, weight)
    assert error < 0.85 * relative_error(seven_bit, weight)


@pytest.mark.parametrize("moved_by", ["pickle", "state dict"])
def test_weights_that_were_rounded_for_vnni_are_exact_on_any_processor(moved_by, monkeypatch):
    layer = nn.Linear(64, 48, bias=False)
    nn.init.ones_(layer.weight)  # Every pair of these would saturate.
    with monkeypatch.context() as patch:
        patch.setattr(int8, "saturates", lambda: False)
        [theirs] = in_int8([layer], torch.ones(64))
    if moved_by == "pickle":
        ours = pickle.loads(pickle.dumps(theirs))
    else:
        [ours] = in_int8([layer], torch.ones(64))
        ours.load_state_dict(theirs.state_dict())
    x = torch.ones(3, 64)
    torch.testing.assert_close(ours(x), layer(x))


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
    # Limited pairs make the weights' steps about 1.5 times as large. On a tiny random T5 the cosine
    # then varies from 0.93 to 0.99 with the prefix's length, where Flan-T5's stays at 0.998.
    is_coarser_t5 = family == "t5" and int8_matmul.saturates()
    assert F.cosine_similarity(*gradients, dim=0) > (0.9 if is_coarser_t5 else 0.98)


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
