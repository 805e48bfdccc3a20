"""The speed benchmark at a toy size, and the time limit of `make gpu`."""

import importlib
import json
from pathlib import Path

import pytest

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")


@pytest.fixture
def load_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_training_cell_reports_the_trainers_steps(load_script, tmp_path, monkeypatch, capsys):
    fit = sp.Trainer.fit

    def fit_in_a_known_time(trainer, rows):
        history = fit(trainer, rows)
        history.steps[-1]["seconds"] = 7.0
        return history

    monkeypatch.setattr(sp.Trainer, "fit", fit_in_a_known_time)
    load_script("gpu").write_made_up_data(tmp_path)
    speed = load_script("speed")
    monkeypatch.setattr(speed.gauges, "best_rate", lambda *_: 1e9)
    monkeypatch.setattr(speed, "draw_chart", lambda *_: None)
    options = ["--data", str(tmp_path), "--grid", "toy", "--cells", "train, gpt2-toy"]
    options += ["--seconds", "0", "--rounds", "1", "--output", str(tmp_path / "speed.json")]
    speed.main(options)
    [result] = json.loads((tmp_path / "speed.json").read_text())
    assert result["ours"] == [7.0]
    assert len(result["peft"]) == 1

    (tmp_path / "old.json").write_text(json.dumps([{**result, "ours": [14.0]}]))
    speed.main([*options, "--ours-only", "--baseline", str(tmp_path / "old.json")])
    assert "| train, gpt2-toy | 7,000 | 14,000 | 2.00 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("pass", 60, "passed"),
        ("raise SystemExit(1)", 60, "failed"),
        ("import time; time.sleep(600)", 0.1, "ran out of time"),
    ],
)
def test_a_stage_of_make_gpu_ends_with_its_outcome(code, seconds, outcome, load_script, tmp_path):
    stage = load_script("gpu").run_stage("stage", ["-c", code], seconds, tmp_path)
    assert stage.outcome == outcome
