"""The scheduler's rows that are being generated, or wait to be."""

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from torch import Tensor

from softprompt import engine
from softprompt.errors import overflow
from softprompt.inference.logprobs import StepLogprobs, TokenLogprobs
from softprompt.inference.requests import TextRequest
from softprompt.inference.submission import OnBatch, StepOutput, Submission, fail, succeed

MIN_SHARE = 8
"""The beams that each submission may run even when the batch is full."""
STEPS_BETWEEN_JOINS = 4
"""Joining costs a pass, so rows that arrive in quick succession wait to share one."""


@dataclass(frozen=True)
class DecodeBudget:
    """How much may be decoded at once.

    Attributes:
        beams: The size of a full batch. Submissions' minimum shares may double it.
        keys: The tokens that the KV cache may hold, with prefixes, shared tokens and padding.
            Only a row that is larger than this by itself exceeds it, and that row runs alone.
        reserved_keys: Those of them that are kept for submissions' minimum shares.
    """

    beams: int
    keys: int
    reserved_keys: int = 0


@dataclass(eq=False)
class _Row:
    submission: Submission
    index: int
    request: TextRequest
    num_keys: int
    """The most that it can come to hold."""
    bucket: Hashable
    """Rows of one bucket share a cache, in which each is padded to the longest."""
    max_batch_rows: int = sys.maxsize
    """After a step has failed, the most rows that it may run among."""
    logprobs: tuple[TokenLogprobs, ...] = ()

    @property
    def num_beams(self) -> int:
        return self.request.generation.options.num_beams


class _Load:
    """What the admitted rows take of the budget."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        self.rows = self.beams = self.keys = 0
        self.max_rows = sys.maxsize
        self.beams_of: Counter[Submission] = Counter()
        self._bucket_shapes: dict[Hashable, tuple[int, int]] = {}  # Rows, and keys for each.
        for row in rows:
            self.add(row)

    def add(self, row: _Row) -> None:
        self.rows += 1
        self.beams += row.num_beams
        self.keys += self._added_keys(row)
        height, width = self._bucket_shapes.get(row.bucket, (0, 0))
        self._bucket_shapes[row.bucket] = (height + 1, max(width, row.num_keys))
        self.max_rows = min(self.max_rows, row.max_batch_rows)
        self.beams_of[row.submission] += row.num_beams

    def has_room(self, row: _Row, max_beams: int, max_keys: int) -> bool:
        if self.rows == 0:
            return True
        return (
            self.rows < min(self.max_rows, row.max_batch_rows)
            and self.beams + row.num_beams <= max_beams
            and self.keys + self._added_keys(row) <= max_keys
        )

    def _added_keys(self, row: _Row) -> int:
        """A row is padded to its bucket's width or, if it is longer, widens the others."""
        height, width = self._bucket_shapes.get(row.bucket, (0, 0))
        return (height + 1) * max(width, row.num_keys) - height * width


