"""Split rows into passes that each hold a bounded number of tokens."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import torch

from softprompt.encoders import Prompt
from softprompt.engine.runner import ModelInput, ModelRunner, TokenCost
from softprompt.tasks import TokenIds

CACHED_KEYS_PER_TOKEN = 8
"""A cached text isn't computed, but attention's copy of this many keys takes a token's memory."""
MAX_DIFFERING_TOKENS = 2
"""A text's last tokens may merge with the template's next characters, which differ by task."""
MIN_SHARED_TOKENS = 8
"""Unrelated texts often begin with a few tokens in common."""


class TokenCounter:
    """Counts the tokens that one pass computes, as rows are added to it.

    The tokens that a prompt's rows share count once, or not at all if the prefix cache holds
    them. So does a text that several tasks share.
    Since the prefix cache depends on it, count in the grad mode in which the pass will run.

    Attributes:
        total: The tokens so far. Rows that happen to begin alike make the true number smaller.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.total = 0
        self._runner = runner
        self._limit = runner.max_batch_tokens
        self._openings: set[tuple[Hashable, TokenIds]] = set()
        self._texts: set[Hashable] = set()
        self._last_row: ModelInput | None = None
        self._last_cost: TokenCost | None = None
        self._cached_cost: tuple[ModelInput, TokenCost] | None = None

    def fits(self, row: ModelInput) -> bool:
        """Whether the pass has room for a row. An empty pass has room for any."""
        if self._last_row is None:
            return True
        # A pass may run over to finish a text's tasks, or the next would read the text again.
        limit = self._limit + self._limit // 4 if self.has_text_of(row) else self._limit
        return self.total + sum(self._new_tokens(row)) <= limit

    def add(self, row: ModelInput) -> None:
        opening, text, other = self._new_tokens(row)
        cost = self._cost(row)
        if self._last_row is None:
            # Or a beginning that fills a pass by itself would be computed again for every row.
            self._limit = max(self._limit, 2 * opening, opening + text)
        self.total += opening + text + other
        self._openings.add((cost.group, cost.opening))
        if cost.text is not None:
            self._texts.add(cost.text)
        self._last_row = row
        self._last_cost = cost

    def has_text_of(self, row: ModelInput) -> bool:
        """Whether the pass already reads a row's text, for another task."""
        cost = self._cost(row)
        return cost.text in self._texts or self._shared_with_last(cost) > 0

    def _shared_with_last(self, cost: TokenCost) -> int:
        """How many tokens of a text the pass computes anyway, for the row before it."""
        last = self._last_cost
        if last is None or last.text in self._runner.text_cache:
            return 0
        return _shared_length(last, cost)

    @cached_property
    def _cache_version(self) -> Hashable:
        return self._runner.cache_version()

    def _cost(self, row: ModelInput) -> TokenCost:
        """One row is asked about several times in a row."""
        if self._cached_cost is None or self._cached_cost[0] is not row:
            self._cached_cost = row, self._runner.token_cost(row)
        return self._cached_cost[1]

    def _new_tokens(self, row: ModelInput) -> tuple[int, int, int]:
        """What a row would add for its opening, for its text and for the rest."""
        if row == self._last_row:
            return 0, 0, 1  # A repeated row, as a further sample is, only adds an output.
        cost = self._cost(row)
        opening = len(cost.opening)
        is_in_pass = (cost.group, cost.opening) in self._openings
        if opening and (is_in_pass or self._is_cached(row.prompt, cost.opening)):
            opening = 0
        text = cost.text_tokens
        if cost.text in self._texts:
            text = 0
        elif cost.text in self._runner.text_cache:
            text //= CACHED_KEYS_PER_TOKEN
        elif shared := self._shared_with_last(cost):
            text -= shared
            text += shared // CACHED_KEYS_PER_TOKEN  # It may get a copy of their keys.
        return opening, text, cost.other_tokens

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
    lengths = [cost.text_tokens + cost.other_tokens for cost in map(runner.token_cost, rows)]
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


def sharing_order(runner: ModelRunner, rows: Sequence[ModelInput]) -> list[int]:
    """The rows' indices, with those that share a prompt, an opening or a text side by side."""
    return list(chain.from_iterable(text_groups(runner, rows)))


def text_groups(runner: ModelRunner, rows: Sequence[ModelInput]) -> list[list[int]]:
    """The indices of the rows that share each text. A row that can share none is alone."""
    costs = [runner.token_cost(row) for row in rows]
    by_group: dict[Hashable, dict[Hashable, list[int]]] = {}
    for index, cost in enumerate(costs):
        text = index if cost.text is None else cost.text
        by_group.setdefault(cost.group, {}).setdefault(text, []).append(index)

    all_groups: list[list[int]] = []
    for by_text in by_group.values():
        groups: list[list[int]] = []
        # Sorting brings together the forms in which different tasks have one text.
        for indices in sorted(by_text.values(), key=lambda indices: costs[indices[0]].causal_text):
            if groups and _shared_length(costs[groups[-1][-1]], costs[indices[0]]):
                groups[-1] += indices
            else:
                groups.append(indices)
        all_groups += sorted(groups, key=min)  # Back in the order of the rows.
    return all_groups


def _shared_length(first: TokenCost, second: TokenCost) -> int:
    """How many tokens two rows share if they have one text with different ends, and otherwise 0.

    Each task cuts a long text where it leaves room for its own closing words and answer.
    """
    first_opening, first_ids = first.causal_text
    second_opening, second_ids = second.causal_text
    length = min(len(first_ids), len(second_ids)) - MAX_DIFFERING_TOKENS
    if length < MIN_SHARED_TOKENS or first.group != second.group:
        return 0
    is_same_text = first_ids[:length] == second_ids[:length] and first_opening == second_opening
    return length if is_same_text else 0


def batches(runner: ModelRunner, rows: Sequence[ModelInput]) -> Iterator[list[int]]:
    """The indices of each pass's rows, in `sharing_order`."""
    order = sharing_order(runner, rows)
    for part in split_rows(runner, [rows[index] for index in order]):
        yield order[part]
