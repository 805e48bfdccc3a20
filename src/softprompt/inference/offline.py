"""Run requests to their end, in the caller's thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from softprompt import engine
from softprompt.bound_task import BoundTask
from softprompt.inference.rendering import prediction_requests
from softprompt.inference.requests import LossRequest, Request, RequestOutput, TextRequest
from softprompt.inference.scheduler import Scheduler
from softprompt.inference.submission import Submission
from softprompt.tasks import Example, TruncationStats
from softprompt.tasks.rows import Row

T = TypeVar("T")


def run(
    runner: engine.PackedRunner, requests: Sequence[Request], keep: Callable[[RequestOutput], T]
) -> list[T]:
    """Return `keep(output)` for each request, in order, or raise the first request's error.

    The rest of an output is dropped at once, since it may hold a probability for every label.
    """
    scheduler = Scheduler(runner)
    scheduler.add(Submission(requests))
    kept: dict[int, T] = {}
    while scheduler.busy:
        for output in scheduler.step():
            if isinstance(output.result, Exception):
                raise output.result
            kept[output.index] = keep(output.result)
    return [kept[index] for index in range(len(requests))]


@torch.no_grad()
def validate(
    runner: engine.PackedRunner,
    bound_task: BoundTask,
    rows: Sequence[Row],
    examples: Sequence[Example],
    predict: bool,
) -> list[RequestOutput]:
    """Return each labelled row's `loss` and `prediction`.

    Args:
        examples: The rows as `encode_for_training` gives them, with `exact=True`.
        predict: Whether predictions are worth a second pass, where the loss's scores don't give
            them. Without it they are then None.
    """
    task = bound_task.task
    prompt = bound_task.prompt()
    # Calibration and draws read other inputs than training does.
    answers = None if task.calibrate or task.draws else task.scored
    requests = [
        LossRequest(answers, row, engine.ModelInput(prompt, example))
        for row, example in zip(rows, examples, strict=True)
    ]
    outputs = run(runner, requests, lambda output: output)
    if answers is not None or not predict:
        return outputs
    second_pass = prediction_requests(rows, [bound_task] * len(rows), TruncationStats(), {})
    predictions = run(runner, second_pass, lambda output: output.prediction)
    return [
        replace(output, prediction=prediction)
        for output, prediction in zip(outputs, predictions, strict=True)
    ]


@torch.no_grad()
def first_token_logits(runner: engine.PackedRunner, requests: Sequence[TextRequest]) -> Tensor:
    """`[requests, vocabulary]`, on the CPU: the logits where each request's answer begins."""
    inputs = [request.generation.row for request in requests]
    logits = torch.empty(0, 0)
    for batch in engine.batches(runner, inputs):
        batch_logits = runner.prefill([inputs[index] for index in batch], keep_keys=False).logits
        if not len(logits):
            logits = torch.empty(len(inputs), batch_logits.shape[1])
        logits[batch] = batch_logits.cpu()
    return logits
