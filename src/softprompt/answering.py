"""From rows of any tasks to their answers, in the rows' order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from softprompt import engine
from softprompt.binding import Binding
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError, overflow
from softprompt.files.records import places
from softprompt.tasks import Example, Generation, Ids, Label, Notes
from softprompt.tasks.answers import Scored, Words
from softprompt.tasks.rows import Row

T = TypeVar("T")
Chances = dict[Label, float]


@dataclass(frozen=True)
class Question:
    """A row to choose an answer for."""

    prompts: Sequence[Prompt]
    """The task's, or those of an ensemble."""
    draws: Sequence[Sequence[Example]]
    """Per draw of demonstrations: the row and, if the task is calibrated, its blank forms."""
    candidates: Words
    scored: Scored

    @property
    def row(self) -> engine.Row:
        return engine.Row(self.prompts[0], self.draws[0][0])

    @property
    def readings(self) -> int:
        """How many times the row is read."""
        return len(self.prompts) * len(self.draws)


Job = Question | engine.Request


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


def prepare(
    rows: Sequence[Row], bindings: Sequence[Binding], notes: Notes, options: Mapping[str, Any]
) -> list[Job]:
    """Each row as what its task asks of the engine. Whatever is wrong with a row shows here."""

    def render(binding: Binding, own: list[Row], where: list[str]) -> Sequence[Job]:
        if binding.task.scored:
            return _questions(binding, own, where, notes)
        return _requests(binding, own, where, notes, options)

    Generation.parse(options)
    return per_task(rows, bindings, render)


def answer(
    backbone: engine.Backbone,
    rows: Sequence[Row],
    bindings: Sequence[Binding],
    notes: Notes,
    options: Mapping[str, Any],
) -> list[tuple[Any, Chances | None]]:
    """Each row's prediction and, if it was chosen among labels, their probabilities."""
    jobs = prepare(rows, bindings, notes, options)
    chances = iter(probabilities(backbone, [job for job in jobs if isinstance(job, Question)]))
    texts = iter(_texts(backbone, [job for job in jobs if not isinstance(job, Question)], bindings))
    return [
        (job.scored.decide(row := next(chances)), row)
        if isinstance(job, Question)
        else (next(texts), None)
        for job in jobs
    ]


def classify(
    backbone: engine.Backbone, rows: Sequence[Row], bindings: Sequence[Binding], notes: Notes
) -> list[Chances]:
    return probabilities(backbone, per_task(rows, bindings, partial(_questions, notes=notes)))


def generate(
    backbone: engine.Backbone,
    rows: Sequence[Row],
    bindings: Sequence[Binding],
    notes: Notes,
    options: Mapping[str, Any],
) -> list[str]:
    Generation.parse(options)
    requests = per_task(rows, bindings, partial(_requests, notes=notes, options=options))
    return _texts(backbone, requests, bindings)


def probabilities(backbone: engine.Backbone, questions: Sequence[Question]) -> list[Chances]:
    # Rows with the same demonstrations have the same blanks, so each input is scored only once.
    inputs: dict[object, tuple[int, engine.Row]] = {}

    def number(prompt: Prompt, draw: Sequence[Example]) -> list[int]:
        learned = prompt if prompt.tensors() else None  # Hard prompts differ only in their tokens.
        return [
            inputs.setdefault((learned, e), (len(inputs), engine.Row(prompt, e)))[0] for e in draw
        ]

    wanted = [[[number(p, draw) for draw in q.draws] for p in q.prompts] for q in questions]
    scores = _scores(backbone, [row for _, row in inputs.values()])

    def calibrated(row: int, *blanks: int) -> np.ndarray:
        return scores[row] - (np.logaddexp.reduce([scores[n] for n in blanks]) if blanks else 0)

    def ballot(draws: list[list[int]]) -> np.ndarray:
        mean = sum(calibrated(*draw) for draw in draws) / len(draws)
        return np.exp(mean - np.logaddexp.reduce(mean))

    return [
        dict(zip(q.candidates, q.scored.vote([*map(ballot, own)]).tolist(), strict=True))
        for q, own in zip(questions, wanted, strict=True)
    ]


def logits(
    backbone: engine.Backbone, rows: Sequence[Row], bindings: Sequence[Binding], notes: Notes
) -> torch.Tensor:
    options = {"max_new_tokens": 1, "min_new_tokens": 0}
    requests = per_task(rows, bindings, partial(_requests, notes=notes, options=options))
    asked = [request.row for request in requests]
    results: dict[int, torch.Tensor] = {}
    for batch in engine.batches(backbone, asked):
        reading = backbone.read([asked[index] for index in batch])
        found = backbone.head(reading.states).cpu()[reading.places]
        results.update(zip(batch, found, strict=True))
    return torch.stack([results[n] for n in range(len(rows))]) if rows else torch.empty(0, 0)


def _scores(backbone: engine.Backbone, rows: Sequence[engine.Row]) -> list[np.ndarray]:
    results = {}
    for batch in engine.batches(backbone, rows):
        table = engine.scores(backbone, [rows[index] for index in batch]).cpu().double()
        if table.softmax(1).isnan().any():
            raise overflow()
        for index, own in zip(batch, table.numpy(), strict=True):
            results[index] = own[: rows[index].example.labels[-1] + 1]
    return [results[index] for index in range(len(rows))]


def written(request: engine.Request, tokens: Ids, decode: engine.Decode) -> tuple[str, bool]:
    """The text of generated tokens, and whether an end token or a stop string closed it."""
    ended = bool(tokens) and tokens[-1] in request.ends
    text = decode(tokens[:-1] if ended else tokens)
    stops = [text.find(stop) for stop in request.options.stop_strings if stop in text]
    return text[: min(stops, default=None)].strip(), ended or bool(stops)


def _questions(binding: Binding, rows: list[Row], where: list[str], notes: Notes) -> list[Question]:
    if (scored := binding.task.scored) is None:
        raise SoftpromptError(
            f"{where[0]}: its task has no labels to give probabilities for. Use predict."
        )
    prompts, draws = binding.prompts(), binding.renderer.questions(rows, where, notes)
    pairs = zip(rows, draws, strict=True)
    return [Question(prompts, own, scored.candidates(row), scored) for row, own in pairs]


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


def _texts(
    backbone: engine.Backbone, requests: Sequence[engine.Request], bindings: Sequence[Binding]
) -> list[str]:
    if not requests:
        return []
    decode = bindings[0].renderer.vocabulary.decode
    outputs = zip(requests, engine.generate(backbone, requests, decode), strict=True)
    return [written(request, tokens, decode)[0] for request, tokens in outputs]
