"""The padded runner against the plain transformers computation."""

import copy

import pytest
import tiny
import torch
from mixed import assert_same_gradients, close, inputs_for, loaded, mean_loss, rows_for
from plain import Plain

import softprompt as sp
from softprompt import engine


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_mixed_batch_gives_each_row_its_plain_loss_and_gradient(family):
    model = loaded(family)
    names = ["mood/hard", "echo/prompt", "mood/lstm", "mood/prompt", "echo/hard"]
    rows = inputs_for(model, rows_for(family), names)
    pairs = zip(names, rows, strict=True)
    expected = torch.stack([Plain(model, name).loss([row.example]) for name, row in pairs])

    runner = engine.PaddedRunner(model.backbone, model.runner.kind)
    losses = engine.losses(rows, engine.scores(runner, rows))
    close(losses, expected)
    parameters = [p for name in names[1:4] for p in model.encoder(name).parameters()]
    assert_same_gradients(losses.mean(), expected.mean(), parameters)


@pytest.mark.parametrize("labels", [["good", "bad"], ["good", "very bad"]])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart", "bert"])
def test_every_weight_gets_its_plain_gradient(family, labels):
    model = tiny.model(family)
    model.add_task("t", sp.Task("{text} it was", labels))
    rows = inputs_for(model, [{"text": text, "label": "good"} for text in tiny.TEXTS], ["t"] * 5)
    plain = Plain(model, "t")
    plain.model.requires_grad_(True)
    plain.loss([row.example for row in rows]).backward()

    backbone = copy.deepcopy(model.backbone).requires_grad_(True)
    mean_loss(engine.PaddedRunner(backbone, model.runner.kind), rows).backward()
    for ours, theirs in zip(backbone.parameters(), plain.model.parameters(), strict=True):
        close(ours.grad, theirs.grad)


@pytest.mark.parametrize("family", tiny.KINDS)
def test_under_autocast_the_loss_is_near_and_the_gradients_are_fp32(family):
    model = loaded(family)
    rows = inputs_for(model, rows_for(family), ["echo/hard"] * 5)
    backbone = copy.deepcopy(model.backbone).requires_grad_(True)
    runner = engine.PaddedRunner(backbone, model.runner.kind)
    with torch.autocast("cpu", torch.bfloat16):
        loss = mean_loss(runner, rows)
    loss.backward()
    assert loss.item() == pytest.approx(mean_loss(runner, rows).item(), rel=0.02)
    for weight in backbone.parameters():
        assert weight.grad.dtype == torch.float32 and weight.grad.isfinite().all()


def test_a_prefix_is_refused():
    model = loaded("gpt2")
    rows = inputs_for(model, rows_for("gpt2")[:1], ["mood/prefix"])
    with pytest.raises(sp.SoftpromptError, match="PromptTuning"):
        engine.PaddedRunner(model.backbone, "decoder").forward(rows)
