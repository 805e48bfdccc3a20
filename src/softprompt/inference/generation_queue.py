"""The scheduler's rows that are being generated, or wait to be."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from softprompt import engine
from softprompt.errors import overflow
from softprompt.inference.decode_budget import DecodeBudget, DecodeLoad, GeneratingRow
from softprompt.inference.logprobs import StepLogprobs
from softprompt.inference.requests import TextRequest
from softprompt.inference.scoring_queue import PendingInput, ScoringQueue
from softprompt.inference.submission import OnBatch, StepOutput, Submission, fail, succeed

MIN_SHARE = 8
"""The beams that each submission may run even when the batch is full."""
STEPS_BETWEEN_JOINS = 4
"""Joining costs a pass, so rows that arrive in quick succession wait to share one."""
STEPS_BETWEEN_PREFILLS = 16
"""A full pass takes as long as tens of steps, so other submissions get this many between two."""


class _Pass(NamedTuple):
    """Rows to prefill together, and the inputs that are scored from the same reading."""

    rows: list[GeneratingRow]
    to_score: list[PendingInput]


class GenerationQueue:
    """Continuous batching: a row waits, is admitted, is prefilled, and runs until it ends.

    Inputs to score that share a row's text join its prefill, so that the text is read only once.
    Those that the pass has no room for, or whose pass fails, go to `scoring`.
    """

    def __init__(
        self,
        runner: engine.ModelRunner,
        budget: DecodeBudget,
        new_batch: Callable[[], engine.DecodeBatch],
        scoring: ScoringQueue,
        on_batch: OnBatch,
    ) -> None:
        self._scoring = scoring
        self._on_batch = on_batch
        self._runner = runner
        self._budget = budget
        self._new_batch = new_batch
        self._batch = new_batch()
        self._waiting: dict[Submission, deque[GeneratingRow]] = {}
        self._prefills: deque[_Pass] = deque()  # Admitted rows, in passes.
        self._running: dict[engine.SequenceGroup, GeneratingRow] = {}
        self._steps_since_join = 0
        self._steps_since_prefill = 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self._prefills or self._running)

    def add(
        self,
        submission: Submission,
        requests: Sequence[tuple[int, TextRequest]],
        to_score: Sequence[PendingInput],
    ) -> list[PendingInput]:
        """Queue requests, each with its index in the submission.

        Of the submission's inputs `to_score`, return those that share no request's text.
        """
        rows = [self._new_row(submission, index, request) for index, request in requests]
        groups: list[list[GeneratingRow]] = []
        unshared: list[PendingInput] = []
        for indices in engine.text_groups(self._runner, _model_inputs(rows, to_score)):
            group, group_to_score = _pick(rows, to_score, indices)
            if group:
                group[0].to_score = group_to_score
                groups.append(group)
            else:
                unshared += group_to_score
        # Rows of like length run together, so that little of the cache is padding. The tasks that
        # share a text stay side by side, or it would be read again for each.
        groups.sort(key=lambda group: group[0].num_keys)
        self._waiting[submission] = deque(chain.from_iterable(groups))
        return unshared

    def step(self) -> list[StepOutput]:
        """Give the running rows a token, and start those that there is now room for."""
        outputs: list[StepOutput] = []
        served = {row.submission for row in self._running.values()}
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
        if passes:
            served |= {row.submission for row in passes[0].rows}
        earlier = self._earlier_pass(served)
        self._prefills += passes[1:]
        for prefill_pass in (*passes[:1], *earlier):
            try:
                self._prefill(prefill_pass, outputs)
            except Exception as error:
                self._restart(error, outputs)
        return outputs

    def _new_row(self, submission: Submission, index: int, request: TextRequest) -> GeneratingRow:
        options = request.generation.options
        input_keys = self._runner.num_keys(request.generation.row)
        num_keys = input_keys + options.num_beams * options.max_new_tokens
        return GeneratingRow(submission, index, request, num_keys, request.generation.bucket)

    def _drop_cancelled(self) -> None:
        for submission in [s for s in self._waiting if s.cancelled]:
            del self._waiting[submission]
        cancelled = [group for group, row in self._running.items() if row.submission.cancelled]
        for group in cancelled:
            group.finished = True
            del self._running[group]
        if cancelled:
            self._batch.update()

    def _rows_to_prefill(self) -> list[GeneratingRow]:
        return [row for prefill_pass in self._prefills for row in prefill_pass.rows]

    def _should_decode(self) -> bool:
        """A submission's rows wait for each other's prefill, and then decode as a larger batch."""
        prefilling = {row.submission for row in self._rows_to_prefill()}
        if len(prefilling) != 1:
            return bool(self._running)
        return any(row.submission not in prefilling for row in self._running.values())

    def _earlier_pass(self, served: set[Submission]) -> list[_Pass]:
        """The next waiting pass, if it is its turn.

        Args:
            served: The submissions that get a token in this step, and that a pass would delay.
        """
        self._steps_since_prefill += 1
        if not self._prefills:
            return []
        prefilling = {row.submission for row in self._rows_to_prefill()}
        delays_others = bool(served - prefilling)
        if delays_others and self._steps_since_prefill < STEPS_BETWEEN_PREFILLS:
            return []
        self._steps_since_prefill = 0
        return [self._prefills.popleft()]

    def _passes_to_join(self) -> list[_Pass]:
        """Admit rows, if it is time to, and split them into prefill passes."""
        self._steps_since_join += 1
        # While passes wait, a step may be a long one.
        too_soon = (
            self._running and not self._prefills and self._steps_since_join < STEPS_BETWEEN_JOINS
        )
        if too_soon or not self._waiting:
            return []
        admitted = self._admit()
        if admitted:
            self._steps_since_join = 0
        return self._split_into_passes(admitted)

    def _split_into_passes(self, rows: list[GeneratingRow]) -> list[_Pass]:
        """The inputs that share the rows' texts count towards each pass's tokens."""
        to_score: list[PendingInput] = []
        for row in rows:
            to_score += row.to_score
            row.to_score = []  # A row that has to start again mustn't have them scored twice.

        passes = []
        left_over: list[PendingInput] = []
        for batch in engine.batches(self._runner, _model_inputs(rows, to_score)):
            prefill_pass = _pick(rows, to_score, batch)
            if prefill_pass.rows:
                passes.append(prefill_pass)
            else:
                left_over += prefill_pass.to_score
        self._scoring.add(left_over)
        return passes

    def _admit(self) -> list[GeneratingRow]:
        """Take as many waiting rows as the budget allows."""
        budget = self._budget
        load = DecodeLoad([*self._running.values(), *self._rows_to_prefill()])
        worth_filling = self._worth_filling(load)
        admitted: list[GeneratingRow] = []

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

    def _worth_filling(self, load: DecodeLoad) -> bool:
        """A batch that is over half full waits until it has room for many rows, or for all."""
        num_waiting = sum(map(len, self._waiting.values()))
        if load.beams > self._budget.beams // 2 and load.beams + num_waiting > self._budget.beams:
            return False
        return load.keys <= self._budget.keys // 2 or num_waiting <= MIN_SHARE

    def _prefill(self, prefill_pass: _Pass, outputs: list[StepOutput]) -> None:
        rows = [row for row in prefill_pass.rows if not row.submission.cancelled]
        to_score = [item for item in prefill_pass.to_score if not item.submission.cancelled]
        if not rows:
            self._scoring.add(to_score)
            return
        self._on_batch("prefill", len(rows))
        try:
            groups = [engine.SequenceGroup(row.request.generation) for row in rows]
            logits, scored_states = self._read(groups, to_score)
        except Exception as error:
            self._retry_or_fail(_Pass(rows, to_score), error, outputs)
            return
        if to_score:
            outputs += self._scoring.score(to_score, scored_states)
        self._running.update(zip(groups, rows, strict=True))
        if any(row.num_beams > 1 for row in rows):
            logits = logits[[n for n, row in enumerate(rows) for _ in range(row.num_beams)]]
        self._choose_tokens(groups, logits, outputs)

    def _read(
        self, groups: Sequence[engine.SequenceGroup], to_score: Sequence[PendingInput]
    ) -> tuple[Tensor, engine.HiddenStates | None]:
        """Run a pass, for the groups' `[groups, vocabulary]` logits and the inputs' states."""
        if not to_score:
            return self._batch.prefill(groups), None
        assert isinstance(self._batch, engine.PackedDecodeBatch)  # No other runner shares texts.
        prefill = self._batch.prefill_with(groups, [pending.model_input for pending in to_score])
        return prefill.logits, prefill.scored_states

    def _retry_or_fail(self, failed: _Pass, error: Exception, outputs: list[StepOutput]) -> None:
        """Smaller passes find the row that is at fault, or a size that fits in memory."""
        rows = failed.rows
        if failed.to_score:
            self._scoring.add(failed.to_score)
            self._prefills.appendleft(_Pass(rows, []))
        elif len(rows) == 1:
            outputs.append(fail(rows[0].submission, rows[0].index, error))
        else:
            middle = len(rows) // 2
            self._prefills.extendleft([_Pass(rows[middle:], []), _Pass(rows[:middle], [])])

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


def _model_inputs(
    rows: Sequence[GeneratingRow], to_score: Sequence[PendingInput]
) -> list[engine.ModelInput]:
    """The rows' inputs, and then those to score."""
    inputs = [row.request.generation.row for row in rows]
    return inputs + [pending.model_input for pending in to_score]


def _pick(
    rows: Sequence[GeneratingRow], to_score: Sequence[PendingInput], indices: Sequence[int]
) -> _Pass:
    """The rows and the inputs to score that are at these indices of `_model_inputs`."""
    picked_rows = [rows[index] for index in indices if index < len(rows)]
    picked_inputs = [to_score[index - len(rows)] for index in indices if index >= len(rows)]
    return _Pass(picked_rows, picked_inputs)


def _requested_logprobs(rows: Sequence[GeneratingRow], logits: Tensor) -> StepLogprobs | None:
    """A step's log-probabilities, for the rows whose submissions want them."""
    counts: dict[int, int] = {}
    first_beam = 0
    for row in rows:
        if row.submission.top_logprobs is not None and row.num_beams == 1:
            counts[first_beam] = row.submission.top_logprobs
        first_beam += row.num_beams
    return StepLogprobs(logits, counts) if counts else None
