"""Scores and losses of given answers. All of the library's label arithmetic is here.

`scores` runs the backbone and hands its hidden states to `label_scores`. Another kind of answer
is another function from those states to scores, with a loss to go with it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint as with_checkpoint

from softprompt.encoders import Prompt
from softprompt.engine.forest import Array
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner
from softprompt.engine.transfer import to_device

MAX_KEPT_LOGITS = 2**27
"""How many log-probabilities are kept for a backward pass (512 MB). Others are recomputed."""


@dataclass(frozen=True)
class _AnswerTokens:
    """Every token of every answer of every row, end to end. Each array is `[answer tokens]`.

    Attributes:
        token_ids: The token. The id `-1 - i` stands for row `i` of `label_vectors`.
        row_index: The row that it belongs to.
        label_index: The label whose score it adds to.
        weights: Its share in that score, which averages over synonyms and perhaps over tokens.
        num_candidates: How many answers compete in its row, if the row's scores may all be off by
            one constant, and otherwise 0.
        label_vectors: The `[labels, features]` vectors of each prompt that has them.
    """

    token_ids: Array
    row_index: Array
    label_index: Array
    weights: NDArray[np.float64]
    num_candidates: Array
    label_vectors: list[Tensor]


def scores(runner: ModelRunner, rows: Sequence[ModelInput], checkpoint: bool = False) -> Tensor:
    """Score the rows' answers in one pass.

    Args:
        runner: The backbone, packed or padded.
        rows: Rows of any tasks. `batches` splits many rows into passes.
        checkpoint: Whether the backward pass recomputes activations instead of keeping them.

    Returns:
        `[rows, labels]`: each label's score up to a constant per row, and -inf where a row has
        fewer labels. A row with targets has one column: the mean log-probability of their tokens.
    """
    return label_scores(runner, rows, runner.forward(rows, checkpoint))


def label_scores(runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates) -> Tensor:
    """From the rows' hidden states to their `scores`."""
    tokens = _flatten_answers(rows)
    token_scores = _score_tokens(runner, hidden, tokens)  # [answer tokens]
    return _sum_by_label(token_scores, tokens, len(rows))


def losses(rows: Sequence[ModelInput], row_scores: Tensor) -> Tensor:
    """From `[rows, labels]` scores to each row's loss.

    A row with labels has the KL divergence from its target probabilities, which is the
    cross-entropy if one label has them all. A row with targets has their negative log-probability.
    """
    probs = np.zeros(row_scores.shape, np.float32)
    for index, (_, example) in enumerate(rows):
        if example.target_probs:
            probs[index, : len(example.target_probs)] = example.target_probs
        else:
            probs[index, example.gold] = 1
    target_probs = to_device(probs, row_scores.device)  # [rows, labels]
    has_labels = to_device([bool(row.example.labels) for row in rows], row_scores.device)

    normalisers = row_scores.logsumexp(1).where(has_labels, 0)  # [rows]
    finite_scores = row_scores.where(target_probs > 0, 0)  # Since 0 x -inf is NaN.
    terms = torch.xlogy(target_probs, target_probs) - target_probs * finite_scores
    return normalisers + terms.sum(1)


def _flatten_answers(rows: Sequence[ModelInput]) -> _AnswerTokens:
    token_ids: list[int] = []
    label_vectors: list[Tensor] = []
    vector_offsets: dict[Prompt, int] = {}
    # These have one entry for each answer.
    lengths, row_index, label_index, weights, num_candidates = [], [], [], [], []
    for index, (prompt, example) in enumerate(rows):
        if prompt.label_vectors is not None and prompt not in vector_offsets:
            vector_offsets[prompt] = sum(map(len, label_vectors))
            label_vectors.append(prompt.label_vectors)
        vector_offset = vector_offsets.get(prompt)
        labels = example.labels or (0,) * len(example.answers)
        num_synonyms = Counter(labels)
        averages_tokens = example.mean or not example.labels
        needs_normalisers = averages_tokens or example.absolute
        for answer, label in zip(example.answers, labels, strict=True):
            token_ids += answer if vector_offset is None else [answer[0] - vector_offset]
            lengths.append(len(answer))
            row_index.append(index)
            label_index.append(label)
            weights.append(1 / num_synonyms[label] / (len(answer) if averages_tokens else 1))
            num_candidates.append(0 if needs_normalisers else len(labels))
    return _AnswerTokens(
        token_ids=np.array(token_ids),
        row_index=np.repeat(row_index, lengths),
        label_index=np.repeat(label_index, lengths),
        weights=np.repeat(weights, lengths),
        num_candidates=np.repeat(num_candidates, lengths),
        label_vectors=label_vectors,
    )


