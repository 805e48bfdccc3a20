"""The CPU's kernels against the plain computation."""

import pytest
import tiny
import torch
from mixed import assert_same_gradients, close, loaded, rows_for
from plain import Plain

from softprompt.engine.cpu import folding
from softprompt.engine.cpu import linear as products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_product_rounds_once(dtype, monkeypatch):
    monkeypatch.setattr(products, "WIDENED_AT_ONCE", 100)
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(shape, generator=generator).to(dtype) for shape in [(5, 32), (13, 32), 13]]
    exact = torch.nn.functional.linear(*(part.double() for part in parts))
    torch.testing.assert_close(products.widened(*parts), exact.to(dtype))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("family", tiny.ENCODER_DECODERS)
def test_cross_attention_folded_and_not(family, folds, monkeypatch):
    model = loaded(family)
    assert model.runner.stacks[1].folds
    monkeypatch.setattr(folding, "pays", lambda *_: folds)
    monkeypatch.setattr(model.runner, "checkpointing", True)
    names = list(model.tasks)
    batch = model.collate([rows_for(family)[n % 5] for n in range(len(names))], names)
    pairs = zip(names, batch.examples, strict=True)
    expected = torch.stack([Plain(model, name).loss([example]) for name, example in pairs])
    output = model(batch)
    close(output.losses, expected)
    assert_same_gradients(output.loss, expected.mean(), list(model.prompts.parameters()))


@pytest.mark.parametrize("product", [products.onednn, products.sliced])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bart"])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_other_matrix_routines(family, product, monkeypatch):
    monkeypatch.setattr(products, "choose", lambda *_: product)
    model, name = loaded(family), "echo/prompt"
    batch = model.collate(rows_for(family), name)
    loss, expected = model(batch).loss, Plain(model, name).loss(batch.examples)
    close(loss, expected)
    assert_same_gradients(loss, expected, list(model.encoder(name).parameters()))
