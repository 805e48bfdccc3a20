"""A small pass as one tile of attention, in a form that a CUDA graph can hold."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.attention import Pass, Plan
from softprompt.engine.cache import Keys
from softprompt.engine.forest import Array, Spans
from softprompt.engine.graphs import Input, rounded
from softprompt.engine.stack import Stack
from softprompt.engine.tiles import Tiles, Tiling
from softprompt.engine.transfer import send

MOST_PAIRS = 3 * 2**21
"""Of a query and a key. Past this, the pairs that tiles would leave out cost more than calls."""


def suits(stack: Stack, queries: int, spans: Mapping[str, Sequence[Spans]]) -> bool:
    keys = max(sum(len(part.first) for part in parts) for parts in spans.values())
    return queries * keys <= MOST_PAIRS and stack.graphs.usable()


def run(
    stack: Stack,
    embeddings: Tensor,
    positions: Array,
    spans: Mapping[str, Sequence[Spans]],
    given: Mapping[str, Sequence[Tensor]],
    memory: Tensor | None,
    record: bool,
) -> tuple[Tensor, dict[str, Keys]]:
    """The tokens' states, and each site's keys. `spans` are those of given and computed keys."""
    # The extra queries repeat the last one, and the extra keys are seen by none.
    queries = _padded([np.arange(len(positions)), positions], "edge")
    inputs = {"embeddings": Input(embeddings, (0,)), "queries": Input(send(queries, stack.device))}
    if memory is not None:
        inputs["memory"] = Input(memory, (0,))
    tables = {}
    for site, parts in spans.items():
        tables[site] = np.hstack([_padded([p.first, p.last, p.positions]) for p in parts])
        inputs[f"{site} spans"] = Input(send(tables[site], stack.device))
        if blocks := given[site]:
            inputs[f"{site} given"] = Input(torch.cat(list(blocks), 2).to(stack.device), (2,))
    work = partial(_work, stack, list(spans), record)
    states, *recorded = stack.graphs.run(work, record, inputs, len(positions))
    keys = {site: Keys(Spans(*tables[site]), recorded[n : n + 1]) for n, site in enumerate(spans)}
    return states[: len(positions)], keys


def _padded(rows: list[Array], mode: Any = "constant") -> Array:
    return np.pad(rows, [(0, 0), (0, rounded(len(rows[0])) - len(rows[0]))], mode)


def _work(stack: Stack, sites: list[str], record: bool, inputs: dict[str, Tensor]) -> list[Tensor]:
    asking, positions = inputs["queries"]
    plans = {}
    for site in sites:
        first, last, seen_at = inputs[f"{site} spans"][:, None]
        whole = Tiling([Tiles.of(asking[None], positions[None], first, last, seen_at)])
        given = [inputs[name].unbind() for name in [f"{site} given"] if name in inputs]
        plans[site] = Plan(whole, given, [] if record else None)
    states = stack(inputs["embeddings"], positions, Pass(plans), inputs.get("memory"))
    return [states, *(torch.cat(plan.record) for plan in plans.values() if plan.record)]
