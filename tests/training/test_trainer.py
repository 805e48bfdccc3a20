import os
import signal

import datasets
import pytest
import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import softprompt as sp
from softprompt.training import sampler

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
MOOD = sp.Task("{text}", {"up": "yes", "down": "no"})
ROWS = tiny.moods()


def fresh(family="gpt2", encoder=None):
    model = tiny.model(family)
    model.add_task("mood", MOOD, encoder or sp.PrefixTuning(3))
    model.add_task("echo", tiny.ECHO, sp.PTuning(3, hidden=8))
    return model


def fit(model, tasks="mood", train=ROWS, validation=None, **options):
    options = {"steps": 8, "batch_size": 5, "progress": False, **options}
    return sp.Trainer(model, tasks, **options).fit(train, validation)


def tensors(model, name="mood"):
    with torch.no_grad():
        return model.bound_task(name).prompt().tensors()


def same(first, second, name="mood", within=0.0):
    torch.testing.assert_close(tensors(first, name), tensors(second, name), atol=within, rtol=0)


@pytest.mark.parametrize("family", ["llama", "t5", "modernbert"])
@pytest.mark.parametrize("method", [sp.PrefixTuning, sp.PromptTuning, sp.PTuning])
def test_every_method_learns_on_every_kind(family, method):
    model = fresh(family, method())
    history = fit(model, validation=ROWS, steps=60, batch_size=12)
    assert history.best["mood"]["accuracy"] == model.evaluate(ROWS, "mood")["accuracy"] >= 0.75


def test_the_best_step_is_kept_and_patience_ends_the_run():
    model, seen = fresh(), []

    def peaks_second(predictions, references):
        seen.append(tensors(model))
        return -abs(len(seen) - 2)

    history = fit(
        model, validation=ROWS, steps=50, metrics=peaks_second, validate_every=2, patience=3
    )
    assert history.best["mood"]["step"] == 4 and len(history.steps) == 10
    torch.testing.assert_close(tensors(model), seen[1], atol=0, rtol=0)


def test_tasks_trained_together_learn_what_they_would_apart(tmp_path):
    together, apart = fresh(), fresh()
    data = {"mood": ROWS, "echo": ROWS[:7]}
    history = fit(
        together, list(data), data, data, output=tmp_path, metrics={"echo": "exact_match"}
    )
    for name in data:
        fit(apart, name, data[name], data[name], metrics="exact_match" if name == "echo" else None)
        apart.load_task(tmp_path / f"{name}.safetensors", "saved", replace=True)
        same(together, apart, name, within=1e-4)
        torch.testing.assert_close(tensors(apart, "saved"), tensors(together, name))
    assert history.best.keys() == data.keys()


@pytest.mark.parametrize("options", [{"accumulation": 3}, {"gradient_checkpointing": True}])
def test_saving_memory_changes_nothing(options):
    plain, frugal = fresh("t5"), fresh("t5")
    fit(plain)
    fit(frugal, **options)
    same(plain, frugal, within=1e-4)


