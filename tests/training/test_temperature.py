"""Calibrating a task's probabilities on its validation rows."""

import numpy as np
import pytest
import tiny
from runs import MOOD, ROWS, fit, fresh
from scipy.special import expit

import softprompt as sp
from softprompt.report.confidence import GradedAnswers
from softprompt.training.temperature import fit_temperature

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")


def grader(margins, is_right):
    def grade(temperature):
        probs = expit(margins / temperature)
        return GradedAnswers(probs, is_right, probs)

    return grade


@pytest.mark.parametrize("true_temperature", [0.4, 3.0])
def test_the_true_temperature_is_found(true_temperature):
    rng = np.random.default_rng(0)
    margins = rng.uniform(0, 4, 4000) * true_temperature
    grade = grader(margins, rng.random(4000) < expit(margins / true_temperature))
    temperature = fit_temperature(grade)
    assert temperature == pytest.approx(true_temperature, rel=0.1)
    assert grade(temperature).calibration_error() < 0.02 < grade(1).calibration_error()


@pytest.mark.parametrize("num_rows", [1, 5, 30])
def test_rows_that_are_all_right_do_not_make_it_certain(num_rows):
    grade = grader(np.ones(num_rows), np.ones(num_rows, bool))
    assert grade(fit_temperature(grade)).probs[0] < (num_rows + 1) / (num_rows + 2) + 0.07


def test_the_temperature_is_saved_and_changes_no_prediction(tmp_path):
    model, loaded = fresh(), tiny.model("gpt2")
    noisy = [{**row, "label": "up"} for row in ROWS[:8]] + ROWS
    fit(model, validation=noisy, steps=30, output=tmp_path / "out")
    loaded.load_task(tmp_path / "out")
    assert loaded.bound_task("mood").temperature == model.bound_task("mood").temperature != 1
    calibrated = model.report(noisy, "mood")
    model.bound_task("mood").temperature = 1
    assert model.evaluate(noisy, "mood") == calibrated.metrics


def test_soft_labels_are_left_as_they_were_learned():
    model = fresh()
    soft = [{**row, "label": {"up": 0.6, "down": 0.4}} for row in ROWS]
    fit(model, train=soft, validation=soft)
    assert model.bound_task("mood").temperature == 1


def test_a_threshold_does_not_decide_which_step_is_kept():
    plain, careful = fresh(), fresh()
    careful.add_task("mood", MOOD.replace(threshold=0.99), sp.PrefixTuning(3), replace=True)
    histories = [fit(model, validation=ROWS) for model in (plain, careful)]
    assert histories[0].summary("mood") == histories[1].summary("mood")
    assert plain.predict_proba(ROWS, "mood") == careful.predict_proba(ROWS, "mood")
