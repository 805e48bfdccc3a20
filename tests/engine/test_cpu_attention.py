"""Unfused and folded attention against the plain computation, with tiles in many groups."""

from unittest.mock import Mock

import pytest
import tiny
import torch
from mixed import assert_same_gradients, close, loaded, rows_for
from plain import Plain

import softprompt as sp
from softprompt.engine import tiles
from softprompt.engine.cpu import attention_choice, folding, unfused_attention


@pytest.fixture(autouse=True)
def many_groups(monkeypatch):
    monkeypatch.setattr(tiles, "MIN_QUERIES", 4)
    monkeypatch.setitem(tiles.CALL_COST, "cpu", 0)


def assert_plain_losses_and_gradients(family, names, **options):
    model, rows = loaded(family), rows_for(family)
    batch = model.collate([rows[index % len(rows)] for index in range(len(names))], names)
    pairs = zip(names, batch.examples, strict=True)
    expected = torch.stack([Plain(model, name).loss([example]) for name, example in pairs])
    output = model(batch, **options)
    close(output.losses, expected)
    parameters = [p for name in set(names) for p in model.encoder(name).parameters()]
    assert_same_gradients(output.loss, expected.mean(), parameters)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "mistral", "t5", "modernbert"])
def test_unfused_attention(family, checkpointing, monkeypatch):
    monkeypatch.setattr(attention_choice, "MIN_QUERIES", 0)
    spy = Mock(wraps=unfused_attention._Attention.apply)
    monkeypatch.setattr(unfused_attention._Attention, "apply", spy)
    names = ["mood/prefix", "echo/prompt", "echo/prefix"] * 3
    assert_plain_losses_and_gradients(family, names, gradient_checkpointing=checkpointing)
    assert spy.called


@pytest.mark.parametrize(
    "names",
    [["mood/prompt"], ["echo/prefix"], ["mood/prefix", "echo/prompt", "echo/prefix"]],
    ids=["no prefix", "one prefix", "mixed"],
)
@pytest.mark.parametrize("family", tiny.ENCODER_DECODERS)
def test_folded_attention(family, names, monkeypatch):
    monkeypatch.setattr(folding, "pays", lambda *_: True)
    assert_plain_losses_and_gradients(family, names * 3)


@pytest.mark.parametrize("method", [sp.PromptTuning, sp.PrefixTuning])
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_bf16_gives_nearly_the_plain_gradient_of_fp32(family, method, monkeypatch):
    monkeypatch.setattr(folding, "pays", lambda *_: True)
    monkeypatch.setattr(attention_choice, "MIN_QUERIES", 0)
    model = tiny.model(family)
    model.backbone.bfloat16().float()
    model.add_task("echo", tiny.ECHO, method(3, init=tiny.task_tokens))
    batch = model.collate(rows_for(family))

    def gradient_of(loss):
        gradients = torch.autograd.grad(loss, list(model.prompts.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    exact = gradient_of(Plain(model, "echo").loss(batch.examples))
    model.backbone.bfloat16()
    assert torch.cosine_similarity(gradient_of(model(batch).loss), exact, dim=0) > 0.99
