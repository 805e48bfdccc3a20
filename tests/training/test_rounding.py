"""The prompt that is validated, left in the model and saved is one rounded prompt."""

import copy

import pytest
import tiny
import torch
from runs import FLIPPED, MOOD, ROWS, fit, fresh, same, tensors

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
METHODS = {
    "prefix": lambda: sp.PrefixTuning(3, label_vectors=True),
    "mlp": lambda: sp.PrefixTuning(3, mlp=True, hidden=4),
    "p_tuning": lambda: sp.PTuning(3, hidden=4),
}


def loaded_from(path):
    model = tiny.model("gpt2")
    model.load_task(path)
    return model


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("method", METHODS)
def test_validation_the_model_and_the_file_agree(method, bits, tmp_path):
    model = fresh(encoder=METHODS[method]())
    best = fit(model, validation=ROWS, bits=bits, output=tmp_path / "out").best["mood"]
    loaded = loaded_from(tmp_path / "out")
    same(model, loaded)
    same(model, copy.deepcopy(loaded))
    assert loaded.predict_proba(ROWS) == model.predict_proba(ROWS, "mood")
    assert loaded(loaded.collate(ROWS)).loss.item() == pytest.approx(best["loss"], abs=1e-6)
    for name, tensor in tensors(model).items():
        steps = tensor / tensor.abs().amax(-1, keepdim=True)
        steps *= 127 if bits == 8 or name == "label_vectors" else 7
        torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)


def test_fewer_bits_make_a_smaller_file_and_leave_the_training_alone(tmp_path):
    sizes, losses = {}, []
    for bits in (32, 8, 4):
        model = fresh(encoder=sp.PrefixTuning(40))
        history = fit(model, validation=ROWS, bits=bits, steps=3, output=tmp_path / "out")
        sizes[bits] = (tmp_path / "out").stat().st_size
        losses.append([record["loss"] for record in history.steps])
    assert losses[0] == losses[1] == losses[2]
    num_values = model.prompt_file("mood").num_parameters
    for bits, size in sizes.items():  # The rest is the header, and a scale for every 8 values.
        assert 0 < size - num_values * bits / 8 < 3500
    with pytest.raises(sp.SoftpromptError, match="bits must be 4, 8 or 32"):
        fit(fresh(), bits=16)


def test_a_users_own_loop_goes_on_from_the_rounded_prompt_and_loses_nothing(tmp_path):
    model = fresh()
    fit(model)
    optimizer = torch.optim.SGD(model.encoder("mood").parameters(), lr=0.1)
    model(model.collate(ROWS, "mood")).loss.backward()
    optimizer.step()
    torch.testing.assert_close(
        tensors(model), model.encoder("mood").forward().tensors(), atol=0, rtol=0
    )
    model.save_task("mood", tmp_path / "out")
    same(model, loaded_from(tmp_path / "out"))


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_start_that_stays_best_is_kept_exactly(bits, is_loaded, tmp_path):
    model = fresh()
    fit(model, validation=ROWS, bits=bits, steps=20, output=tmp_path / "start")
    start = loaded_from(tmp_path / "start")
    if is_loaded:
        model = loaded_from(tmp_path / "start")
    history = fit(
        model, train=FLIPPED, validation=ROWS[:9], bits=4, metrics="loss", output=tmp_path / "out"
    )
    assert history.best["mood"]["step"] == 0 and "starting prompt" in history.summary("mood")
    for kept in (model, loaded_from(tmp_path / "out")):
        same(kept, start)
        assert kept.predict_proba(ROWS, "mood") == start.predict_proba(ROWS)


def test_an_untrained_start_that_stays_best_is_rounded_too():
    model, exact = tiny.model("gpt2"), fresh()
    model.add_task("mood", MOOD, sp.PrefixTuning(3))
    history = fit(model, train=FLIPPED, validation=ROWS, metrics="loss")
    assert history.best["mood"]["step"] == 0
    assert len(model.prompt_file("mood").to_bytes()) < len(exact.prompt_file("mood").to_bytes())
