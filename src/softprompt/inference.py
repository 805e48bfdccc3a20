"""From rows of any tasks to their answers, in the rows' order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from softprompt import engine
from softprompt.bound_task import BoundTask
from softprompt.data.records import row_locations
from softprompt.encoders import Prompt
from softprompt.errors import SoftpromptError, overflow
from softprompt.tasks import Example, GenerationOptions, Label, TokenIds, TruncationStats
from softprompt.tasks.answers import Scored, Words
from softprompt.tasks.rows import Row

T = TypeVar("T")
Probabilities = dict[Label, float]


@dataclass(frozen=True)
class ScoringRequest:
    """A row to choose an answer for."""

    prompts: Sequence[Prompt]
    """The task's, or those of an ensemble."""
    draws: Sequence[Sequence[Example]]
    """Per draw of demonstrations: the row and, if the task is calibrated, its blank forms."""
    candidates: Words
    scored: Scored

    @property
    def row(self) -> engine.ModelInput:
        return engine.ModelInput(self.prompts[0], self.draws[0][0])

    @property
    def readings(self) -> int:
        """How many times the row is read."""
        return len(self.prompts) * len(self.draws)


Job = ScoringRequest | engine.GenerationRequest


def per_task(
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    work: Callable[[BoundTask, list[Row], list[str]], Sequence[T]],
) -> list[T]:
    """Call `work` once on each task's rows and their places, and restore the order."""
    groups: dict[BoundTask, list[int]] = {}
    for index, bound_task in enumerate(bound_tasks):
        groups.setdefault(bound_task, []).append(index)
    where = row_locations(rows)
    results: dict[int, T] = {}
    for bound_task, own in groups.items():
        done = work(bound_task, [rows[i] for i in own], [where[i] for i in own])
        results.update(zip(own, done, strict=True))
    return [results[index] for index in range(len(rows))]


