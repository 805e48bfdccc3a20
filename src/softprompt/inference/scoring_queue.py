"""The scheduler's inputs that wait to be scored."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.errors import overflow
from softprompt.inference.requests import InputScores, ScoringRequest
from softprompt.inference.submission import OnBatch, StepOutput, Submission, fail, succeed
from softprompt.tasks import Example


@dataclass(eq=False, slots=True)
class _PendingRequest:
    index: int
    request: ScoringRequest
    num_inputs: int
    results: dict[int, InputScores] = field(default_factory=dict)
    """By the input's place among the request's."""


@dataclass(eq=False, slots=True)
class PendingInput:
    """An input to score, and the requests that wait for its scores."""

    submission: Submission
    model_input: engine.ModelInput
    needs_loss: bool
    needed_by: list[tuple[_PendingRequest, int]] = field(default_factory=list)
    """Each request that waits for it, with its place among that request's inputs."""


def pending_inputs(
    submission: Submission, requests: Sequence[tuple[int, ScoringRequest]]
) -> list[PendingInput]:
    """The distinct inputs of some requests, each of which has its index in the submission."""
    # Rows share the inputs that calibrate them, and each input is scored only once.
    known: dict[tuple[Prompt | None, Example, bool], PendingInput] = {}
    for index, request in requests:
        inputs = request.inputs
        pending_request = _PendingRequest(index, request, len(inputs))
        for place, model_input in enumerate(inputs):
            # Hard prompts differ only in their tokens.
            learned = model_input.prompt if model_input.prompt.tensors() else None
            new = PendingInput(submission, model_input, request.needs_loss)
            pending = known.setdefault((learned, model_input.example, request.needs_loss), new)
            pending.needed_by.append((pending_request, place))
    return list(known.values())


class ScoringQueue:
    """Fills one pass at a time. A request's scores are kept only until its last input has run.

    Args:
        target_tokens: A pass is cut short once this many tokens have followed its first input.
    """

    def __init__(self, runner: engine.ModelRunner, target_tokens: int, on_batch: OnBatch) -> None:
        self._on_batch = on_batch
        self._runner = runner
        self._target_tokens = target_tokens
        self._waiting: dict[Submission, deque[PendingInput]] = {}  # In the order of their turns.
        self._retries: list[list[PendingInput]] = []  # Halves of passes that failed.

    def __bool__(self) -> bool:
        return bool(self._waiting or self._retries)

    def add(self, inputs: Sequence[PendingInput]) -> None:
        """Queue inputs, each behind those of its own submission."""
        model_inputs = [pending.model_input for pending in inputs]
        for index in engine.sharing_order(self._runner, model_inputs):
            self._waiting.setdefault(inputs[index].submission, deque()).append(inputs[index])

    def step(self) -> list[StepOutput]:
        """Run one pass, and return the outputs of the requests that it completes."""
        batch = self._next_batch()
        return self.score(batch) if batch else []

    def score(
        self, batch: list[PendingInput], hidden: engine.HiddenStates | None = None
    ) -> list[StepOutput]:
        """Score inputs now, from their `hidden` states if a pass has already computed those."""
        self._on_batch("score", len(batch))
        try:
            results = self._results(batch, hidden)
        except Exception as error:
            return self._retry_or_fail(batch, error)
        outputs = []
        for pending, result in zip(batch, results, strict=True):
            for waiting, place in pending.needed_by:
                waiting.results[place] = result
                if len(waiting.results) == waiting.num_inputs:
                    in_order = [waiting.results.pop(n) for n in range(waiting.num_inputs)]
                    make_output = partial(waiting.request.output, in_order)
                    outputs.append(succeed(pending.submission, waiting.index, make_output))
        return outputs

    def _next_batch(self) -> list[PendingInput]:
        if self._retries:
            return [pending for pending in self._retries.pop() if not pending.submission.cancelled]
        batch: list[PendingInput] = []
        tokens = engine.TokenCounter(self._runner)
        target = self._target_tokens
        while self._waiting and tokens.total < target:
            submission, queue = next(iter(self._waiting.items()))
            if submission.cancelled:
                del self._waiting[submission]
                continue
            if not tokens.fits(queue[0].model_input):
                break
            tokens.add(queue[0].model_input)
            if not batch:  # It may bring a long shared prefix, which further rows should use.
                target += tokens.total
            batch.append(queue.popleft())
            # A text's other tasks come along, or a later pass would read it again.
            while queue and tokens.has_text_of(queue[0].model_input):
                if not tokens.fits(queue[0].model_input):
                    break
                tokens.add(queue[0].model_input)
                batch.append(queue.popleft())
            del self._waiting[submission]
            if queue:  # The submission goes to the back, so that each has its turn.
                self._waiting[submission] = queue
        return batch

    def _results(
        self, batch: Sequence[PendingInput], hidden: engine.HiddenStates | None
    ) -> list[InputScores]:
        inputs = [pending.model_input for pending in batch]
        if hidden is None:
            device_scores = engine.scores(self._runner, inputs)  # [inputs, flattened scores]
        else:
            device_scores = engine.scores_of_states(self._runner, inputs, hidden)
        losses = [math.nan] * len(inputs)
        if any(pending.needs_loss for pending in batch):
            losses = engine.losses(inputs, device_scores).tolist()
        scores = device_scores.cpu().double()
        overflowed = (scores.isnan() | scores.isposinf()).any(1).tolist()  # -inf is padding.
        if any(bad and not p.needs_loss for p, bad in zip(batch, overflowed, strict=True)):
            raise overflow()
        results = []
        for model_input, row_scores, loss in zip(inputs, scores.numpy(), losses, strict=True):
            shape = model_input.example.scores_shape
            results.append(InputScores(row_scores[: math.prod(shape)].reshape(shape), loss))
        return results

    def _retry_or_fail(self, batch: list[PendingInput], error: Exception) -> list[StepOutput]:
        """Halving finds the input that is at fault, or a size that fits in memory."""
        if len(batch) == 1:
            first_request, _ = batch[0].needed_by[0]
            return [fail(batch[0].submission, first_request.index, error)]
        middle = len(batch) // 2
        self._retries += [batch[middle:], batch[:middle]]
        return []
