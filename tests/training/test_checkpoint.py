"""Stopping a run and resuming it."""

import os
import shutil
import signal
from unittest import mock

import checkpoints
import pytest
import tiny
import torch
from runs import ROWS, crash, fit, fresh, interrupt_at, same, tensors

import softprompt as sp
from softprompt.training import holdout

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")


@pytest.mark.parametrize(
    ("how", "raised"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
        (crash, MemoryError),
    ],
)
def test_a_broken_run_resumes_to_the_same_prompt(how, raised, tmp_path):
    whole, broken, resumed = fresh(), fresh(), fresh()
    data = dict.fromkeys(["mood", "echo"], ROWS)
    options = {"tasks": list(data), "train": data, "validation": data, "validate_every": 3}
    expected = fit(whole, **options)
    options |= {"output": tmp_path, "checkpoint_seconds": 0 if how is crash else 999}
    interrupt_at(broken, 6, how)
    with pytest.raises(raised):
        fit(broken, **options)
    for change, named in (
        ({"steps": 9}, "the steps"),
        ({"train": data | {"echo": ROWS[1:]}}, "training data of 'echo'"),
    ):
        with pytest.raises(sp.SoftpromptError, match=f"unfinished run.*{named}"):
            fit(fresh(), **options | change)
    with pytest.raises(sp.SoftpromptError, match="the start of 'mood'"):
        fit(fresh(encoder=sp.PrefixTuning(3, init=sp.init.text("red"))), **options)
    interrupt_at(resumed, 4, crash)  # It would get there only by starting again.
    history = fit(resumed, **options)
    same(whole, resumed)
    same(whole, resumed, "echo")
    assert [r["loss"] for r in history.steps] == [r["loss"] for r in expected.steps]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "echo.safetensors",
        "mood.safetensors",
    ]


def test_a_run_is_not_resumed_from_another_saved_prompt(tmp_path):
    model = fresh()
    for name in ("first", "second"):
        fit(model, steps=1, learning_rate=1e-4, bits=32, output=tmp_path / name)
    model.load_task(tmp_path / "first", replace=True)
    interrupt_at(model, 2, crash)
    with pytest.raises(MemoryError):
        fit(model, output=tmp_path / "out", checkpoint_seconds=0)
    other = fresh()
    other.load_task(tmp_path / "second", replace=True)
    with pytest.raises(sp.SoftpromptError, match="starting prompt"):
        fit(other, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_the_last_validation_is_not_lost(number, raised, tmp_path):
    whole, resumed, calls = fresh(), fresh(), []

    def metric(*_):
        calls.append(None)
        if len(calls) == 4:  # The second validation of the second run.
            os.kill(os.getpid(), number)
        return len(calls)

    options = {"validation": ROWS, "metrics": metric, "validate_every": 8}
    fit(whole, **options)
    with pytest.raises(raised):
        fit(fresh(), output=tmp_path / "out", **options)
    interrupt_at(resumed, 1, crash)
    fit(resumed, output=tmp_path / "out", **options)
    same(whole, resumed)


@pytest.mark.parametrize("run", checkpoints.RUNS)
def test_a_checkpoint_of_format_1_resumes_to_the_prompt_that_its_release_reached(run, tmp_path):
    output = tmp_path / "out.safetensors"
    shutil.copy(checkpoints.FOLDER / f"{run}.checkpoint.safetensors", f"{output}.checkpoint")
    model = checkpoints.model_for(run)
    task = model.tasks["task"]
    with pytest.raises(sp.SoftpromptError, match=r"differs from this one in: seed \(it was 0\)\."):
        checkpoints.fit(run, model, output, seed=1)
    assert model.tasks["task"] == task

    # It is stopped once more, and so passes through format 2 as well.
    checkpoints.crash_in_step(model, 2)
    with pytest.raises(MemoryError):
        checkpoints.fit(run, model, output, checkpoint_seconds=0)
    model = checkpoints.model_for(run)
    checkpoints.crash_in_step(model, 3)
    checkpoints.fit(run, model, output)

    model.load_task(output, "resumed")
    model.load_task(checkpoints.FOLDER / f"{run}.safetensors", "released")
    assert model.tasks["resumed"] == model.tasks["released"]
    expected = tensors(model, "released")
    torch.testing.assert_close(tensors(model, "resumed"), expected, atol=1e-4, rtol=0)


def test_a_checkpoint_of_format_1_resumes_with_no_rows_held_out(tmp_path):
    output = tmp_path / "out.safetensors"
    rows = checkpoints.INDENTED
    shutil.copy(checkpoints.FOLDER / "indented.checkpoint.safetensors", f"{output}.checkpoint")
    with mock.patch.object(holdout, "MIN_AUTO_ROWS", 2):
        history = fit(checkpoints.model_for("indented"), "task", rows, "auto", output=output)
    assert len(history.steps) == 8 and not history.validations


def test_a_distillation_of_format_1_resumes_to_the_prompt_that_its_release_reached(tmp_path):
    output = tmp_path / "out.safetensors"
    shutil.copy(checkpoints.FOLDER / "distilled.checkpoint.safetensors", f"{output}.checkpoint")
    model = tiny.model("gpt2")
    model.add_task("long", tiny.MOOD.replace(demonstrations=tiny.moods(2)))
    options = {"steps": 6, "batch_size": 3, "output": output, "progress": False}
    sp.recipes.distil(model, "long", "short", tiny.TEXTS, **options)

    model.load_task(checkpoints.FOLDER / "distilled.safetensors", "released")
    expected = tensors(model, "released")
    torch.testing.assert_close(tensors(model, "short"), expected, atol=1e-4, rtol=0)


def test_a_chat_run_resumes_on_a_later_day(tmp_path):
    def chat_model(day):
        model = tiny.model("llama")
        model.add_task("chat", sp.Task("{text}", chat=True, chat_date=day), sp.PromptTuning(2))
        return model

    first, later = chat_model("2026-01-01"), chat_model("2026-01-02")
    interrupt_at(first, 3, crash)
    with pytest.raises(MemoryError):
        fit(first, "chat", output=tmp_path / "out", checkpoint_seconds=0)
    interrupt_at(later, 7, crash)
    fit(later, "chat", output=tmp_path / "out")
    assert later.tasks["chat"].chat_date == "2026-01-01"


def test_a_damaged_checkpoint_is_named_and_left_alone(tmp_path):
    (tmp_path / "out.checkpoint").write_bytes(b"half of a file")
    with pytest.raises(sp.SoftpromptError, match=r"Can't resume from .*out.checkpoint"):
        fit(fresh(), output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out.checkpoint"]
