"""Run every beam's newest token in one pass."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from softprompt.engine.attention import Pass, Plan
from softprompt.engine.backbones import Backbone
from softprompt.engine.cache import Cache, Caches
from softprompt.engine.graphs import Input
from softprompt.engine.transfer import send

MOST_COPIED = 2**31
"""A graph works on a copy of the caches. Past this many bytes, that costs more than it saves."""
Sites = Mapping[str, Cache]


def step(backbone: Backbone, cohorts: Sequence[Sites], tokens: list[int]) -> list[Tensor]:
    """Each cohort's `[rows, beams, vocabulary]` logits."""
    caches, stack = [cache for sites in cohorts for cache in sites.values()], backbone.stacks[-1]
    for cache in caches:
        cache.step()
    ids, decoders = send(tokens, stack.device), Caches([sites["decoder"] for sites in cohorts])
    size = sum(block.nbytes for cache in caches for block in cache.blocks)
    if size <= MOST_COPIED and stack.graphs.usable():
        states = _replayed(backbone, cohorts, decoders.split(ids))
    else:
        states = _states(backbone, cohorts, ids)
    return decoders.split(backbone.head(states))


def _states(backbone: Backbone, cohorts: Sequence[Sites], ids: Tensor) -> Tensor:
    stack = backbone.stacks[-1]
    positions = torch.cat([sites["decoder"].query_positions.flatten() for sites in cohorts])
    plans = {site: Plan(Caches([sites[site] for sites in cohorts])) for site in stack.sites}
    embeddings = stack.embedding(ids)
    # The encoder's keys are cached, but the layers still want something to project.
    memory = embeddings.new_zeros(1, backbone.stacks[0].hidden) if "cross" in plans else None
    return stack(embeddings, positions.to(stack.device), Pass(plans), memory)


def _replayed(backbone: Backbone, cohorts: Sequence[Sites], ids: list[Tensor]) -> Tensor:
    inputs = {}
    for index, sites in enumerate(cohorts):
        inputs[f"{index} ids"] = Input(ids[index], (0,))
        for site, cache in sites.items():
            if cache.blocks[1:]:  # As one tensor, they move in one call.
                cache.blocks = [torch.cat(cache.blocks)]
            name, used = f"{index} {site}", cache.visible.shape[2]
            inputs[f"{name} visible"] = Input(cache.visible, (0, 2))
            inputs[f"{name} queries"] = Input(cache.query_positions, (0,))
            inputs[f"{name} keys"] = Input(cache.key_positions, (0, 1))
            inputs[f"{name} block"] = Input(cache.blocks[0][..., :used, :], (2, 4))
            if cache.slots is not None:
                inputs[f"{name} slots"] = Input(cache.slots)
    outputs = backbone.stacks[-1].graphs.run(partial(_work, backbone, len(ids)), "step", inputs, 0)
    states = []
    for sites, own, newest in zip(cohorts, outputs[::2], outputs[1::2], strict=True):
        cache = sites["decoder"]
        rows, beams, used = cache.visible.shape
        cache.blocks[0][..., used - beams : used, :] = newest[:, :, :rows]
        states.append(own[:rows].flatten(0, 1))
    return torch.cat(states)


def _work(backbone: Backbone, count: int, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Each cohort's states, and the keys and values that its copy of the cache has gained."""

    def cache(name: str) -> Cache:
        visible, queries, keys = (inputs[f"{name} {n}"] for n in ("visible", "queries", "keys"))
        return Cache(visible, queries, keys, [inputs[f"{name} block"]], inputs.get(f"{name} slots"))

    sites = backbone.stacks[-1].sites
    cohorts = [{site: cache(f"{index} {site}") for site in sites} for index in range(count)]
    ids = torch.cat([inputs[f"{index} ids"].flatten() for index in range(count)])
    decoders = Caches([own["decoder"] for own in cohorts])
    pairs = zip(decoders.split(_states(backbone, cohorts, ids)), decoders.groups, strict=True)
    return [x for states, own in pairs for x in (states, own.blocks[0][..., own.slots, :])]
