"""Scores and losses of given answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.forest import Array
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.transfer import to_device


def batches(runner: ModelRunner, rows: Sequence[ModelInput]) -> Iterator[list[int]]:
    """Split rows into passes of bounded size, keeping each prompt's rows together."""
    by_prompt: dict[object, list[int]] = {}
    for index, row in enumerate(rows):
        by_prompt.setdefault(row.prompt, []).append(index)
    order = list(chain.from_iterable(by_prompt.values()))
    # A row that repeats the one before it, as further samples do, is computed only once.
    pairs = pairwise([None, *(rows[index] for index in order)])
    costs = [runner.num_tokens(row.example) if row and row != last else 1 for last, row in pairs]
    return (order[part] for part in split(costs, runner.max_batch_tokens))


def split(costs: Sequence[int], budget: int) -> Iterator[slice]:
    """Runs that each cost at most `budget`, unless a single item costs more."""
    start = total = 0
    for index, cost in enumerate(costs):
        if index > start and total + cost > budget:
            yield slice(start, index)
            start, total = index, 0
        total += cost
    if costs:
        yield slice(start, len(costs))


def scores(runner: ModelRunner, rows: Sequence[ModelInput]) -> Tensor:
    """`[rows, labels]`: each label's score up to a constant per row, and -inf for no label.

    A row with targets has one column: the mean log-probability of their tokens.
    """
    reading = runner.forward(rows)
    width = max(max(row.example.labels, default=0) for row in rows) + 1
    tokens: list[int] = []
    cells, weights, lengths, rivals = [], [], [], []
    vectors: list[Tensor] = []
    offsets: dict[Prompt, int] = {}
    for index, (prompt, example) in enumerate(rows):
        if prompt.label_vectors is not None and prompt not in offsets:
            offsets[prompt] = sum(map(len, vectors))
            vectors.append(prompt.label_vectors)
        labels = example.labels or (0,) * len(example.answers)
        synonyms, mean = Counter(labels), example.mean or not example.labels
        for answer, label in zip(example.answers, labels, strict=True):
            tokens += [answer[0] - offsets[prompt]] if prompt in offsets else answer
            cells.append(index * width + label)
            weights.append(1 / synonyms[label] / (len(answer) if mean else 1))
            lengths.append(len(answer))
            rivals.append(0 if mean or example.absolute else len(example.labels))
    cell, weight, rival = (np.repeat(values, lengths) for values in (cells, weights, rivals))

    # Where all of a row's labels are read at one place, the softmax over labels cancels that
    # place's normaliser. Only the labels' own logits are needed there.
    pairs = cell // width * len(reading.nodes) + reading.answer_index
    _, inverse, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    cancels = counts[inverse] == rival

    device, token = reading.states.device, np.array(tokens)
    total = np.full(len(rows) * width, -np.inf, np.float32)
    total[cell] = 0
    result = to_device(total, device)
    learned = token < 0
    for chosen, read in (
        (learned, partial(_learned_logits, vectors)),
        (cancels & ~learned, _logits),
        (~cancels, _log_probabilities),
    ):
        at = np.flatnonzero(chosen)
        at = at[np.argsort(reading.answer_index[at], kind="stable")]
        if len(at):
            values = read(runner, reading.states, reading.answer_index[at], token[at])
            share = to_device(weight[at], device, torch.float32)
            result = result.index_add(0, to_device(cell[at], device), values * share)
    return result.view(len(rows), width)


def losses(rows: Sequence[ModelInput], table: Tensor) -> Tensor:
    """Each row's loss, from its `scores`."""
    shares = np.zeros(table.shape, np.float32)
    for own, (_, example) in zip(shares, rows, strict=True):
        if example.target_probs:
            own[: len(example.target_probs)] = example.target_probs
        else:
            own[example.gold] = 1
    wanted = to_device(shares, table.device)
    classifies = to_device([bool(row.example.labels) for row in rows], table.device)
    # The KL divergence, which is the cross-entropy where one label has it all.
    terms = torch.xlogy(wanted, wanted) - wanted * table.where(wanted > 0, 0)
    return table.logsumexp(1) * classifies + terms.sum(1)


def _logits(
    runner: ModelRunner, states: Tensor, positions_in_output: Array, tokens: Array
) -> Tensor:
    needed, rows = np.unique(positions_in_output, return_inverse=True)
    wanted, columns = np.unique(tokens, return_inverse=True)
    logits = runner.head(_pick(states, needed), to_device(wanted, states.device))
    return _pick(logits, rows, columns)


def _learned_logits(
    vectors: list[Tensor],
    runner: ModelRunner,
    states: Tensor,
    positions_in_output: Array,
    tokens: Array,
) -> Tensor:
    needed, rows = np.unique(positions_in_output, return_inverse=True)
    return _pick(runner.head.against(_pick(states, needed), torch.cat(vectors)), rows, -1 - tokens)


def _log_probabilities(
    runner: ModelRunner, states: Tensor, positions_in_output: Array, tokens: Array
) -> Tensor:
    """`positions_in_output` is sorted. A few are taken at a time, as each has a vocabulary of logits."""
    needed, rows = np.unique(positions_in_output, return_inverse=True)
    step, parts = runner.max_batch_tokens // 8, []
    for start in range(0, len(needed), step):
        low, high = np.searchsorted(rows, [start, start + step])
        logits = runner.head(_pick(states, needed[start : start + step]))
        parts.append(_pick(logits.log_softmax(1), rows[low:high] - start, tokens[low:high]))
    return torch.cat(parts)


def _pick(tensor: Tensor, *indices: Array) -> Tensor:
    return tensor[tuple(to_device(np.stack(indices), tensor.device))]
