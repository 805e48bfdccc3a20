"""The methods, their starts, and a user's own."""

from functools import partial

import pytest
import tiny
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import softprompt as sp


class LowRank(sp.PromptEncoder):
    def build(self, setting):
        self.left = torch.nn.Parameter(torch.randn(self.length, 2))
        self.right = torch.nn.Parameter(torch.randn(2, setting.width))
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self):
        return sp.Prompt(embeddings=self.dropout(self.left @ self.right))


@pytest.mark.parametrize(
    "init",
    [sp.init.task, sp.init.labels, sp.init.vocabulary, sp.init.noise, sp.init.text("red cat")],
)
def test_every_start_is_seeded_and_of_the_embeddings_scale(init):
    model = tiny.model("gemma")
    state = torch.get_rng_state()
    for name in "ab":
        model.add_task(name, tiny.MOOD, sp.PromptTuning(6, init=init))
    first, second = (model.encoder(name)().embeddings for name in "ab")
    real = model.backbone.get_input_embeddings()(torch.arange(300))
    assert torch.equal(first, second) and 0.5 < first.std() / real.std() < 1.5
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "encoder", [sp.PromptTuning, sp.PTuning, sp.PrefixTuning, partial(sp.PrefixTuning, mlp=True)]
)
def test_a_prompt_started_from_text_acts_as_that_text(encoder):
    model = tiny.model("qwen3")
    model.add_task(
        "soft", sp.Task("{text}", ["good", "bad"]), encoder(3, init=sp.init.text("the red cat"))
    )
    model.add_task("hard", sp.Task(" the red cat{text}", ["good", "bad"]))
    soft, hard = model.predict_proba([" sat"] * 2, ["soft", "hard"])
    assert soft == pytest.approx(hard, abs=1e-5)


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_users_method_trains_in_a_users_loop_and_saves(family, tmp_path):
    model = tiny.model(family)
    model.add_task("t", tiny.ECHO, LowRank(4))
    loader = DataLoader(tiny.moods(), batch_size=24, collate_fn=partial(model.collate, task="t"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for _ in range(20):
        for batch in loader:
            losses.append(model(batch).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[0]
    model.save_task("t", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "again")
    assert model.predict(tiny.TEXTS, "again") == model.predict(tiny.TEXTS, "t")
