"""The two-stage output layer of an int8 model, against the fp32 layer that it stands for."""

import copy

import pytest
import tiny
import torch

import softprompt as sp
from softprompt.engine.cpu import int8, int8_logits

pytestmark = pytest.mark.filterwarnings("ignore:.*8-bit")


def load(folder, monkeypatch):
    monkeypatch.setattr(int8_logits, "MIN_WEIGHT_ELEMENTS", 0)
    if not int8.has_fast_int8():
        monkeypatch.setattr(int8_logits, "pays", lambda layer: True)
    return sp.PromptModel.from_pretrained(folder, dtype="int8")


def assert_highest_are_exact(head, states):
    found, expected = head.generation_logits(states), head(states)
    torch.testing.assert_close(found.topk(20), expected.topk(20), atol=1e-4, rtol=1e-4)
    assert 0 < (found - expected).abs().max() < 0.1 * expected.std()


@pytest.mark.parametrize("family", tiny.KINDS)
@torch.no_grad()
def test_the_highest_logits_are_exact_and_follow_the_weights(family, folders, monkeypatch):
    model = load(folders[family], monkeypatch)
    torch.manual_seed(0)
    states = torch.randn(5, model.runner.stacks[-1].hidden_size)
    assert_highest_are_exact(model.runner.head, states)
    assert_highest_are_exact(copy.deepcopy(model).runner.head, states)
    model.backbone.get_output_embeddings().weight.data.neg_()
    assert_highest_are_exact(model.runner.head, states)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"top_k": 10, "seed": 0}])
def test_the_text_is_that_of_the_fp32_output_layer(family, options, folders, monkeypatch):
    models = [sp.PromptModel.from_pretrained(folders[family], dtype="int8")]
    models.append(load(folders[family], monkeypatch))
    texts = []
    for model in models:
        model.add_task("echo", tiny.ECHO)
        texts.append(model.generate(tiny.TEXTS, max_new_tokens=6, **options))
    assert texts[0] == texts[1]
