"""Runs that the release with checkpoint format 1 began, and that every later one must finish.

With that release on the path, this script writes the fixtures of the runs that it is given, or
of all: each one's checkpoint after a few steps, and the prompt that the release reached from it.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import tiny
import torch

import softprompt as sp

FOLDER = Path(__file__).parent / "fixtures" / "checkpoints_1"
MOOD = sp.Task("review: {text} it was", {"up": "good", "down": "bad"})
CHAT = sp.Task("{text}", chat=True, system="answer")
PAIR = sp.Task("{text} [SEP] {target} {mask}", {"up": "good", "down": "bad"})
ROWS = tiny.moods()
INDENTED = [{**row, "target": "  " + row["target"]} for row in ROWS]


class SortedStream(torch.utils.data.IterableDataset):
    """More rows of one label than are shuffled at a time, and then some of the other."""

    def __iter__(self):
        ups = [row for row in ROWS if row["label"] == "up"]
        downs = [row for row in ROWS if row["label"] == "down"]
        return iter(ups * (4096 // len(ups) + 1) + downs)


# name: (family, task, a function that makes its encoder, training rows, validation rows)
RUNS = {
    "prefix": ("gpt2", MOOD, lambda: sp.PrefixTuning(2, label_vectors=True), ROWS, ROWS),
    "prefix_mlp": ("bert", PAIR, lambda: sp.PrefixTuning(2, mlp=True, hidden=4), ROWS, None),
    "p_tuning": ("t5", MOOD, lambda: sp.PTuning(2, hidden=4), ROWS, ROWS),
    "chat": ("llama", CHAT, lambda: sp.PromptTuning(2), ROWS, ROWS),
    "indented": ("gpt2", tiny.ECHO, lambda: sp.PromptTuning(2), INDENTED, None),
    "start": ("gpt2", None, None, ROWS, ROWS),  # It trains the result of "prefix" further.
    "transfer": ("gpt2", MOOD, None, ROWS, None),  # It starts from that too, as a new task.
    "sorted_stream": ("gpt2", MOOD, lambda: sp.PromptTuning(2), SortedStream(), None),
}


def model_for(run):
    family, task, make_encoder, _, _ = RUNS[run]
    model = tiny.model(family)
    if task is None:
        model.load_task(FOLDER / "prefix.safetensors", "task")
    elif make_encoder is None:
        model.add_task("task", task, sp.recipes.start_from(model, FOLDER / "prefix.safetensors"))
    else:
        model.add_task("task", task, make_encoder())
    return model


def fit(run, model, output, **options):
    *_, train, validation = RUNS[run]
    options = {"steps": 8, "batch_size": 5, "validate_every": 2, "progress": False, **options}
    return sp.Trainer(model, "task", output=output, **options).fit(train, validation)


def crash_in_step(model, step):
    calls = []

    def count(*_):
        calls.append(None)
        if len(calls) == step:
            raise MemoryError

    model.register_forward_pre_hook(count)


def write_fixtures(scratch, runs):
    for run in runs:
        output = scratch / f"{run}.safetensors"
        model = model_for(run)
        crash_in_step(model, 6)
        try:
            fit(run, model, output, checkpoint_seconds=0)
        except MemoryError:
            shutil.copy(f"{output}.checkpoint", FOLDER / f"{run}.checkpoint.safetensors")
        fit(run, model_for(run), output)
        shutil.copy(output, FOLDER)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_fixtures(Path(folder), sys.argv[1:] or RUNS)
