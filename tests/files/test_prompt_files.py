import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from saved import header_of

import softprompt as sp
from softprompt.files.prompt_file import PromptFile


@pytest.fixture
def saved(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD, sp.PromptTuning(4))
    model.save_task("mood", tmp_path / "mood.safetensors")
    return model, tmp_path / "mood.safetensors"


@pytest.mark.parametrize("family", tiny.KINDS)
@pytest.mark.parametrize(
    "encoder",
    [
        lambda: None,
        lambda: sp.PTuning(4, hidden=8),
        lambda: sp.PrefixTuning(3, mlp=True, hidden=8),
        lambda: sp.PrefixTuning(3, label_vectors=True),
    ],
)
def test_a_reloaded_prompt_equals_the_trained_one(family, encoder, tmp_path):
    model, fresh, path = tiny.model(family), tiny.model(family), tmp_path / "x.safetensors"
    task = sp.Task(
        "{text}",
        {0: "bad", "up": ["good", "very good"]},
        "y",
        generation={"stop_strings": ("a",)},
        max_length=50,
    )
    model.add_task("mood", task, encoder())
    tiny.jiggle(model)
    model.save_task("mood", path)
    assert fresh.load_task(path) == "mood" and fresh.tasks == {"mood": task}
    assert fresh.predict_proba(tiny.TEXTS) == model.predict_proba(tiny.TEXTS)
    assert not any(parameter.requires_grad for parameter in fresh.parameters())
    assert load_file(path).keys() == model.bound_task("mood").prompt().tensors().keys()
    with pytest.raises(sp.SoftpromptError, match="replace=True"):
        fresh.load_task(path)


def test_label_vectors_are_never_matched_to_other_labels(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", ["yes", "no"]), sp.PrefixTuning(2, label_vectors=True))
    model.save_task("t", tmp_path / "t")
    with pytest.raises(sp.SoftpromptError, match="in that order"):
        model.load_task(tmp_path / "t", "swapped", sp.Task("{text}", ["no", "yes"]))


def test_the_first_format_version_still_opens():
    model = tiny.model("gpt2")
    # Random weights may differ between releases of torch, so the fixture's are a formula.
    for number, (_, weight) in enumerate(sorted(model.backbone.named_parameters())):
        weight.copy_(torch.arange(weight.numel()).add(number).sin().view_as(weight) / 4)
    name = model.load_task(Path(__file__).parents[1] / "fixtures" / "version-1.safetensors")
    assert model.tasks[name] == tiny.MOOD.replace(rendering_version=1)
    assert model.encoder(name)().prefixes["decoder"].shape == (2, 2, 2, 4, 8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_same_backbone_is_accepted_in_another_dtype_and_folder(saved, folders, dtype):
    model, path = saved
    narrow = sp.PromptModel.from_pretrained(folders["gpt2"], dtype=dtype)
    narrow.load_task(path)
    assert narrow.predict_proba(["a cat"]) == [
        pytest.approx(model.predict_proba(["a cat"])[0], abs=0.05)
    ]
    narrow.save_task("mood", path)
    assert model.load_task(path, "back") == "back"


def test_another_backbone_of_the_same_shape_is_refused(saved):
    tuned = tiny.model("gpt2")
    tuned.backbone.transformer.h[1].attn.c_proj.weight.mul_(1.02)
    for other in (tiny.model("gpt2", seed=1), tuned, tiny.model("llama")):
        with pytest.raises(sp.SoftpromptError, match=r"was made for .*gpt2.*other weights"):
            other.load_task(saved[1])


def rewrite(path, tensors=None, **changes):
    header = header_of(path)
    tensors = tensors or {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"softprompt": json.dumps(header | changes)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.unlink(), "no such file"),
        (lambda p: p.write_bytes(b""), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "damaged"),
        (lambda p: torch.save({}, p), "damaged"),
        (lambda p: save_file({"w": torch.ones(1)}, p), "not one that save_task wrote"),
        (lambda p: rewrite(p, version=3), "Upgrade"),
        (lambda p: rewrite(p, placement={}), "placement"),
        (lambda p: rewrite(p, placement={"position_offset": 0, "later": True}), "Upgrade"),
        (lambda p: rewrite(p, task=[]), "damaged"),
        (lambda p: rewrite(p, method=None), "damaged"),
        (lambda p: rewrite(p, backbone={"name": 1}), "damaged"),
        (lambda p: rewrite(p, {"embeddings": torch.full((4, 32), torch.nan)}), "NaN"),
        (lambda p: rewrite(p, {"embeddings": torch.ones(4, 31)}), "shape"),
        (lambda p: rewrite(p, {"embeddings": torch.ones(4)}), "dimensions"),
        (lambda p: rewrite(p, {"extra": torch.ones(4, 32)}), "no prompt has"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(saved, damage, message):
    model, path = saved
    damage(path)
    with pytest.raises(sp.SoftpromptError, match=message) as caught:
        model.load_task(path, "other")
    assert path.name in str(caught.value) and list(model.tasks) == ["mood"]


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()
    tiny.jiggle(model)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(sp.SoftpromptError, match="No space"):
        patch.setattr(os, "fsync", full)
        model.save_task("mood", path)
    next(model.prompts.parameters()).data[0, 0] = torch.nan
    with pytest.raises(sp.SoftpromptError, match="NaN"):
        model.save_task("mood", path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_text_outside_ascii_takes_only_its_utf_8_bytes(saved):
    model, path = saved
    demonstrations = [{"text": "д" * 10**4, "label": "up"}] * 10
    file = replace(
        model.prompt_file("mood"),
        name="caf\udce9",  # As Python reads a file's name that isn't UTF-8.
        task=tiny.MOOD.replace(demonstrations=demonstrations),
    )
    file.write(path)
    assert path.stat().st_size < 2.1 * 10**5
    loaded = PromptFile.read(path)
    assert (loaded.name, loaded.task) == (file.name, file.task)