@pytest.mark.parametrize("family", tiny.KINDS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_the_prompt_in_fp32(family, precision):
    model = fresh(family)
    losses = [
        [r["loss"] for r in fit(m, mixed_precision=p).steps]
        for m, p in ((fresh(family), "no"), (model, precision))
    ]
    assert losses[1] == pytest.approx(losses[0], abs=0.05) and losses[1] != losses[0]
    assert {p.dtype for p in model.prompts.parameters()} == {torch.float32}


def interrupt_at(model, call, how):
    """Act at the start of the given forward pass."""
    calls = []
    model.register_forward_pre_hook(
        lambda *_: calls.append(0) or (how() if len(calls) == call else None)
    )


def crash():
    raise MemoryError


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
        fit(model, steps=1, learning_rate=1e-4, output=tmp_path / name)
    model.load_task(tmp_path / "first", replace=True)
    interrupt_at(model, 2, crash)
    with pytest.raises(MemoryError):
        fit(model, output=tmp_path / "out", checkpoint_seconds=0)
    other = fresh()
    other.load_task(tmp_path / "second", replace=True)
    with pytest.raises(sp.SoftpromptError, match="starting prompt"):
        fit(other, output=tmp_path / "out")


def test_the_output_is_never_the_data(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,label\na,up\n")
    with pytest.raises(sp.SoftpromptError, match="overwrite"):
        fit(fresh(), validation=str(path), output=path)


def test_a_nan_is_never_best_and_no_metric_hides_another():
    values = iter([float("nan"), 1, 2])
    metrics = [lambda *_: next(values), lambda *_: 0, lambda *_: {"step": 77}]
    best = fit(fresh(), validation=ROWS, steps=3, validate_every=1, metrics=metrics).best["mood"]
    assert (best["step"], best["<lambda>"], best["<lambda>_"], best["step_"]) == (3, 2, 0, 77)


def test_a_saved_prompt_trains_further(tmp_path):
    model, path = fresh(), tmp_path / "mood.safetensors"
    first = fit(model, output=path, batch_size=24)
    model.load_task(path, replace=True)
    before = model.predict_proba(ROWS, "mood")
    second = fit(model, batch_size=24)
    assert second.steps[-1]["loss"] < second.steps[0]["loss"] < first.steps[-1]["loss"]
    assert model.predict_proba(ROWS, "mood") != before


def test_a_non_finite_loss_stops_the_run_and_loses_nothing(tmp_path):
    model, path = fresh(), tmp_path / "mood.safetensors"
    model.save_task("mood", path)
    earlier = path.read_bytes()
    interrupt_at(
        model, 4, lambda: next(model.prompts.parameters()).data.fill_(torch.nan) is None or None
    )
    with pytest.raises(sp.SoftpromptError, match=r"not finite after 3 steps.*last-good"):
        fit(model, output=path)
    assert path.read_bytes() == earlier
    model.load_task(tmp_path / "mood.last-good.safetensors", "spare")
    torch.testing.assert_close(tensors(model), tensors(model, "spare"))


def test_a_stream_is_read_a_window_at_a_time(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 10)
    read = []

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                read.append(0)
                yield ROWS[len(read) % 24]

    assert len(fit(fresh(), train=Endless()).steps) == 8 and len(read) <= 50
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    assert len(fit(fresh(), train=stream, steps=12).steps) == 12


@pytest.mark.parametrize("validation", [ROWS, None])
def test_a_run_that_predicts_one_class_says_so(validation):
    rows = [{**row, "text": "the same"} for row in ROWS]
    with pytest.warns(sp.SoftpromptWarning, match="for every row"):
        fit(fresh(), train=rows, validation=validation and rows)


def test_progress_history_and_trackers(tmp_path, capsys):
    history = fit(
        fresh(), validation=ROWS, progress=True, log_with="tensorboard", log_dir=str(tmp_path)
    )
    shown = capsys.readouterr()
    assert "rows/s" in shown.err and "validation accuracy" in shown.err and not shown.out
    logged = (
        EventAccumulator(str(*tmp_path.glob("*/softprompt"))).Reload().Scalars("mood/train/loss")
    )
    assert [event.value for event in logged] == pytest.approx([r["loss"] for r in history.steps])
    assert len(history.plot(tmp_path / "run.png").axes) == 3 and (tmp_path / "run.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": [*ROWS, {"text": "a", "label": "sideways"}]}, "Row 25: .*'sideways'"),
        ({"validation": [{"text": "a"}]}, "Row 1: expected the column 'label'"),
        ({"train": []}, "no rows"),
        ({"output": "/dev/null/x.safetensors"}, "Can't write"),
        ({"tasks": ["mood", "echo"]}, "as {name: data}"),
        ({"tasks": ["mood", "echo"], "train": {"mood": ROWS}}, "no training data for 'echo'"),
        ({"metrics": {"mod": "f1"}}, "metrics names 'mod'"),
        ({"checkpoint_seconds": None}, "must be a number"),
        ({"steps": 0}, "steps must be"),
        ({"learning_rate": -1}, "learning_rate"),
    ],
)
def test_mistakes_are_found_before_the_first_step(options, message):
    model = fresh()
    interrupt_at(model, 1, crash)
    with pytest.raises(sp.SoftpromptError, match=message):
        fit(model, **options)
