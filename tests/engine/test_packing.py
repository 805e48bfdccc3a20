"""What the packed forward pass computes only once."""

import math

import pytest
import tiny
import torch
from mixed import record_pass_sizes

import softprompt as sp
from softprompt.engine import tiles
from softprompt.engine.forest import ROOT, Forest


@pytest.fixture
def pass_sizes(monkeypatch):
    return record_pass_sizes(monkeypatch)


def test_shared_tokens_are_computed_once_and_a_loaded_prompt_only_once(tmp_path, pass_sizes):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", ["good", "bad"]), sp.PromptTuning(30))
    model.save_task("t", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "loaded")
    pass_sizes.clear()
    answers = [
        model.predict_proba([" the cat", " the dog sat"], n) for n in ("t", "t", "loaded", "loaded")
    ]
    assert pass_sizes == [34, 34, 34, 4]
    assert answers[3] == [pytest.approx(row, abs=1e-5) for row in answers[0]]


def test_a_changed_prompt_or_dtype_is_never_answered_from_the_cache():
    model = tiny.model("gpt2")
    model.add_task("t", tiny.MOOD, sp.PromptTuning(3))
    model.requires_grad_(False)
    first = model.predict_proba(["a"])
    tiny.jiggle(model)
    second = model.predict_proba(["a"])
    assert second != [pytest.approx(first[0], abs=1e-4)]
    model.backbone.bfloat16()
    assert model.predict_proba(["a"]) == [pytest.approx(second[0], abs=0.05)]


def test_attention_grows_linearly_with_the_rows():
    def pairs(rows):
        forest = Forest(causal=True)
        for row in range(rows):
            forest.add_tokens(ROOT, [0] * 100 + [row + 1] * (5 + row % 30))
        ranges = forest.pack().key_ranges
        return sum(
            group.visible.numel()
            for group in tiles.tile(ranges, ranges.positions, torch.device("cpu")).groups
        )

    assert pairs(2400) < 11 * pairs(240)


def test_hundreds_of_labels_that_begin_alike():
    model, words = tiny.model("gpt2"), tiny.WORDS.split()[:17]
    labels = words + [f"{a} {b}" for a in words for b in words]
    model.add_task("t", sp.Task("{text}", labels))
    for row in model.predict_proba(tiny.TEXTS):
        assert list(row) == labels and math.isclose(sum(row.values()), 1) and min(row.values()) > 0
