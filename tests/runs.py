"""Short training runs on tiny models."""

import tiny
import torch

import softprompt as sp

MOOD = sp.Task("{text}", {"up": "yes", "down": "no"})
ROWS = tiny.moods()
FLIPPED = [{**row, "label": "up" if row["label"] == "down" else "down"} for row in ROWS]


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


def interrupt_at(model, call, how):
    """Act at the start of the given forward pass."""
    calls = []

    def count(*_):
        calls.append(None)
        if len(calls) == call:
            how()

    model.register_forward_pre_hook(count)


def crash():
    raise MemoryError
