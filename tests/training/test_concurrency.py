"""Runs that overlap each other, or other work on their model."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from runs import MOOD, ROWS, fit, fresh, interrupt_at, same

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")


def test_trainers_in_two_threads_each_learn_what_they_would_alone():
    alone, shared = fresh(), fresh()
    options = {
        "mood": {"accumulation": 5},
        "echo": {"accumulation": 5, "gradient_checkpointing": True},
    }
    for name in options:
        fit(alone, name, **options[name])

    # The second is a pass behind, so that each starts steps while the other has half a gradient.
    barrier, first_pass_done = threading.Barrier(2), threading.Event()

    def keep_in_step(*_):
        if not first_pass_done.is_set():
            first_pass_done.set()
        elif not barrier.broken:
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(60)

    def train(name):
        try:
            fit(shared, name, **options[name])
        finally:
            barrier.abort()

    shared.register_forward_pre_hook(keep_in_step)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, options))
    for name in options:
        same(alone, shared, name)


def test_a_task_has_one_trainer_at_a_time():
    alone, model = fresh(), fresh()
    fit(alone)

    def train_again():
        with pytest.raises(sp.SoftpromptError, match="Another Trainer is training 'mood'"):
            fit(model, ["echo", "mood"], {"echo": ROWS, "mood": ROWS})

    interrupt_at(model, 3, train_again)
    fit(model)
    same(alone, model)
    assert len(fit(model, "echo").steps) == 8  # The refused run holds on to nothing.


@pytest.mark.parametrize("tasks", ["mood", ["mood"], ["echo"]])
def test_two_runs_cannot_write_one_output(tasks, tmp_path):
    model = fresh()
    output = tmp_path / "mood.safetensors" if tasks == "mood" else tmp_path

    def second_run():
        with pytest.raises(sp.SoftpromptError, match="Another run is writing"):
            fit(fresh(), tasks, output=output)

    interrupt_at(model, 2, second_run)
    fit(model, ["mood"], output=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mood.safetensors"]


@pytest.mark.parametrize("step", [3, 8])
def test_replacing_a_task_stops_its_run_and_loses_nothing(step, tmp_path):
    whole, model, resumed = fresh(), fresh(), fresh()
    fit(whole)
    interrupt_at(
        model, step, lambda: model.add_task("mood", MOOD, sp.PrefixTuning(3), replace=True)
    )
    with pytest.raises(sp.SoftpromptError, match="'mood' was replaced or removed"):
        fit(model, output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out.checkpoint"]
    fit(resumed, output=tmp_path / "out")
    same(whole, resumed)


def test_other_tasks_may_come_and_go_and_keep_their_mode():
    alone, model = fresh(), fresh().eval()
    fit(alone)
    modes = []
    interrupt_at(model, 2, lambda: modes.extend(model.encoder(n).training for n in model.tasks))
    interrupt_at(model, 3, lambda: model.remove_task("echo"))
    interrupt_at(model, 4, lambda: model.add_task("hard", MOOD))
    fit(model)
    same(alone, model)
    assert modes == [True, False] and not model.encoder("mood").training
