"""Runs that the release with checkpoint format 1 began, and that every later one must finish.

With that release on the path, this script writes the fixtures: for each run, its checkpoint after
a few steps, and the prompt that the release reached by resuming it.
"""

import shutil
import tempfile
from pathlib import Path

import tiny

import softprompt as sp

FOLDER = Path(__file__).parent / "fixtures" / "checkpoints_1"
MOOD = sp.Task("review: {text} it was", {"up": "good", "down": "bad"})
CHAT = sp.Task("{text}", chat=True, system="answer")
PAIR = sp.Task("{text} [SEP] {target} {mask}", {"up": "good", "down": "bad"})
ROWS = tiny.moods()
INDENTED = [{**row, "target": "  " + row["target"]} for row in ROWS]

# name: (family, task, a function that makes its encoder, training rows, validation rows)
RUNS = {
    "prefix": ("gpt2", MOOD, lambda: sp.PrefixTuning(2, label_vectors=True), ROWS, ROWS),
    "prefix_mlp": ("bert", PAIR, lambda: sp.PrefixTuning(2, mlp=True, hidden=4), ROWS, None),
    "p_tuning": ("t5", MOOD, lambda: sp.PTuning(2, hidden=4), ROWS, ROWS),
    "chat": ("llama", CHAT, lambda: sp.PromptTuning(2), ROWS, ROWS),
    "indented": ("gpt2", tiny.ECHO, lambda: sp.PromptTuning(2), INDENTED, None),
    "start": ("gpt2", None, None, ROWS, ROWS),  # It trains the result of "prefix" further.
}


def model_for(run):
    family, task, make_encoder, _, _ = RUNS[run]
    model = tiny.model(family)
    if task is None:
        model.load_task(FOLDER / "prefix.safetensors", "task")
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


def write_fixtures(scratch):
    for run in RUNS:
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
        write_fixtures(Path(folder))
