import pytest
import tiny
import torch
from accelerate.state import AcceleratorState, PartialState
from runs import FLIPPED, ROWS, crash, fit, fresh, interrupt_at, same, tensors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import softprompt as sp
from softprompt.training.outputs import Outputs

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")


@pytest.mark.parametrize("family", ["llama", "t5", "modernbert"])
@pytest.mark.parametrize("method", [sp.PrefixTuning, sp.PromptTuning, sp.PTuning])
def test_every_method_learns_on_every_kind(family, method):
    model = fresh(family, method())
    history = fit(model, validation=ROWS, steps=60, batch_size=12)
    assert history.best["mood"]["accuracy"] == model.evaluate(ROWS, "mood")["accuracy"] >= 0.75


def test_the_best_step_is_kept_and_patience_ends_the_run():
    model, seen = fresh(), []

    def peaks_third(predictions, references):
        seen.append(tensors(model))
        return -abs(len(seen) - 3)

    history = fit(
        model, validation=ROWS, steps=50, metrics=peaks_third, validate_every=2, patience=3
    )
    assert history.best["mood"]["step"] == 4 and len(history.steps) == 10
    torch.testing.assert_close(tensors(model), seen[2], atol=0, rtol=0)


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
    plain = fresh("t5", sp.PrefixTuning(3, init=tiny.task_tokens))
    frugal = fresh("t5", sp.PrefixTuning(3, init=tiny.task_tokens))
    fit(plain, bits=32)
    fit(frugal, bits=32, **options)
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


def test_the_output_is_never_the_data(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,label\na,up\n")
    with pytest.raises(sp.SoftpromptError, match="overwrite"):
        fit(fresh(), validation=str(path), output=path)


def test_a_nan_is_never_best_and_no_metric_hides_another():
    values = iter([float("nan"), float("nan"), 1, 2])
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
    interrupt_at(model, 4, lambda: next(model.prompts.parameters()).data.fill_(torch.nan))
    with pytest.raises(sp.SoftpromptError, match=r"not finite after 3 steps.*last-good"):
        fit(model, output=path)
    assert path.read_bytes() == earlier
    model.load_task(tmp_path / "mood.last-good.safetensors", "spare")
    torch.testing.assert_close(tensors(model), tensors(model, "spare"))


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


def test_training_never_replaces_a_prompt_by_a_worse_one(tmp_path):
    model, path = fresh(), tmp_path / "mood.safetensors"
    fit(model, steps=40, batch_size=12, output=path)
    model.load_task(path, replace=True)
    start = tensors(model)
    history = fit(model, train=FLIPPED, validation=ROWS, validate_every=2, output=path)
    assert history.best["mood"] == history.validations[0] and history.best["mood"]["step"] == 0
    model.load_task(path, "saved")
    for name in ("mood", "saved"):
        torch.testing.assert_close(tensors(model, name), start, atol=0, rtol=0)


def test_a_good_start_does_not_use_up_the_patience():
    values = iter([5, 1, 2, 3, 6])
    options = {"steps": 4, "validate_every": 1, "patience": 2, "metrics": lambda *_: next(values)}
    assert fit(fresh(), validation=ROWS, **options).best["mood"]["step"] == 4


def test_an_fp16_overflow_halves_the_loss_scale_and_takes_the_step_again():
    def gradients_seen(largest_scale):
        model, scales = fresh(), []

        def overflow(gradient):
            scales.append(round(gradient[0].item() * 5))  # Each of 5 rows has a fifth of the scale.
            return gradient * torch.inf if scales[-1] > largest_scale else gradient

        def watch(module, inputs, output):
            output.losses.register_hook(overflow)

        model.register_forward_hook(watch)
        fit(model, steps=3, mixed_precision="fp16")
        return model, scales

    unbroken, scales = gradients_seen(1024)
    assert scales == [1024] * 3
    backed_off, scales = gradients_seen(256)
    assert scales == [1024, 512, 256, 256, 256]
    same(unbroken, backed_off, within=1e-3)
    with pytest.raises(sp.SoftpromptError, match="not finite after 0 steps"):
        gradients_seen(0)


def test_a_lone_process_leaves_accelerate_alone_but_obeys_its_launcher(monkeypatch):
    AcceleratorState._reset_state(reset_partial_state=True)
    asked, launched = fresh(), fresh()
    fit(asked, mixed_precision="bf16", accumulation=2)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2")
    fit(launched)
    same(asked, launched)
    assert not PartialState._shared_state


def test_a_task_too_large_to_save_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def too_large(file):
        raise sp.SoftpromptError("too large")

    monkeypatch.setattr("softprompt.files.prompt_file.PromptFile.check_size", too_large)
    model = fresh()
    interrupt_at(model, 1, crash)
    with pytest.raises(sp.SoftpromptError, match="too large"):
        fit(model, output=tmp_path / "mood.safetensors")


def test_a_closing_slash_names_a_folder_on_windows_too(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.sep", "\\")
        chosen = [Outputs.choose(output, "mood") for output in ("out/", "out\\", "out")]
    assert [outputs.prompts["mood"].name for outputs in chosen] == ["mood.safetensors"] * 2 + [
        "out"
    ]