def prepare(
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[Job]:
    """Each row as what its task asks of the engine. Whatever is wrong with a row shows here."""

    def render(bound_task: BoundTask, own: list[Row], where: list[str]) -> Sequence[Job]:
        if bound_task.task.scored:
            return _questions(bound_task, own, where, stats)
        return _requests(bound_task, own, where, stats, options)

    GenerationOptions.parse(options)
    return per_task(rows, bound_tasks, render)


def answer(
    backbone: engine.ModelRunner,
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[tuple[Any, Probabilities | None]]:
    """Each row's prediction and, if it was chosen among labels, their probabilities."""
    jobs = prepare(rows, bound_tasks, stats, options)
    probs = iter(probabilities(backbone, [job for job in jobs if isinstance(job, ScoringRequest)]))
    texts = iter(
        _texts(backbone, [job for job in jobs if not isinstance(job, ScoringRequest)], bound_tasks)
    )
    return [
        (job.scored.decide(row := next(probs)), row)
        if isinstance(job, ScoringRequest)
        else (next(texts), None)
        for job in jobs
    ]


def classify(
    backbone: engine.ModelRunner,
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
) -> list[Probabilities]:
    return probabilities(backbone, per_task(rows, bound_tasks, partial(_questions, stats=stats)))


def generate(
    backbone: engine.ModelRunner,
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[str]:
    GenerationOptions.parse(options)
    requests = per_task(rows, bound_tasks, partial(_requests, stats=stats, options=options))
    return _texts(backbone, requests, bound_tasks)


def probabilities(
    backbone: engine.ModelRunner, questions: Sequence[ScoringRequest]
) -> list[Probabilities]:
    # Rows with the same demonstrations have the same blanks, so each input is scored only once.
    inputs: dict[object, tuple[int, engine.ModelInput]] = {}

    def number(prompt: Prompt, draw: Sequence[Example]) -> list[int]:
        learned = prompt if prompt.tensors() else None  # Hard prompts differ only in their tokens.
        return [
            inputs.setdefault((learned, e), (len(inputs), engine.ModelInput(prompt, e)))[0]
            for e in draw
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
    backbone: engine.ModelRunner,
    rows: Sequence[Row],
    bound_tasks: Sequence[BoundTask],
    stats: TruncationStats,
) -> torch.Tensor:
    options = {"max_new_tokens": 1, "min_new_tokens": 0}
    requests = per_task(rows, bound_tasks, partial(_requests, stats=stats, options=options))
    asked = [request.row for request in requests]
    results: dict[int, torch.Tensor] = {}
    for batch in engine.batches(backbone, asked):
        reading = backbone.forward([asked[index] for index in batch])
        found = backbone.head(reading.states).cpu()[reading.answer_index]
        results.update(zip(batch, found, strict=True))
    return torch.stack([results[n] for n in range(len(rows))]) if rows else torch.empty(0, 0)


def _scores(backbone: engine.ModelRunner, rows: Sequence[engine.ModelInput]) -> list[np.ndarray]:
    results = {}
    for batch in engine.batches(backbone, rows):
        table = engine.scores(backbone, [rows[index] for index in batch]).cpu().double()
        if table.softmax(1).isnan().any():
            raise overflow()
        for index, own in zip(batch, table.numpy(), strict=True):
            results[index] = own[: rows[index].example.labels[-1] + 1]
    return [results[index] for index in range(len(rows))]


def written(
    request: engine.GenerationRequest, tokens: TokenIds, decode: engine.Decode
) -> tuple[str, bool]:
    """The text of generated tokens, and whether an end token or a stop string closed it."""
    ended = bool(tokens) and tokens[-1] in request.eos_ids
    text = decode(tokens[:-1] if ended else tokens)
    stops = [text.find(stop) for stop in request.options.stop_strings if stop in text]
    return text[: min(stops, default=None)].strip(), ended or bool(stops)


def _questions(
    bound_task: BoundTask, rows: list[Row], where: list[str], stats: TruncationStats
) -> list[ScoringRequest]:
    if (scored := bound_task.task.scored) is None:
        raise SoftpromptError(
            f"{where[0]}: its task has no labels to give probabilities for. Use predict."
        )
    prompts, draws = (
        bound_task.prompts(),
        bound_task.renderer.encode_for_scoring(rows, where, stats),
    )
    pairs = zip(rows, draws, strict=True)
    return [ScoringRequest(prompts, own, scored.candidates(row), scored) for row, own in pairs]


def _requests(
    bound_task: BoundTask,
    rows: list[Row],
    where: list[str],
    stats: TruncationStats,
    options: Mapping[str, Any],
) -> list[engine.GenerationRequest]:
    renderer, prompt = bound_task.renderer, bound_task.prompt()
    chosen = renderer.generation(options)
    seed = chosen.seed
    if seed is None:
        seed = int(torch.randint(2**62, ())) if chosen.do_sample else 0
    requests = []
    repeats: Counter[int] = Counter()
    for example in renderer.encode_for_generation(rows, where, stats, chosen.max_new_tokens):
        # A row's draw depends on its own text; repeating a row gives further draws.
        text = hash(example.tokens)
        repeats[text] += 1
        row = engine.ModelInput(prompt, example)
        own_seed = hash((seed, text, repeats[text]))
        requests.append(
            engine.GenerationRequest(
                row, replace(chosen, seed=None), renderer.layout.eos_ids, own_seed
            )
        )
    return requests


def _texts(
    backbone: engine.ModelRunner,
    requests: Sequence[engine.GenerationRequest],
    bound_tasks: Sequence[BoundTask],
) -> list[str]:
    if not requests:
        return []
    decode = bound_tasks[0].renderer.vocabulary.decode
    outputs = zip(requests, engine.generate(backbone, requests, decode), strict=True)
    return [written(request, tokens, decode)[0] for request, tokens in outputs]
