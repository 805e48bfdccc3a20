"""What the papers' scripts share: the benchmarks' data, and LM-BFF's protocol."""

import sys
from pathlib import Path

import softprompt as sp
from softprompt.recipes.few_shot_splits import SEEDS

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]

from common import task_for  # noqa: E402
from data import command, read  # noqa: E402

__all__ = ["REVIEW", "command", "few_shot_protocol", "read", "task_for"]

REVIEW = sp.Task("{text} It was {mask}.", {"negative": "terrible", "positive": "great"})


def few_shot_protocol(folder, learn, rows, splits):
    """Score the model that `learn(train, validation)` gives on each of LM-BFF's SST-2 splits."""
    test = read(folder, "sst2", "validation", rows)

    def score(train, validation):
        accuracy = 100 * learn(train, validation).evaluate(test)["accuracy"]
        print(f"{accuracy:.1f}", flush=True)
        return accuracy

    folders = [f"lmbff_sst2/16-{seed}" for seed in SEEDS[:splits]]
    given = ([read(folder, name, part) for part in ("train", "validation")] for name in folders)
    mean, deviation, _ = sp.recipes.across(given, score)
    print(f"mean {mean:.1f}, standard deviation {deviation:.1f}")
