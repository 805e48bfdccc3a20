"""The running batch of generation, which rows may join and leave between any two steps."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from softprompt.engine import drafts
from softprompt.engine.forest import Array
from softprompt.engine.kv_cache import CacheLayout, KVCache
from softprompt.engine.packed_base import PackedRunner, Prefill
from softprompt.engine.packing import KeyValues
from softprompt.engine.padded.decoding import PaddedDecodeBatch, UncachedDecodeBatch
from softprompt.engine.padded.runner import PaddedRunner
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.sequence import SequenceGroup
from softprompt.errors import overflow


class DecodeBatch(Protocol):
    """All that the scheduler asks of a model to generate. It holds the running rows' state."""

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Read the groups' inputs, and return their first tokens' `[groups, vocabulary]` logits.

        They run from the `decode` after the next `update`. If this fails, the batch is as it was.
        """

    def decode(self) -> tuple[list[SequenceGroup], Tensor]:
        """Read every beam's newest token. Return the groups, and `[beams, vocabulary]` logits."""

    def update(self) -> None:
        """Drop the groups that have finished, and take in those that were just prefilled."""


def new_decode_batch(runner: ModelRunner) -> DecodeBatch:
    """An empty running batch of the kind that suits the runner."""
    if isinstance(runner, PackedRunner):
        return PackedDecodeBatch(runner)
    assert isinstance(runner, PaddedRunner)
    return _ProbedDecodeBatch(runner)


class _ProbedDecodeBatch:
    """The padded runner's batch. Its cache is probed only once there is something to generate."""

    def __init__(self, runner: PaddedRunner) -> None:
        self._runner = runner

    @cached_property
    def _batch(self) -> DecodeBatch:
        abilities = self._runner.cache_abilities()
        if abilities is None:
            return UncachedDecodeBatch(self._runner)
        return PaddedDecodeBatch(self._runner, abilities)

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        return self._batch.prefill(groups)

    def decode(self) -> tuple[list[SequenceGroup], Tensor]:
        return self._batch.decode()

    def update(self) -> None:
        self._batch.update()


