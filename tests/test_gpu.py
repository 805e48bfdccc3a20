"""The GPU's path against the CPU's, which test_equivalence holds to the plain computation."""

import pytest
import tiny
import torch
from mixed import loaded, rows_for

import softprompt as sp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def mixed(model, family, shift=0):
    names, rows = list(model.tasks), rows_for(family)
    return [rows[(n + shift) % 5] for n in range(len(names))], names


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.prompts.parameters()))
    return torch.cat([gradient.flatten().cpu() / gradient.abs().max().item() for gradient in found])


def results(model, family, shift=0):
    rows, names = mixed(model, family, shift)
    output = model(model.collate(rows, names))
    texts = [
        model.predict(rows, names, max_new_tokens=6, num_beams=beams)
        for beams in ([1] if family in tiny.MASKED else [1, 3])
    ]
    return output.losses.cpu(), gradients(model, output.loss), texts


def assert_alike(found, expected):
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-3, rtol=1e-3)
    assert found[2] == expected[2]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_gpu_agrees_with_the_cpu(family):
    model = loaded.__wrapped__(family)
    expected = [results(model, family, shift) for shift in (0, 1)]
    model.cuda()
    for shift in (0, 1):
        assert_alike(results(model, family, shift), expected[shift])


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float32", "no"), ("float32", "bf16"), ("float32", "fp16"), ("bfloat16", "no")],
)
@pytest.mark.parametrize("method", [sp.PrefixTuning, sp.PromptTuning, sp.PTuning])
@pytest.mark.parametrize("family", tiny.KINDS)
def test_training_on_a_gpu(family, method, dtype, precision, folders, tmp_path):
    model = sp.PromptModel.from_pretrained(folders[family], dtype)
    model.add_task("mood", sp.Task("{text} it was", {"up": "good", "down": "bad"}), method(4))
    trainer = sp.Trainer(model, "mood", 30, 8, mixed_precision=precision, progress=False)
    losses = [step["loss"] for step in trainer.fit(tiny.moods()).steps]
    assert sum(losses[-6:]) < sum(losses[:6])
    model.save_task("mood", tmp_path / "mood.safetensors")
    on_cpu = sp.PromptModel.from_pretrained(folders[family], device="cpu")
    on_cpu.load_task(tmp_path / "mood.safetensors")
    ups = ([row["up"] for row in own.predict_proba(tiny.TEXTS)] for own in (model, on_cpu))
    assert next(ups) == pytest.approx(next(ups), abs=1e-3 if dtype == "float32" else 0.1)
