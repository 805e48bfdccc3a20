"""A model with a task for every method, and rows to mix them on."""

from functools import cache

import tiny
import torch

import softprompt as sp
from softprompt import engine
from softprompt.engine.stack import Stack

INLINE = "{soft:2} review: {text} {soft} it {soft:1} was"


METHODS = {
    "hard": lambda: None,
    "prompt": lambda: sp.PromptTuning(4),
    "lstm": lambda: sp.PTuning(5, hidden=8),
    "mlp": lambda: sp.PTuning(5, network="mlp", hidden=8),
    "prefix": lambda: sp.PrefixTuning(3, init=tiny.task_tokens),
    "prefix-mlp": lambda: sp.PrefixTuning(2, mlp=True, hidden=8, init=tiny.task_tokens),
}


@cache
def loaded(family):
    """A classifying and a generating task for every method."""
    model = tiny.model(family)
    for method, encoder in METHODS.items():
        mood, echo = tiny.MOOD, tiny.ECHO
        if method == "lstm":
            mood, echo = sp.Task(INLINE, mood.verbalizer), sp.Task(INLINE + " {mask}")
        model.add_task(f"mood/{method}", mood, encoder())
        model.add_task(f"echo/{method}", echo, encoder())
    tiny.jiggle(model)
    return model


def rows_for(family):
    targets = (
        ["yes"] * 5
        if family in tiny.MASKED
        else ["yes", "a red cat", ["no", "no dog"], "a", "one two"]
    )
    labels = ["up", "flat", "down", "up", "down"]
    return [
        {"text": t, "label": g, "target": a}
        for t, g, a in zip(tiny.TEXTS, labels, targets, strict=True)
    ]


def inputs_for(model, rows, names):
    """The engine's form of labelled rows, each of the task that is named beside it."""
    prompts = {name: model.bound_task(name).prompt() for name in names}
    pairs = zip(names, model.collate(rows, names).examples, strict=True)
    return [engine.ModelInput(prompts[name], example) for name, example in pairs]


def mean_loss(runner, rows, **options):
    return engine.losses(rows, engine.scores(runner, rows, **options)).mean()


def record_pass_sizes(monkeypatch):
    """A list that receives the number of tokens that each packed pass really computes."""
    sizes = []
    run = Stack.__call__

    def counted(self, embeddings, *arguments):
        sizes.append(len(embeddings))
        return run(self, embeddings, *arguments)

    monkeypatch.setattr(Stack, "__call__", counted)
    return sizes


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same_gradients(loss, expected, parameters):
    pairs = zip(
        torch.autograd.grad(loss, parameters),
        torch.autograd.grad(expected, parameters),
        strict=True,
    )
    for ours, theirs in pairs:
        assert theirs.abs().max() > 0
        assert (ours - theirs).abs().max() <= 1e-4 * max(theirs.abs().max(), 0.1)
