"""Scores of words, by the backbone's own head: label words, target texts and next tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint as with_checkpoint

from softprompt.engine.forest import Array
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner
from softprompt.engine.transfer import select, select_cells, to_device

MAX_KEPT_LOGITS = 2**27
"""How many log-probabilities are kept for a backward pass (512 MB). Others are recomputed."""


@dataclass(frozen=True)
class _AnswerTokens:
    """Every token of every answer of every row, end to end. Each array is `[answer tokens]`.

    Attributes:
        token_ids: The token.
        row_index: The row that it belongs to.
        score_index: The score that it adds to, among all rows' labels laid end to end.
        weights: Its share in that score, which averages over synonyms and perhaps over tokens.
        num_candidates: How many answers compete in its row, if the row's scores may all be off by
            one constant, and otherwise 0.
    """

    token_ids: Array
    row_index: Array
    score_index: Array
    weights: NDArray[np.float64]
    num_candidates: Array


def word_scores(runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates) -> Tensor:
    """Each row's `[labels]` scores, end to end.

    A row with targets has one score: the mean log-probability of their tokens.
    """
    runner.head.require_vocabulary()
    tokens, num_scores = _flatten_answers(rows)
    token_scores = _score_tokens(runner, hidden, tokens)  # [answer tokens]
    device = token_scores.device
    # A label that training has left out of a row has no answer there, and so no chance.
    start = np.full(num_scores, -np.inf, np.float32)
    start[tokens.score_index] = 0
    weighted = token_scores * to_device(tokens.weights, device, torch.float32)
    return to_device(start, device).index_add(0, to_device(tokens.score_index, device), weighted)


def next_token_scores(
    runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates
) -> Tensor:
    """The log-probability of each row's tokens at its `token_indices`, end to end."""
    token_ids = [example.tokens[index] for _, example in rows for index in example.token_indices]
    if not token_ids:
        return hidden.input_states.float().flatten()[:0]
    return _log_probs(runner, hidden.input_states, hidden.input_index, np.array(token_ids))


def _flatten_answers(rows: Sequence[ModelInput]) -> tuple[_AnswerTokens, int]:
    """The rows' answer tokens, and how many scores they add up to."""
    token_ids: list[int] = []
    # These have one entry for each answer.
    lengths, row_index, score_index, weights, num_candidates = [], [], [], [], []
    num_scores = 0
    for index, (_, example) in enumerate(rows):
        labels = example.labels or (0,) * len(example.answers)
        num_synonyms = Counter(labels)
        averages_tokens = example.mean or not example.labels
        needs_normalisers = averages_tokens or example.absolute
        for answer, label in zip(example.answers, labels, strict=True):
            token_ids += answer
            lengths.append(len(answer))
            row_index.append(index)
            score_index.append(num_scores + label)
            weights.append(1 / num_synonyms[label] / (len(answer) if averages_tokens else 1))
            num_candidates.append(0 if needs_normalisers else len(labels))
        num_scores += example.scores_shape[0]
    tokens = _AnswerTokens(
        token_ids=np.array(token_ids),
        row_index=np.repeat(row_index, lengths),
        score_index=np.repeat(score_index, lengths),
        weights=np.repeat(weights, lengths),
        num_candidates=np.repeat(num_candidates, lengths),
    )
    return tokens, num_scores


def _score_tokens(runner: ModelRunner, hidden: HiddenStates, tokens: _AnswerTokens) -> Tensor:
    """`[answer tokens]`: each token's log-probability, or only its logit where that will do."""
    cancels = _normaliser_cancels(hidden, tokens)
    logit_tokens = np.flatnonzero(cancels)
    softmax_tokens = np.flatnonzero(~cancels)
    parts = []
    for token_index, score in ((logit_tokens, _logits), (softmax_tokens, _log_probs)):
        if len(token_index):
            state_index = hidden.answer_index[token_index]
            parts.append(score(runner, hidden.states, state_index, tokens.token_ids[token_index]))
    return select(torch.cat(parts), np.argsort(np.concatenate([logit_tokens, softmax_tokens])))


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


def _logits(runner: ModelRunner, states: Tensor, state_index: Array, token_ids: Array) -> Tensor:
    """The logit of each of `token_ids` at its state, from only those rows of the output layer."""
    distinct_states, state_index = np.unique(state_index, return_inverse=True)
    distinct_ids, id_index = np.unique(token_ids, return_inverse=True)
    logits = runner.head(select(states, distinct_states), to_device(distinct_ids, states.device))
    return select_cells(logits, state_index, id_index)


def _log_probs(runner: ModelRunner, states: Tensor, state_index: Array, token_ids: Array) -> Tensor:
    """The log-probability of each of `token_ids` at its state, in chunks of states.

    Each state has a vocabulary of logits, so they are never all held at once.
    """
    # Sorted by state, so that each chunk of states serves one range of tokens.
    order = np.argsort(state_index, kind="stable")
    token_ids = token_ids[order]
    distinct_states, state_index = np.unique(state_index[order], return_inverse=True)
    states = select(states, distinct_states)

    def of_chunk(chunk: Tensor, chunk_index: Array, chunk_ids: Array) -> Tensor:
        log_probs = runner.head(chunk).log_softmax(1)  # [chunk, vocabulary]
        return select_cells(log_probs, chunk_index, chunk_ids)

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
    return select(torch.cat(parts), np.argsort(order))