def _score_tokens(runner: ModelRunner, hidden: HiddenStates, tokens: _AnswerTokens) -> Tensor:
    """`[answer tokens]`: each token's log-probability, or only its logit where that will do."""
    is_vector = tokens.token_ids < 0
    cancels = _normaliser_cancels(hidden, tokens)
    vector_tokens = np.flatnonzero(is_vector)
    logit_tokens = np.flatnonzero(cancels & ~is_vector)
    softmax_tokens = np.flatnonzero(~cancels & ~is_vector)
    # Sorted by state, so that each chunk of states serves one range of tokens.
    softmax_tokens = softmax_tokens[np.argsort(hidden.answer_index[softmax_tokens], kind="stable")]

    parts = []
    if len(vector_tokens):
        states, state_index = _distinct_states(hidden, vector_tokens)
        logits = runner.head.against(states, torch.cat(tokens.label_vectors))  # [states, vectors]
        parts.append(_select_cells(logits, state_index, -1 - tokens.token_ids[vector_tokens]))
    if len(logit_tokens):
        states, state_index = _distinct_states(hidden, logit_tokens)
        distinct_ids, id_index = np.unique(tokens.token_ids[logit_tokens], return_inverse=True)
        logits = runner.head(states, to_device(distinct_ids, states.device))  # [states, ids]
        parts.append(_select_cells(logits, state_index, id_index))
    if len(softmax_tokens):
        states, state_index = _distinct_states(hidden, softmax_tokens)
        parts += _log_probs(runner, states, state_index, tokens.token_ids[softmax_tokens])

    order = np.concatenate([vector_tokens, logit_tokens, softmax_tokens])
    return _select(torch.cat(parts), np.argsort(order))


def _normaliser_cancels(hidden: HiddenStates, tokens: _AnswerTokens) -> NDArray[np.bool_]:
    """`[answer tokens]`: whether all of the row's answers read the token's state.

    That state's log-sum-exp over the vocabulary is then in every label's score, and the softmax
    over labels cancels it. So only the labels' own logits are needed there.
    """
    row_and_state = tokens.row_index * len(hidden.states) + hidden.answer_index
    _, pair_index, answers_per_pair = np.unique(
        row_and_state, return_inverse=True, return_counts=True
    )
    return answers_per_pair[pair_index] == tokens.num_candidates


def _log_probs(
    runner: ModelRunner, states: Tensor, state_index: Array, token_ids: Array
) -> list[Tensor]:
    """The log-probability of each of `token_ids` at its state, in chunks of states.

    Each state has a vocabulary of logits, so they are never all held at once.
    `state_index` is sorted.
    """

    def of_chunk(chunk: Tensor, chunk_index: Array, chunk_ids: Array) -> Tensor:
        log_probs = runner.head(chunk).log_softmax(1)  # [chunk, vocabulary]
        return _select_cells(log_probs, chunk_index, chunk_ids)

    chunk_size = max(runner.max_batch_tokens // 8, 1)
    max_kept_states = MAX_KEPT_LOGITS // len(runner.embedding.weight)
    parts = []
    start = 0
    for chunk in states.split(chunk_size):
        stop = start + len(chunk)
        chunk_tokens = slice(*np.searchsorted(state_index, [start, stop]))
        arguments = (chunk, state_index[chunk_tokens] - start, token_ids[chunk_tokens])
        if torch.is_grad_enabled() and stop > max_kept_states:
            parts.append(with_checkpoint(of_chunk, *arguments, use_reentrant=False))
        else:
            parts.append(of_chunk(*arguments))
        start = stop
    return parts


def _sum_by_label(token_scores: Tensor, tokens: _AnswerTokens, num_rows: int) -> Tensor:
    """From `[answer tokens]` scores to `[rows, labels]`, with -inf where a row has no label."""
    device = token_scores.device
    num_labels = int(tokens.label_index.max()) + 1
    cell_index = tokens.row_index * num_labels + tokens.label_index  # [answer tokens]
    empty_table = np.full(num_rows * num_labels, -np.inf, np.float32)
    empty_table[cell_index] = 0
    weighted = token_scores * to_device(tokens.weights, device, torch.float32)
    table = to_device(empty_table, device).index_add(0, to_device(cell_index, device), weighted)
    return table.view(num_rows, num_labels)


def _distinct_states(hidden: HiddenStates, token_index: Array) -> tuple[Tensor, Array]:
    """The `[states, hidden]` that predict some answer tokens, and which is each token's."""
    distinct, state_index = np.unique(hidden.answer_index[token_index], return_inverse=True)
    return _select(hidden.states, distinct), state_index


def _select(tensor: Tensor, index: Array) -> Tensor:
    return tensor.index_select(0, to_device(index, tensor.device))


def _select_cells(matrix: Tensor, row_index: Array, column_index: Array) -> Tensor:
    """`matrix[row_index, column_index]`, whose own backward pass isn't deterministic on a CPU."""
    return _select(matrix.flatten(), row_index * matrix.shape[1] + column_index)
