"""The GPU's path against the CPU's, which test_equivalence holds to the plain computation.

Without a GPU, its padded passes are still checked, but not their replay as graphs.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from test_equivalence import close, loaded, rows_for

import softprompt as sp
from softprompt.engine import dense, graphs, stepping

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def mixed(model, family, shift=0):
    names, rows = list(model.tasks), rows_for(family)
    return [rows[(n + shift) % 5] for n in range(len(names))], names


def gradients(model, loss, **options):
    found = torch.autograd.grad(loss, list(model.prompts.parameters()), **options)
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


def replayed(model):
    return all(stack.graphs._graphs for stack in model.engine.stacks)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mistral", "t5", "bart", "modernbert"])
def test_padded_passes(family, monkeypatch):
    model = loaded(family)
    expected = results(model, family)
    monkeypatch.setattr(graphs.Graphs, "usable", lambda _: True)
    assert_alike(results(model, family), expected)


@needs_gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_gpu_agrees_with_the_cpu(family, monkeypatch):
    model = loaded.__wrapped__(family)
    expected = [results(model, family, shift) for shift in (0, 1)]
    model.cuda()
    for shift in (0, 1, 0, 1):
        assert_alike(results(model, family, shift), expected[shift])
    assert replayed(model) or family == "gpt_oss"  # Its experts are chosen on the host.
    monkeypatch.setattr(dense, "MOST_PAIRS", 0)
    monkeypatch.setattr(stepping, "MOST_COPIED", 0)
    assert_alike(results(model, family), expected[0])


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_graphs_survive_what_a_training_script_may_do(family):
    model = loaded.__wrapped__(family).cuda()
    batches = [model.collate(*mixed(model, family, shift)) for shift in (0, 1)]
    expected = [gradients(model, model(batch).loss) for batch in batches * 3][:2]
    assert replayed(model)

    first, second = (model(batch).loss for batch in batches)
    model.predict(*mixed(model, family), max_new_tokens=4)
    for loss, own in [(first, expected[0]), (first, expected[0]), (second, expected[1])]:
        close(gradients(model, loss, retain_graph=True), own)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda batch: gradients(model, model(batch).loss), batches * 8)
        close(list(found), expected * 8)

    held = [parameter.data for parameter in model.backbone.parameters()]
    model.cpu().cuda()
    for weight in held:
        weight.zero_()
    for own in (model, copy.deepcopy(model)):
        close([gradients(own, own(batch).loss) for batch in batches * 3], expected * 3)


@needs_gpu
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
    assert replayed(model)
    assert sum(losses[-6:]) < sum(losses[:6])
    model.save_task("mood", tmp_path / "mood.safetensors")
    on_cpu = sp.PromptModel.from_pretrained(folders[family], device="cpu")
    on_cpu.load_task(tmp_path / "mood.safetensors")
    ups = ([row["up"] for row in own.predict_proba(tiny.TEXTS)] for own in (model, on_cpu))
    assert next(ups) == pytest.approx(next(ups), abs=1e-3 if dtype == "float32" else 0.1)
