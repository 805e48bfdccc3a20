"""From rows of any tasks to their answers, in the rows' order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from softprompt import engine
from softprompt.binding import Binding
from softprompt.errors import SoftpromptError
from softprompt.files.records import places
from softprompt.tasks import Generation, Label, Notes
from softprompt.tasks.task import Row

T = TypeVar("T")


def per_task(
    rows: Sequence[Row],
    bindings: Sequence[Binding],
    work: Callable[[Binding, list[Row], list[str]], Sequence[T]],
) -> list[T]:
    """Call `work` once on each task's rows and their places, and restore the order."""
    groups: dict[Binding, list[int]] = {}
    for index, binding in enumerate(bindings):
        groups.setdefault(binding, []).append(index)
    where = places(rows)
    results: dict[int, T] = {}
    for binding, own in groups.items():
        done = work(binding, [rows[i] for i in own], [where[i] for i in own])
        results.update(zip(own, done, strict=True))
    return [results[index] for index in range(len(rows))]


def predict(
    backbone: engine.Backbone,
    rows: Sequence[Row],
    bindings: Sequence[Binding],
    notes: Notes,
    options: Mapping[str, Any],
) -> list[Any]:
    def render(binding: Binding, own: list[Row], where: list[str]) -> Sequence[Any]:
        if binding.task.labels:
            return _questions(binding, own, where, notes)
        return _requests(binding, own, where, notes, options)

    Generation.parse(options)
    jobs = list(zip(per_task(rows, bindings, render), bindings, strict=True))
    chances = iter(_probabilities(backbone, [job for job in jobs if job[1].task.labels]))
    texts = iter(_texts(backbone, [job for job in jobs if not job[1].task.labels]))
    return [likeliest(next(chances)) if b.task.labels else next(texts) for b in bindings]


def classify(
    backbone: engine.Backbone, rows: Sequence[Row], bindings: Sequence[Binding], notes: Notes
) -> list[dict[Label, float]]:
    jobs = per_task(rows, bindings, partial(_questions, notes=notes))
    return _probabilities(backbone, list(zip(jobs, bindings, strict=True)))


def generate(
    backbone: engine.Backbone,
    rows: Sequence[Row],
    bindings: Sequence[Binding],
    notes: Notes,
    options: Mapping[str, Any],
) -> list[str]:
    Generation.parse(options)
    jobs = per_task(rows, bindings, partial(_requests, notes=notes, options=options))
    return _texts(backbone, list(zip(jobs, bindings, strict=True)))


def likeliest(probabilities: Mapping[Label, float]) -> Label:
    return max(probabilities, key=probabilities.__getitem__)


def _questions(
    binding: Binding, rows: list[Row], where: list[str], notes: Notes
) -> list[engine.Row]:
    if not binding.task.labels:
        raise SoftpromptError(
            f"{where[0]}: its task has no labels to give probabilities for. Use predict."
        )
    prompt = binding.prompt()
    return [engine.Row(prompt, e) for e in binding.renderer.questions(rows, where, notes)]


def _requests(
    binding: Binding, rows: list[Row], where: list[str], notes: Notes, options: Mapping[str, Any]
) -> list[engine.Request]:
    renderer, prompt = binding.renderer, binding.prompt()
    chosen = renderer.generation(options)
    seed = chosen.seed
    if seed is None:
        seed = int(torch.randint(2**62, ())) if chosen.do_sample else 0
    requests = []
    repeats: Counter[int] = Counter()
    for example in renderer.prompts(rows, where, notes, chosen.max_new_tokens):
        # A row's draw depends on its own text; repeating a row gives further draws.
        text = hash(example.tokens)
        repeats[text] += 1
        row = engine.Row(prompt, example)
        own_seed = hash((seed, text, repeats[text]))
        requests.append(
            engine.Request(row, replace(chosen, seed=None), renderer.layout.ends, own_seed)
        )
    return requests


def _probabilities(
    backbone: engine.Backbone, jobs: Sequence[tuple[engine.Row, Binding]]
) -> list[dict[Label, float]]:
    rows, results = [row for row, _ in jobs], {}
    for batch in engine.batches(backbone, rows):
        table = engine.scores(backbone, [rows[index] for index in batch]).cpu().double().softmax(1)
        if table.isnan().any():
            raise SoftpromptError("The model's scores are NaN. Load it with dtype='float32'.")
        for index, chances in zip(batch, table.tolist(), strict=True):
            results[index] = dict(zip(jobs[index][1].task.labels, chances, strict=False))
    return [results[index] for index in range(len(jobs))]


def _texts(backbone: engine.Backbone, jobs: Sequence[tuple[engine.Request, Binding]]) -> list[str]:
    if not jobs:
        return []
    decode = jobs[0][1].renderer.vocabulary.decode
    requests, texts = [request for request, _ in jobs], []
    for request, tokens in zip(requests, engine.generate(backbone, requests, decode), strict=True):
        text = decode(tokens[:-1] if tokens[-1] in request.ends else tokens)
        stops = (text.find(stop) for stop in request.options.stop_strings if stop in text)
        texts.append(text[: min(stops, default=None)].strip())
    return texts
