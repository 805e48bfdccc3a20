"""Fit the temperature that makes a task's probabilities match how often it is right."""

import math
from collections.abc import Callable

import numpy as np

from softprompt.report.confidence import GradedAnswers

TEMPERATURE_RANGE = (0.1, 10.0)
PRIOR_STD = 0.5
"""The spread of the log-temperature that is expected before any row is seen."""
MAX_ROWS = 2000
"""More rows would take longer, and hardly change one number."""
_EPSILON = 1e-12


def fit_temperature(grade: Callable[[float], GradedAnswers | None]) -> float:
    """Return the likeliest temperature, or 1 if the kind of answer has no confidence.

    Args:
        grade: Gives the validation rows' answers, with their probabilities at a temperature.
    """
    from scipy.optimize import minimize_scalar

    graded = grade(1.0)
    if graded is None:
        return 1.0
    # Platt's targets: n right answers out of n show a chance of (n + 1) / (n + 2), and not of 1.
    # Otherwise rows that are all classified right would drive the temperature to zero.
    num_right, num_wrong = graded.is_right.sum(), (~graded.is_right).sum()
    targets = np.where(graded.is_right, (num_right + 1) / (num_right + 2), 0.0)  # [answers]
    targets += np.where(graded.is_right, 0.0, 1 / (num_wrong + 2))

    def loss(log_temperature: float) -> float:
        rescored = grade(math.exp(log_temperature))
        assert rescored is not None
        probs = rescored.probs.clip(_EPSILON, 1 - _EPSILON)  # [answers]
        log_likelihood = targets @ np.log(probs) + (1 - targets) @ np.log1p(-probs)
        return float(-log_likelihood + (log_temperature / PRIOR_STD) ** 2 / 2)

    bounds = np.log(TEMPERATURE_RANGE)
    best = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01})
    return round(math.exp(best.x), 3)
