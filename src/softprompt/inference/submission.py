"""What a caller hands to the scheduler, and what it gets back from a step."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from softprompt.inference.logprobs import TokenLogprobs
from softprompt.inference.requests import Request, RequestOutput

OnBatch = Callable[[Literal["score", "prefill", "decode"], int], None]
"""Is told of each pass of the model: its kind, and how many inputs or rows it holds."""


@dataclass(eq=False)
class Submission:
    """One caller's requests. Submissions take turns, so a small one doesn't wait for a large one.

    Attributes:
        streams: Whether to report generated text as it grows.
        top_logprobs: If it is set, each generated token is reported with its log-probability and
            this many of the likeliest tokens. A beam search has none.
        cancelled: Any thread may set it, and the next step drops the requests that remain. The
            scheduler sets it when a request fails.
    """

    requests: Sequence[Request]
    streams: bool = False
    top_logprobs: int | None = None
    cancelled: bool = False


@dataclass(frozen=True)
class StepOutput:
    """The output of the request at `index` in a submission, or the error that it failed with."""

    submission: Submission
    index: int
    result: RequestOutput | Exception
    logprobs: Sequence[TokenLogprobs] = ()
    """For each token that has been generated so far, if the submission asked for them."""


def succeed(
    submission: Submission,
    index: int,
    make: Callable[[], RequestOutput],
    logprobs: Sequence[TokenLogprobs] = (),
) -> StepOutput:
    """Report what `make` returns. If it raises instead, that fails only this submission."""
    try:
        return StepOutput(submission, index, make(), logprobs)
    except Exception as error:
        return fail(submission, index, error)


def fail(submission: Submission, index: int, error: Exception) -> StepOutput:
    """Report an error, and give up on the rest of the submission."""
    submission.cancelled = True
    # The traceback would keep the failed pass's tensors alive while others need the memory.
    traceback.clear_frames(error.__traceback__)
    return StepOutput(submission, index, error)
