"""Run requests to their end, in the caller's thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from softprompt import engine
from softprompt.bound_task import BoundTask
from softprompt.inference.rendering import prediction_requests
from softprompt.inference.requests import (
    InputScores,
    LabelRequest,
    Request,
    RequestOutput,
    ScoringRequest,
    TextRequest,
    ValidationRequest,
)
from softprompt.inference.scheduler import Scheduler
from softprompt.inference.submission import Submission
from softprompt.tasks import Example, TruncationStats
from softprompt.tasks.rows import Row


def run[T](
    runner: engine.ModelRunner, requests: Sequence[Request], keep: Callable[[RequestOutput], T]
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
    runner: engine.ModelRunner,
    bound_task: BoundTask,
    rows: Sequence[Row],
    examples: Sequence[Sequence[Example]],
    predict: bool,
) -> list[RequestOutput]:
    """Return each labelled row's `loss` and `prediction`.

    Args:
        examples: Each row's, as `training_examples` gives them with `exact=True`.
        predict: Whether to generate, for a task that does. Otherwise its predictions are None.
    """
    prompt = bound_task.prompt()
    generates = bound_task.task.answers.generates
    predicting: Sequence[Request | None] = [None] * len(rows)
    if predict or not generates:
        predicting = prediction_requests(rows, [bound_task] * len(rows), TruncationStats(), {})

    requests = [
        ValidationRequest(
            prompt, row_examples, request if isinstance(request, LabelRequest) else None
        )
        for row_examples, request in zip(examples, predicting, strict=True)
    ]
    outputs = run(runner, requests, lambda output: replace(output, probabilities=None))
    text_requests = [request for request in predicting if isinstance(request, TextRequest)]
    for index, text in enumerate(run(runner, text_requests, lambda output: output.prediction)):
        outputs[index] = replace(outputs[index], prediction=text)
    return outputs


def score(
    runner: engine.ModelRunner, requests: Sequence[ScoringRequest]
) -> list[list[InputScores]]:
    """Return the scores of each request's inputs, from which its `output` can be made later."""
    recorders = [_ScoreRecorder(request) for request in requests]
    run(runner, recorders, lambda _: None)
    return [recorder.results for recorder in recorders]


@dataclass
class _ScoreRecorder(ScoringRequest):
    request: ScoringRequest
    results: list[InputScores] = field(default_factory=list)

    @property
    def inputs(self) -> list[engine.ModelInput]:
        return self.request.inputs

    def output(self, results: Sequence[InputScores]) -> RequestOutput:
        self.results = list(results)
        return RequestOutput(None)


@torch.no_grad()
def first_token_logits(runner: engine.ModelRunner, requests: Sequence[TextRequest]) -> Tensor:
    """`[requests, vocabulary]`, on the CPU: the logits where each request's answer begins."""
    inputs = [request.generation.row for request in requests]
    logits = torch.empty(0, 0)
    for batch in engine.batches(runner, inputs):
        batch_logits = runner.first_token_logits([inputs[index] for index in batch])
        if not len(logits):
            logits = torch.empty(len(inputs), batch_logits.shape[1])
        logits[batch] = batch_logits.cpu()
    return logits
