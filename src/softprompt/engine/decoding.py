"""Generate for many rows at once: finished rows leave the batch, and waiting rows join it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from softprompt.engine.attention import AttentionMetadata, ForwardContext
from softprompt.engine.kv_cache import KVCache, KVCaches
from softprompt.engine.runner import ModelRunner
from softprompt.engine.sampling import Decode, GenerationRequest, SequenceGroup, advance
from softprompt.engine.batching import batches
from softprompt.errors import overflow
from softprompt.tasks import TokenIds


@dataclass
class DecodeBatch:
    """Rows that joined together, with the same options and inputs of like length."""

    searches: list[SequenceGroup]
    caches: dict[str, KVCache]
    logits: Tensor  # [rows, beams, vocabulary]

    def advance(self) -> None:
        if self.logits[..., 0].isnan().any():
            raise overflow()
        if (parents := advance(self.searches, self.logits)) is not None:
            for cache in self.caches.values():
                cache.reorder(parents)

    def keep_unanswered(self) -> bool:
        """Drop the rows that have ended or were cancelled, and say whether any are left."""
        live = [search.answer is None for search in self.searches]
        rows = sum(live)
        holes = [index for index in range(rows) if not live[index]]
        fillers = [index for index in range(rows, len(live)) if live[index]]
        for cache in self.caches.values() if rows < len(live) else ():
            cache.shrink(rows, holes, fillers)
        for hole, filler in zip(holes, fillers, strict=True):
            self.searches[hole] = self.searches[filler]
        del self.searches[rows:]
        return rows > 0


class Scheduler:
    """A running batch, which rows may join between any two steps."""

    def __init__(self, runner: ModelRunner, decode: Decode) -> None:
        self._backbone, self._decode = runner, decode
        self._most_keys = runner.max_cache_tokens()
        self._waiting: deque[SequenceGroup] = deque()
        self._cohorts: list[DecodeBatch] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._cohorts)

    def add(self, requests: Sequence[GenerationRequest]) -> list[SequenceGroup]:
        forced = len(self._backbone.spec.decoder_start_ids[1:])
        searches = [SequenceGroup(request, self._decode, forced) for request in requests]
        self._waiting += sorted(searches, key=_footprint)
        return searches

    def step(self) -> None:
        """Give every running row its next token, after admitting those that there is room for."""
        self._cohorts = [cohort for cohort in self._cohorts if cohort.keep_unanswered()]
        if self._cohorts:
            _step(self._backbone, self._cohorts)
        self._cohorts += _start(self._backbone, self._admit())
        for cohort in self._cohorts:
            cohort.advance()
        self._cohorts = [cohort for cohort in self._cohorts if cohort.keep_unanswered()]

    def _admit(self) -> list[SequenceGroup]:
        most_beams, most_keys = self._backbone.max_batch_tokens // 16, self._most_keys
        live = [search for cohort in self._cohorts for search in cohort.searches]
        beams, keys = sum(len(search.beams) for search in live), sum(map(_footprint, live))
        joining: list[SequenceGroup] = []
        # Joining costs a pass of its own, so wait until there is room for many, or for all.
        if (beams > most_beams // 2 and beams + len(self._waiting) > most_beams) or (
            keys > most_keys // 2 and len(self._waiting) > 8
        ):
            return joining
        while self._waiting and beams < most_beams:
            # Further samples of a row may overdraw, since they then share its reading.
            repeats = bool(joining) and joining[-1].request.row == self._waiting[0].request.row
            if keys >= most_keys * (1 + repeats):
                break
            if (search := self._waiting.popleft()).answer is None:
                joining.append(search)
                beams, keys = beams + len(search.beams), keys + _footprint(search)
        return joining


def generate(
    runner: ModelRunner, requests: Sequence[GenerationRequest], decode: Decode
) -> list[TokenIds]:
    """Each request's new tokens, with its end token if it reached one."""
    decoding = Scheduler(runner, decode)
    searches = decoding.add(requests)
    while decoding.busy:
        decoding.step()
    return [search.answer or () for search in searches]


def _footprint(search: SequenceGroup) -> int:
    """How many keys a row may come to hold."""
    options = search.request.options
    return len(search.request.row.example.tokens) + options.num_beams * options.max_new_tokens


def _start(runner: ModelRunner, joining: list[SequenceGroup]) -> Iterator[DecodeBatch]:
    """Read the rows' inputs as a forest, and give each row the keys that its last token saw."""
    rows = [search.request.row for search in joining]
    for batch in batches(runner, rows):
        searches = [joining[index] for index in batch]
        goes_on = any(search.request.options.max_new_tokens > 1 for search in searches)
        prefill = runner.prefill([rows[index] for index in batch], goes_on)
        for members in _alike(searches):
            beams, caches = searches[members[0]].request.options.num_beams, {}
            for site, keys in prefill.key_values.items():
                seen = [prefill.key_index[site][index] for index in members]
                caches[site] = KVCache(keys, seen, beams, grows=site == "decoder")
            first = prefill.logits[members][:, None].expand(-1, beams, -1)
            yield DecodeBatch([searches[index] for index in members], caches, first)


def _alike(searches: list[SequenceGroup]) -> Iterator[list[int]]:
    groups: dict[object, list[int]] = {}
    for index, search in enumerate(searches):
        request = search.request
        size = max(len(request.row.example.tokens), 64).bit_length()
        groups.setdefault((request.options, request.eos_ids, size), []).append(index)
    return iter(groups.values())


def _step(runner: ModelRunner, cohorts: list[DecodeBatch]) -> None:
    """Run every beam's newest token in one pass."""
    stack = runner.stacks[-1]
    tokens: list[int] = []
    for cohort in cohorts:
        start = len(tokens)
        tokens += [beam[-1] for search in cohort.searches for beam in search.beams]
        for cache in cohort.caches.values():
            cache.step(slice(start, len(tokens)))
    positions = torch.cat([c.caches["decoder"].query_positions.flatten() for c in cohorts])
    plans = {
        site: AttentionMetadata(KVCaches([c.caches[site] for c in cohorts])) for site in stack.sites
    }
    embeddings = stack.embed(tokens)
    # The encoder's keys are cached, but the layers still want something to project.
    memory = embeddings.new_zeros(1, runner.stacks[0].hidden) if "cross" in plans else None
    logits = runner.head(
        stack(embeddings, positions.to(stack.device), ForwardContext(plans), memory)
    )
    for cohort in cohorts:
        own = logits[cohort.caches["decoder"].tokens]
        cohort.logits = own.unflatten(0, (len(cohort.searches), -1))