class GenerationQueue:
    """Continuous batching: a row waits, is admitted, is prefilled, and runs until it ends."""

    def __init__(
        self,
        runner: engine.ModelRunner,
        budget: DecodeBudget,
        new_batch: Callable[[], engine.DecodeBatch],
        on_batch: OnBatch,
    ) -> None:
        self._on_batch = on_batch
        self._runner = runner
        self._budget = budget
        self._new_batch = new_batch
        self._batch = new_batch()
        self._waiting: dict[Submission, deque[_Row]] = {}
        self._prefills: deque[list[_Row]] = deque()  # Admitted rows, in passes.
        self._running: dict[engine.SequenceGroup, _Row] = {}
        self._steps_since_join = 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self._prefills or self._running)

    def add(self, submission: Submission, requests: Sequence[tuple[int, TextRequest]]) -> None:
        """Queue requests, each with its index in the submission."""
        rows = []
        for index, request in requests:
            options = request.generation.options
            input_keys = self._runner.num_keys(request.generation.row)
            num_keys = input_keys + options.num_beams * options.max_new_tokens
            rows.append(_Row(submission, index, request, num_keys, request.generation.bucket))
        if rows:
            self._waiting[submission] = self._in_running_order(rows)

    def step(self) -> list[StepOutput]:
        """Give the running rows a token, and start those that there is now room for."""
        outputs: list[StepOutput] = []
        try:
            self._drop_cancelled()
            if self._should_decode():
                self._on_batch("decode", len(self._running))
                self._choose_tokens(*self._batch.decode(), outputs)
        except Exception as error:
            self._restart(error, outputs)
        # A step prefills only two passes, so that the running rows keep moving: one of the
        # rows that have just been admitted, so that they start at once, and one of earlier rows.
        passes = self._passes_to_join()
        if not passes and not self._prefills:
            return outputs
        earlier = self._prefills.popleft() if self._prefills else []
        self._prefills += passes[1:]
        for rows in (*passes[:1], earlier):
            try:
                self._prefill(rows, outputs)
            except Exception as error:
                self._restart(error, outputs)
        return outputs

    def _in_running_order(self, rows: Sequence[_Row]) -> deque[_Row]:
        """Rows of like length run together, so that little of the cache is padding.

        The tasks that share a text stay side by side, or it would be read again for each.
        """
        rows_of_text: dict[Hashable, list[_Row]] = {}
        for row in rows:
            text = self._runner.token_cost(row.request.generation.row).text
            rows_of_text.setdefault(row if text is None else text, []).append(row)
        groups = sorted(rows_of_text.values(), key=lambda group: group[0].num_keys)
        return deque(chain.from_iterable(groups))

    def _drop_cancelled(self) -> None:
        for submission in [s for s in self._waiting if s.cancelled]:
            del self._waiting[submission]
        cancelled = [group for group, row in self._running.items() if row.submission.cancelled]
        for group in cancelled:
            group.finished = True
            del self._running[group]
        if cancelled:
            self._batch.update()

    def _should_decode(self) -> bool:
        """A submission's rows wait for each other's prefill, and then decode as a larger batch."""
        prefilling = {row.submission for rows in self._prefills for row in rows}
        if len(prefilling) != 1:
            return bool(self._running)
        return any(row.submission not in prefilling for row in self._running.values())

    def _passes_to_join(self) -> list[list[_Row]]:
        """Admit rows, if it is time to, and split them into prefill passes."""
        self._steps_since_join += 1
        too_soon = self._running and self._steps_since_join < STEPS_BETWEEN_JOINS
        if too_soon or not self._waiting:
            return []
        admitted = self._admit()
        if admitted:
            self._steps_since_join = 0
        inputs = [row.request.generation.row for row in admitted]
        return [[admitted[n] for n in batch] for batch in engine.batches(self._runner, inputs)]

    def _admit(self) -> list[_Row]:
        """Take as many waiting rows as the budget allows."""
        budget = self._budget
        load = _Load([*self._running.values(), *chain.from_iterable(self._prefills)])
        worth_filling = self._worth_filling(load)
        admitted: list[_Row] = []

        def take(submission: Submission) -> None:
            row = self._waiting[submission].popleft()
            if not self._waiting[submission]:
                del self._waiting[submission]
            load.add(row)
            admitted.append(row)

        # First, each submission gets its minimum share.
        for submission, queue in list(self._waiting.items()):
            while queue and load.beams_of[submission] < MIN_SHARE:
                if load.has_room(queue[0], 2 * budget.beams, budget.keys):
                    take(submission)
                elif load.beams_of[submission] == 0:
                    return admitted  # If later rows could pass it, it might never start.
                else:
                    break
        # Then the room that is left goes to those that have the least.
        while worth_filling and self._waiting:
            submission = min(self._waiting, key=load.beams_of.__getitem__)
            row = self._waiting[submission][0]
            if not load.has_room(row, budget.beams, budget.keys - budget.reserved_keys):
                break
            take(submission)
        return admitted

    def _worth_filling(self, load: _Load) -> bool:
        """A batch that is over half full waits until it has room for many rows, or for all."""
        num_waiting = sum(map(len, self._waiting.values()))
        if load.beams > self._budget.beams // 2 and load.beams + num_waiting > self._budget.beams:
            return False
        return load.keys <= self._budget.keys // 2 or num_waiting <= MIN_SHARE

    def _prefill(self, rows: list[_Row], outputs: list[StepOutput]) -> None:
        rows = [row for row in rows if not row.submission.cancelled]
        if not rows:
            return
        self._on_batch("prefill", len(rows))
        try:
            groups = [engine.SequenceGroup(row.request.generation) for row in rows]
            logits = self._batch.prefill(groups)  # [rows, vocabulary]
        except Exception as error:
            # Halving finds the row that is at fault, or a size that fits in memory.
            if len(rows) == 1:
                outputs.append(fail(rows[0].submission, rows[0].index, error))
            else:
                middle = len(rows) // 2
                self._prefills.extendleft([rows[middle:], rows[:middle]])
            return
        self._running.update(zip(groups, rows, strict=True))
        if any(row.num_beams > 1 for row in rows):
            logits = logits[[n for n, row in enumerate(rows) for _ in range(row.num_beams)]]
        self._choose_tokens(groups, logits, outputs)

    def _choose_tokens(
        self, groups: Sequence[engine.SequenceGroup], logits: Tensor, outputs: list[StepOutput]
    ) -> None:
        """Extend the groups by their `[beams, vocabulary]` logits, and report on each."""
        is_nan = list(map(math.isnan, logits[:, 0].tolist()))
        has_nan = any(is_nan)
        if has_nan:
            logits.nan_to_num_()
        rows = [self._running[group] for group in groups]
        logprobs = _requested_logprobs(rows, logits)  # Before the sampler overwrites the logits.
        engine.choose_next_tokens(groups, logits)
        first_beam = 0
        for group, row in zip(groups, rows, strict=True):
            if logprobs is not None and first_beam in logprobs:
                row.logprobs += (logprobs.of_token(first_beam, group.beams[0][-1]),)
            if has_nan and any(is_nan[first_beam : first_beam + group.num_beams]):
                group.finished = True
                outputs.append(fail(row.submission, row.index, overflow()))
            elif group.finished:
                make_output = partial(row.request.output, group.output_ids)
                outputs.append(succeed(row.submission, row.index, make_output, row.logprobs))
            elif row.submission.streams and group.num_beams == 1:
                make_output = partial(row.request.partial_output, group.beams[0])
                outputs.append(succeed(row.submission, row.index, make_output, row.logprobs))
            if group.finished:
                del self._running[group]
            first_beam += group.num_beams
        self._batch.update()

    def _restart(self, error: Exception, outputs: list[StepOutput]) -> None:
        """After a step has failed, send the running rows back to wait, to run half as many at once.

        Each row has its own seed, so it writes again what it has already reported.
        """
        rows = list(self._running.values())
        self._running = {}
        self._batch = self._new_batch()
        if len(rows) == 1:
            outputs.append(fail(rows[0].submission, rows[0].index, error))
            return
        for row in reversed(rows):
            row.logprobs = ()
            row.max_batch_rows = min(row.max_batch_rows, len(rows) // 2)
            self._waiting.setdefault(row.submission, deque()).appendleft(row)


def _requested_logprobs(rows: Sequence[_Row], logits: Tensor) -> StepLogprobs | None:
    """A step's log-probabilities, for the rows whose submissions want them."""
    counts: dict[int, int] = {}
    first_beam = 0
    for row in rows:
        if row.submission.top_logprobs is not None and row.num_beams == 1:
            counts[first_beam] = row.submission.top_logprobs
        first_beam += row.num_beams
    return StepLogprobs(logits, counts) if counts else None
