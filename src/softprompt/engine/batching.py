"""Split rows into passes that each hold a bounded number of tokens."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import torch

from softprompt.encoders import Prompt
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.tasks import TokenIds


class TokenCounter:
    """Counts the tokens that one pass computes, as rows are added to it.

    The tokens that a prompt's rows share count once, or not at all if the prefix cache holds
    them. Since that depends on it, count in the grad mode in which the pass will run.

    Attributes:
        total: The tokens so far. Rows that happen to begin alike make the true number smaller.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.total = 0
        self._runner = runner
        self._limit = runner.max_batch_tokens
        self._shared: set[tuple[Prompt, TokenIds]] = set()
        self._last_row: ModelInput | None = None

    def fits(self, row: ModelInput) -> bool:
        """Whether the pass has room for a row. An empty pass has room for any."""
        return self._last_row is None or self.total + sum(self._cost(row)) <= self._limit

    def add(self, row: ModelInput) -> None:
        shared, unshared = self._cost(row)
        if self._last_row is None:
            # Or a prefix that fills a pass by itself would be computed again for every row.
            self._limit = max(self._limit, 2 * shared)
        self.total += shared + unshared
        self._shared.add((row.prompt, self._runner.shared_tokens(row.example)))
        self._last_row = row

    @cached_property
    def _cache_version(self) -> Hashable:
        return self._runner.cache_version()

    def _cost(self, row: ModelInput) -> tuple[int, int]:
        """The shared and the unshared tokens that a row would add."""
        if row == self._last_row:
            return 0, 1  # A repeated row, as a further sample is, only adds an output.
        unshared = self._runner.num_tokens(row.example)
        shared_ids = self._runner.shared_tokens(row.example)
        if not shared_ids or (row.prompt, shared_ids) in self._shared:
            return 0, unshared
        if self._is_cached(row.prompt, shared_ids):
            return 0, unshared
        return len(shared_ids), unshared

    def _is_cached(self, prompt: Prompt, shared_ids: TokenIds) -> bool:
        cache = self._runner.prefix_cache
        if torch.is_grad_enabled() or prompt not in cache:
            return False
        return cache.get(prompt, shared_ids, self._cache_version) is not None


def split_rows(
    runner: ModelRunner, rows: Sequence[ModelInput], min_passes: int = 1
) -> Iterator[slice]:
    """Split rows, in their order, into passes that fit `runner.max_batch_tokens`.

    With `min_passes`, no pass of several rows holds more than that fraction of their tokens.
    Each pass is planned when it is asked for, and so gains from what earlier ones have cached.
    """
    lengths = [runner.num_tokens(row.example) for row in rows]
    max_length = math.ceil(sum(lengths) / min_passes)
    start = 0
    while start < len(rows):
        counter = TokenCounter(runner)
        counter.add(rows[start])
        length = lengths[start]
        stop = start + 1
        while (
            stop < len(rows) and length + lengths[stop] <= max_length and counter.fits(rows[stop])
        ):
            counter.add(rows[stop])
            length += lengths[stop]
            stop += 1
        yield slice(start, stop)
        start = stop


def batches(runner: ModelRunner, rows: Sequence[ModelInput]) -> Iterator[list[int]]:
    """The indices of each pass's rows, with each prompt's rows kept together."""
    by_prompt: dict[Prompt, list[int]] = {}
    for index, row in enumerate(rows):
        by_prompt.setdefault(row.prompt, []).append(index)
    order = list(chain.from_iterable(by_prompt.values()))
    for part in split_rows(runner, [rows[index] for index in order]):
        yield order[part]
