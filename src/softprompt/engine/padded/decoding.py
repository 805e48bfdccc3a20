"""Generation on the padded runner, with the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from softprompt.engine.batching import batches
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.padded import cache as padded_cache
from softprompt.engine.padded.cache import CacheAbilities
from softprompt.engine.padded.rows import stack_prefixes
from softprompt.engine.padded.runner import PaddedRunner
from softprompt.engine.padded.stack import Encoded, Mask
from softprompt.engine.runner import ModelInput
from softprompt.engine.sequence import SequenceGroup
from softprompt.engine.transfer import select, to_device
from softprompt.tasks import TokenIds

FREE_PADDING = 4096
"""Batches are joined if no more than half of the result is padding, or no more than this."""


@dataclass
class _CachedRows:
    """Rows that share one of transformers' caches, and so one call of the model in each step."""

    groups: list[SequenceGroup]
    cache: Cache
    mask: Mask
    """`[beams, columns]`"""
    encoded: Encoded | None

    def select(self, beams: Sequence[int], device: torch.device) -> None:
        """Make the cache's rows copies of these rows of it."""
        if list(beams) == list(range(len(self.mask))):
            return
        index = to_device(beams, device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[beams]
        if self.encoded is not None:
            self.encoded = self.encoded.select(index.to(self.encoded.states.device))

    def beam_slices(self) -> list[range]:
        """Each group's rows of the cache."""
        stops = np.cumsum([group.num_beams for group in self.groups])
        return [range(stop - g.num_beams, stop) for g, stop in zip(self.groups, stops, strict=True)]

    def trim(self) -> None:
        """Drop the columns that only finished rows used."""
        width = self.mask.shape[1] - int(self.mask.any(0).argmax())
        if width < self.mask.shape[1]:
            padded_cache.trim(self.cache, width)
            self.mask = self.mask[:, -width:]

    def is_worth_joining(self, other: "_CachedRows") -> bool:
        width = max(self.mask.shape[1], other.mask.shape[1])
        num_keys = int(self.mask.sum() + other.mask.sum())
        padding = width * (len(self.mask) + len(other.mask)) - num_keys
        return padding <= max(num_keys, FREE_PADDING)

    def join(self, other: "_CachedRows") -> None:
        width = max(self.mask.shape[1], other.mask.shape[1])
        padded_cache.join(self.cache, other.cache, width)
        masks = [np.pad(m, [(0, 0), (width - m.shape[1], 0)]) for m in (self.mask, other.mask)]
        self.mask = np.concatenate(masks)
        self.groups += other.groups


class PaddedDecodeBatch:
    """Decodes with the model's own cache, as `generate` does, but rows may join and leave."""

    def __init__(self, runner: PaddedRunner, abilities: CacheAbilities) -> None:
        assert runner.decoder is not None
        self._runner = runner
        self._decoder = runner.decoder
        self._abilities = abilities
        self._running: list[_CachedRows] = []
        self._joining: list[_CachedRows] = []

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        runner = self._runner
        if all(group.options.max_new_tokens == 1 for group in groups):
            return runner.first_token_logits([group.request.row for group in groups])
        soft_tokens = SoftTokens()
        rows = []
        for group in groups:
            [(row, _)], _ = runner.reads(group.request.row, soft_tokens)
            rows.append(row)

        joining = []
        order: list[int] = []
        states = []
        num_new_tokens = max(group.options.max_new_tokens for group in groups)
        for indices in runner.split_to_prefill(rows, num_new_tokens, self._abilities):
            batch = [rows[index] for index in indices]
            encoded = runner.encode(batch, soft_tokens)
            token_ids = [row.decoder_ids for row in batch]
            prefixes = stack_prefixes(batch, "decoder")
            decoded = self._decoder.prefill(token_ids, soft_tokens, encoded, prefixes)
            assert decoded.cache is not None
            members = [groups[index] for index in indices]
            joining.append(_CachedRows(members, decoded.cache, decoded.mask, encoded))
            order += indices
            states.append(decoded.states[:, -1].clone())  # A view would keep the rest alive.
        logits = runner.head(select(torch.cat(states), np.argsort(order)))
        self._joining += joining
        return logits

    def decode(self) -> tuple[list[SequenceGroup], Tensor]:
        groups: list[SequenceGroup] = []
        states = []
        for rows in self._running:
            pairs = zip(rows.groups, rows.beam_slices(), strict=True)
            parents = [beams[parent] for group, beams in pairs for parent in group.parents]
            rows.select(parents, self._decoder.device)
            token_ids = [beam[-1] for group in rows.groups for beam in group.beams]
            decoded = self._decoder.decode(token_ids, rows.cache, rows.mask, rows.encoded)
            rows.mask = decoded.mask
            groups += rows.groups
            states.append(decoded.states[:, -1])
        return groups, self._runner.head(torch.cat(states))

    def update(self) -> None:
        self._running = [rows for rows in self._running if self._keep(rows, rows.beam_slices())]
        while self._joining:
            rows = self._joining.pop(0)
            # A row that has just been read is in the cache once, whatever its number of beams.
            beams = [[index] * group.num_beams for index, group in enumerate(rows.groups)]
            if self._keep(rows, beams):
                self._add(rows)

    def _keep(self, rows: _CachedRows, beams_of_groups: Sequence[Sequence[int]]) -> bool:
        """Keep the given beams of the groups that haven't finished. Say whether there are any."""
        pairs = zip(rows.groups, beams_of_groups, strict=True)
        kept = [beam for group, beams in pairs if not group.finished for beam in beams]
        if not kept:
            return False
        rows.select(kept, self._decoder.device)
        rows.groups = [group for group in rows.groups if not group.finished]
        if self._can_join(rows):
            rows.trim()
        return True

    def _add(self, rows: _CachedRows) -> None:
        if self._can_join(rows):
            for running in self._running:
                if running.is_worth_joining(rows):
                    running.join(rows)
                    return
        self._running.append(rows)

    def _can_join(self, rows: _CachedRows) -> bool:
        joins = self._abilities.joins and not self._runner.runs_rows_alone
        return joins and padded_cache.is_joinable(rows.cache)


class UncachedDecodeBatch:
    """Reads every sequence again in each step, for a model that has no cache that works."""

    def __init__(self, runner: PaddedRunner) -> None:
        self._runner = runner
        self._running: list[SequenceGroup] = []
        self._joining: list[SequenceGroup] = []

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        logits = self._runner.first_token_logits([group.request.row for group in groups])
        self._joining += groups
        return logits

    def decode(self) -> tuple[list[SequenceGroup], Tensor]:
        groups = list(self._running)
        rows = [_continued(group.request.row, beam) for group in groups for beam in group.beams]
        order: list[int] = []
        logits = []
        for batch in batches(self._runner, rows):
            logits.append(self._runner.first_token_logits([rows[index] for index in batch]))
            order += batch
        return groups, select(torch.cat(logits), np.argsort(order))

    def update(self) -> None:
        self._running = [group for group in self._running + self._joining if not group.finished]
        self._joining = []


def _continued(row: ModelInput, new_ids: TokenIds) -> ModelInput:
    prompt, example = row
    if example.decoder_start_ids:
        example = replace(example, decoder_start_ids=example.decoder_start_ids + new_ids)
    else:
        example = replace(example, tokens=example.tokens + new_ids)
    return ModelInput(prompt, example)
