"""Decide which rows the model runs next, within its budgets of tokens and of keys."""

from collections.abc import Callable
from functools import partial

import torch

from softprompt import engine
from softprompt.inference.decode_budget import DecodeBudget
from softprompt.inference.generation_queue import GenerationQueue
from softprompt.inference.requests import ScoringRequest, TextRequest
from softprompt.inference.scoring_queue import ScoringQueue, pending_inputs
from softprompt.inference.submission import OnBatch, StepOutput, Submission

TOKENS_PER_BEAM = 16
"""A beam has a whole vocabulary of logits, and so counts as this many tokens of a pass."""
CACHE_HEADROOM = 2
"""With its spare rows and columns, a KV cache is up to this many times the size that is in use."""


class Scheduler:
    """Runs requests of any tasks together. One thread adds submissions and takes the steps.

    No pass has more than the runner's `max_batch_tokens`, and the running rows never need more
    than its `max_cache_tokens()`, unless one row alone does. A request that fails ends its own
    submission, and no other.

    Args:
        runner: The model.
        online: Whether submissions will arrive while others run, as on a server. Room is then
            kept for them.
        new_decode_batch: Makes the running batch, through which alone generation uses the model.
        on_batch: Is told of each pass, for a server's metrics.
    """

    def __init__(
        self,
        runner: engine.ModelRunner,
        *,
        online: bool = False,
        new_decode_batch: Callable[[], engine.DecodeBatch] | None = None,
        on_batch: OnBatch = lambda kind, size: None,
    ) -> None:
        self._runner = runner
        max_tokens = runner.max_batch_tokens
        max_keys = runner.max_cache_tokens() // CACHE_HEADROOM
        # Half a pass runs as fast per row, and lets its clients ask again while the next runs.
        scoring_tokens = max_tokens // 2 if online else runner.scoring_batch_tokens
        self._scoring = ScoringQueue(runner, scoring_tokens, on_batch)
        budget = DecodeBudget(
            beams=max_tokens // TOKENS_PER_BEAM,
            keys=max_keys,
            reserved_keys=max_keys // 4 if online else 0,
        )
        new_decode_batch = new_decode_batch or partial(engine.new_decode_batch, runner)
        self._generation = GenerationQueue(
            runner, budget, new_decode_batch, self._scoring, on_batch
        )

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._scoring or self._generation)

    @property
    def generating(self) -> bool:
        """Whether any request for text is unfinished."""
        return bool(self._generation)

    @torch.no_grad()
    def add(self, submission: Submission) -> None:
        """Queue a submission's requests. Their outputs come from later steps, in any order."""
        to_score: list[tuple[int, ScoringRequest]] = []
        to_generate: list[tuple[int, TextRequest]] = []
        for index, request in enumerate(submission.requests):
            if isinstance(request, TextRequest):
                to_generate.append((index, request))
            else:
                to_score.append((index, request))
        inputs = pending_inputs(submission, to_score)
        if to_generate:
            inputs = self._generation.add(submission, to_generate, inputs)
        self._scoring.add(inputs)

    def step(self) -> list[StepOutput]:
        """Take a step of each kind."""
        return self.scoring_step() + self.generation_step()

    def scoring_step(self) -> list[StepOutput]:
        """Score one pass of the waiting inputs, if there are any."""
        if not self._scoring:
            return []
        with self._runner.without_gradients():
            return self._scoring.step()

    def generation_step(self) -> list[StepOutput]:
        """Generate one more token for the running rows, and start those that there is room for."""
        if not self._generation:
            return []
        with self._runner.without_gradients():
            return self._generation.step()
