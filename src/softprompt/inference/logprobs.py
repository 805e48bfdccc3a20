"""The log-probabilities of generated tokens, as the model gave them before any sampling option."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor


class TokenLogprobs(NamedTuple):
    """A generated token, and the likeliest tokens in its place as `(id, log-probability)`."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


class StepLogprobs:
    """Some rows of one step's log-probabilities, kept until their tokens have been chosen.

    Args:
        logits: `[beams, vocabulary]`.
        counts: For each row to keep, how many of its likeliest tokens are wanted.
    """

    def __init__(self, logits: Tensor, counts: Mapping[int, int]) -> None:
        self._counts = counts
        self._index_of_row = {row: index for index, row in enumerate(counts)}
        self._logprobs = logits[list(counts)].float().log_softmax(1).cpu()  # [kept, vocabulary]
        top = self._logprobs.topk(min(max(counts.values()), logits.shape[1]))
        self._top_ids, self._top_logprobs = top.indices.tolist(), top.values.tolist()

    def __contains__(self, row: int) -> bool:
        return row in self._counts

    def of_token(self, row: int, token_id: int) -> TokenLogprobs:
        """The record of the token that a row chose."""
        index = self._index_of_row[row]
        top = list(zip(self._top_ids[index], self._top_logprobs[index], strict=True))
        logprob = float(self._logprobs[index, token_id])
        return TokenLogprobs(token_id, logprob, top[: self._counts[row]])
