"""The weakened start of an untrained prefix. `test_real_models.py` checks its answers."""

import pytest
import tiny
import torch

import softprompt as sp
from softprompt.engine.neutral_prefix import MARGIN, _ignored_key
from softprompt.training import few_shot
from softprompt.training.whitened import STEP_RMS

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")

MOOD = sp.Task("review: {text} it was {mask}", {"up": "good", "down": "bad"})
ROWS = tiny.moods()
MANY_ROWS = ROWS * (256 // len(ROWS) + 1)


@pytest.mark.parametrize("family", ["bert", "t5", "llama", "gpt2"])
def test_an_mlp_begins_at_the_same_neutral_prefix(family):
    model = tiny.model(family)
    model.add_task("plain", MOOD, sp.PrefixTuning(3))
    model.add_task("mlp", MOOD, sp.PrefixTuning(3, mlp=True))
    prefixes = [model.encoder(name)().prefixes for name in ("plain", "mlp")]
    torch.testing.assert_close(*prefixes, atol=1e-5, rtol=1e-4)


def test_an_ignored_key_draws_little_attention_where_a_key_of_zeros_would_draw_most():
    generator = torch.Generator().manual_seed(0)
    queries = 1 + 0.1 * torch.randn(2, 30, 8, generator=generator)  # [heads, tokens, size]
    keys = -1 + 0.1 * torch.randn(2, 30, 8, generator=generator)
    copies = _ignored_key(queries, keys, 16)[:, None].expand(-1, 16, -1)

    def share(prefix_keys):
        weights = (queries @ torch.cat([prefix_keys, keys], 1).mT).softmax(2)
        return weights[..., :16].sum(2).mean().item()

    assert share(torch.zeros_like(copies)) > 0.99
    assert share(copies) == pytest.approx(torch.tensor(-MARGIN).sigmoid().item(), rel=0.2)


@pytest.mark.parametrize(("rows", "is_same"), [(MANY_ROWS, True), (ROWS[:6], False)])
def test_only_many_rows_train_from_the_tokens_own_keys_and_values(rows, is_same):
    model = tiny.model("bert")
    model.add_task("default", MOOD, sp.PrefixTuning(2))
    model.add_task("tokens", MOOD, sp.PrefixTuning(2, init=tiny.task_tokens))
    for name in ("default", "tokens"):
        sp.Trainer(model, name, steps=2, progress=False).fit(rows)
    assert (model.encoder("default")().digest() == model.encoder("tokens")().digest()) == is_same


def test_a_prompt_that_has_learned_keeps_what_it_learned_for_a_larger_run():
    model = tiny.model("bert")
    model.add_task("t", MOOD, sp.PrefixTuning(2))
    sp.Trainer(model, "t", steps=2, bits=32, progress=False).fit(ROWS[:6])
    learned = model.encoder("t")().prefixes["encoder"].detach()
    sp.Trainer(model, "t", steps=1, bits=32, learning_rate=1e-9, progress=False).fit(MANY_ROWS)
    torch.testing.assert_close(model.encoder("t")().prefixes["encoder"], learned)


def test_with_few_rows_a_step_is_in_proportion_to_the_loss(monkeypatch):
    monkeypatch.setattr(few_shot, "MAX_RATE_FACTOR", 100)
    model = tiny.model("bert")
    model.add_task("t", MOOD, sp.PrefixTuning(2))
    trainer = sp.Trainer(model, "t", steps=1, bits=32, learning_rate=0.1, progress=False)
    [step] = trainer.fit(ROWS[:6]).steps
    move = model.encoder("t").sites["encoder"].delta.square().mean().sqrt().item()
    assert move == pytest.approx(0.1 * STEP_RMS * 3 * step["loss"], rel=0.05)


def test_step_0_of_a_large_run_is_the_prompt_that_it_was_given():
    model = tiny.model("bert")
    model.add_task("t", MOOD, sp.PrefixTuning(2))
    untrained_loss = model(model.collate(ROWS)).loss.item()
    history = sp.Trainer(model, "t", steps=1, bits=32, progress=False).fit(MANY_ROWS, ROWS)
    assert history.validations[0]["loss"] == pytest.approx(untrained_loss, rel=1e-4)


def test_a_refused_run_leaves_the_prompt_as_it_was():
    model = tiny.model("bert")
    for name in ("first", "second"):
        model.add_task(name, MOOD, sp.PrefixTuning(2))
    before = model.encoder("first")().digest()
    with pytest.raises(sp.SoftpromptError, match="no rows"):
        sp.Trainer(model, ["first", "second"]).fit({"first": MANY_ROWS, "second": []})
    assert model.encoder("first")().digest() == before


def test_a_weak_prefix_from_a_file_takes_steps_as_long_as_a_full_one(tmp_path):
    model = tiny.model("bert")
    model.add_task("full", MOOD, sp.PrefixTuning(8, init=tiny.task_tokens))
    model.add_task("weak", MOOD, sp.PrefixTuning(8))
    model.save_task("weak", tmp_path / "weak.safetensors")
    model.load_task(tmp_path / "weak.safetensors", "weak", replace=True)
    moves = []
    for name in ("full", "weak"):
        before = model.encoder(name)().prefixes["encoder"].detach().clone()
        sp.Trainer(model, name, steps=1, bits=32, progress=False).fit(MANY_ROWS)
        moves.append(before.dist(model.encoder(name)().prefixes["encoder"]).item())
    assert moves[1] == pytest.approx(moves[0], rel=0.2)