class PackedDecodeBatch:
    """Prefills rows as a forest, and decodes all of them in one pass, whenever they joined.

    Rows share a KV cache, and so a call of attention, whatever their tasks and sampling options.
    Only their number of beams, or a length of another order, sets them apart.

    A sequence that runs alone also reads a draft of its next tokens in the same pass. For as long
    as it then chooses those tokens, `decode` has their logits ready and needs no pass.
    """

    def __init__(self, runner: PackedRunner) -> None:
        self._runner = runner
        self._buckets: dict[tuple[int, int, int], _Bucket] = {}
        self._joining: list[_JoiningRow] = []
        # The drafted tokens that are still to be chosen, each with the logits that follow it.
        self._drafted: deque[tuple[int, Tensor]] = deque()

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        return self.prefill_with(groups, rows_to_score=()).logits

    def prefill_with(
        self, groups: Sequence[SequenceGroup], rows_to_score: Sequence[ModelInput]
    ) -> Prefill:
        """`prefill`, in one pass with rows to score that share the groups' texts."""
        needs_cache = any(group.options.max_new_tokens > 1 for group in groups)
        rows = [group.request.row for group in groups]
        prefill = self._runner.prefill(rows, keep_keys=needs_cache, rows_to_score=rows_to_score)
        # A NaN spreads through a forest's shared tiles, so none of these rows can be trusted.
        if prefill.logits[:, 0].isnan().any():
            raise overflow()
        for index, group in enumerate(groups):
            key_index = {site: by_row[index] for site, by_row in prefill.key_index.items()}
            self._joining.append(_JoiningRow(group, prefill.key_values, key_index))
        return prefill

    def decode(self) -> tuple[list[SequenceGroup], Tensor]:
        # Rows join only now, so that a cache is allocated once for the rows of several passes.
        if self._joining:
            self._discard_draft()
            self._join()
        buckets = list(self._buckets.values())
        groups = [group for bucket in buckets for group in bucket.groups]
        if self._drafted:
            token_id, logits = self._drafted[0]
            if token_id == groups[0].beams[0][-1]:
                self._drafted.popleft()
                return groups, logits
            self._discard_draft()

        draft = self._draft(groups)
        token_ids: list[int] = []
        for bucket in buckets:
            start = len(token_ids)
            token_ids += [beam[-1] for group in bucket.groups for beam in group.beams]
            token_ids += draft
            parents = [group.parents for group in bucket.groups]
            for cache in bucket.caches.values():
                cache.reorder_beams(parents)
                cache.begin_step(slice(start, len(token_ids)))
        positions = [bucket.caches["decoder"].query_positions.flatten() for bucket in buckets]
        layouts = {
            site: CacheLayout([bucket.caches[site] for bucket in buckets])
            for site in buckets[0].caches
        }
        logits = self._runner.decode(token_ids, torch.cat(positions), layouts)
        if draft:
            logits, *later_logits = logits.split(1)  # Each [1, vocabulary].
            self._drafted.extend(zip(draft, later_logits, strict=True))
        return groups, logits

    def update(self) -> None:
        for key, bucket in list(self._buckets.items()):
            if all(group.finished for group in bucket.groups):
                del self._buckets[key]
            else:
                bucket.drop_finished()
        if not self._buckets:
            self._discard_draft()
        self._joining = [row for row in self._joining if not row.group.finished]

    def _draft(self, groups: Sequence[SequenceGroup]) -> list[int]:
        """Among other rows, a draft's tokens would cost as much as theirs do."""
        if len(groups) > 1 or groups[0].num_beams > 1:
            return []
        return drafts.propose(groups[0], self._runner.stacks[-1].embedding.weight)

    def _discard_draft(self) -> None:
        for bucket in self._buckets.values():
            for cache in bucket.caches.values():
                cache.roll_back(len(self._drafted))
        self._drafted.clear()

    def _join(self) -> None:
        members: dict[tuple[int, int, int], list[_JoiningRow]] = {}
        for row in self._joining:
            members.setdefault(row.group.request.bucket, []).append(row)
        self._joining = []
        for key, rows in members.items():
            if key not in self._buckets:
                self._buckets[key] = _Bucket(rows[0].group.num_beams, list(rows[0].key_values))
            self._buckets[key].add(rows)


class _JoiningRow(NamedTuple):
    """A row that has been read. For each attention site, its pass's keys, and which it saw."""

    group: SequenceGroup
    key_values: dict[str, KeyValues]
    key_index: dict[str, Array]


class _Bucket:
    """Rows that share a KV cache at each attention site. `groups` is in the caches' order."""

    def __init__(self, num_beams: int, sites: Sequence[str]) -> None:
        self.groups: list[SequenceGroup] = []
        self.caches = {site: KVCache(num_beams, grows=site == "decoder") for site in sites}

    def add(self, rows: Sequence[_JoiningRow]) -> None:
        max_new_tokens = np.array([row.group.options.max_new_tokens for row in rows])
        passes = [list(members) for _, members in groupby(rows, lambda row: id(row.key_values))]
        for site, cache in self.caches.items():
            lengths = np.array([len(row.key_index[site]) for row in rows])
            cache.reserve(rows[0].key_values[site], lengths, max_new_tokens)
            for members in passes:
                key_index = [row.key_index[site] for row in members]
                cache.add_rows(members[0].key_values[site], key_index)
        self.groups += [row.group for row in rows]

    def drop_finished(self) -> None:
        """Move the last rows into the places of those that have finished, which copies least."""
        finished = [group.finished for group in self.groups]
        num_kept = finished.count(False)
        if num_kept == len(self.groups):
            return
        holes = [row for row in range(num_kept) if finished[row]]
        fillers = [row for row in range(num_kept, len(finished)) if not finished[row]]
        for cache in self.caches.values():
            cache.remove_rows(num_kept, holes, fillers)
        for hole, filler in zip(holes, fillers, strict=True):
            self.groups[hole] = self.groups[filler]
        del self.groups[num_kept:]
