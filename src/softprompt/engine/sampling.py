"""Choose the next token of every row at once, each by its own options.

Penalties, top-k and top-p give what transformers' logits processors do.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.sequence import BeamCandidate, SequenceGroup
from softprompt.engine.transfer import to_device

PADDING = -1


def choose_next_tokens(groups: Sequence[SequenceGroup], logits: Tensor) -> None:
    """Extend each group by a token.

    `logits` is `[beams, vocabulary]`, with the groups' beams in order. It is overwritten.
    """
    if len(groups) == len(logits):  # No row has beams.
        _extend_sequences(groups, logits)
        return
    width_of_beam = [group.num_beams for group in groups for _ in group.beams]
    for width in set(width_of_beam):
        members = [group for group in groups if group.num_beams == width]
        rows = [row for row, beam_width in enumerate(width_of_beam) if beam_width == width]
        member_logits = _select_rows(logits, rows)
        if width == 1:
            _extend_sequences(members, member_logits)
        else:
            _extend_beams(members, member_logits)


def _extend_sequences(groups: Sequence[SequenceGroup], logits: Tensor) -> None:
    _apply_penalties(groups, logits)
    sampled = [row for row, group in enumerate(groups) if group.options.do_sample]
    if len(sampled) == len(groups):
        tokens = _sample(groups, logits)
    else:
        tokens = _argmax(logits)
        if sampled:
            drawn = _sample([groups[row] for row in sampled], _select_rows(logits, sampled))
            tokens[to_device(sampled, logits.device)] = drawn
    for group, token in zip(groups, tokens.tolist(), strict=True):
        group.append(token)


def _extend_beams(groups: Sequence[SequenceGroup], logits: Tensor) -> None:
    """Every group has the same number of beams."""
    vocabulary_size = logits.shape[1]
    log_probs = logits.log_softmax(1)
    _apply_penalties(groups, log_probs)
    beam_scores = [score for group in groups for score in group.scores]
    log_probs += _column(beam_scores, logits)
    totals = log_probs.view(len(groups), -1)  # [groups, beams * vocabulary]

    # Enough candidates that the beams can be refilled even if every one of them ends.
    counts = [max(2, 1 + len(group.request.eos_ids)) * group.num_beams for group in groups]
    best = totals.topk(min(max(counts), totals.shape[1]))
    best_scores, best_indices = best.values.tolist(), best.indices.tolist()
    for group, count, scores, indices in zip(
        groups, counts, best_scores, best_indices, strict=True
    ):
        candidates = [
            BeamCandidate(score, index // vocabulary_size, index % vocabulary_size)
            for score, index in zip(scores[:count], indices[:count], strict=True)
        ]
        group.extend_beams(candidates)


def _apply_penalties(groups: Sequence[SequenceGroup], scores: Tensor) -> None:
    """Change `[beams, vocabulary]` scores in place."""
    options = [group.options for group in groups for _ in group.beams]
    if any(option.repetition_penalty != 1 or option.no_repeat_ngram_size for option in options):
        penalties = np.array([option.repetition_penalty for option in options])
        ngram_sizes = np.array([option.no_repeat_ngram_size for option in options])
        history = _token_history(groups)
        _penalize_repetition(scores, history, penalties)
        for size in np.unique(ngram_sizes[ngram_sizes > 0]).tolist():
            rows = np.flatnonzero(ngram_sizes == size)
            found_rows, tokens = _repeated_ngram_endings(history[rows], size)
            _forbid(scores, rows[found_rows], tokens)
    _forbid_early_ends(groups, scores)


def _token_history(groups: Sequence[SequenceGroup]) -> np.ndarray:
    """`[beams, length]`: each beam's input and new tokens, padded on the left."""
    beams = [(group.input_ids, beam) for group in groups for beam in group.beams]
    length = max(len(input_ids) + len(beam) for input_ids, beam in beams)
    history = np.full((len(beams), length), PADDING, np.int64)
    for row, (input_ids, beam) in zip(history, beams, strict=True):
        input_end = length - len(beam)
        row[input_end - len(input_ids) : input_end] = input_ids
        row[input_end:] = beam
    return history


def _penalize_repetition(scores: Tensor, history: np.ndarray, penalties: np.ndarray) -> None:
    rows, columns = np.nonzero((history != PADDING) & (penalties != 1)[:, None])
    if not len(rows):
        return
    index = tuple(to_device(np.stack([rows, history[rows, columns]]), scores.device))
    penalty = to_device(penalties[rows], scores.device, scores.dtype)
    seen = scores[index]
    # A token that came twice is written twice, with the same value.
    scores[index] = torch.where(seen < 0, seen * penalty, seen / penalty)


def _repeated_ngram_endings(history: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and tokens that would complete an n-gram that the row already has."""
    num_starts = max(history.shape[1] - size + 1, 0)
    matches = history[:, :num_starts] != PADDING  # [rows, starts]
    if num_starts:
        # An n-gram matches if all but its last token are the row's latest tokens.
        for offset in range(size - 1):
            latest = history[:, num_starts + offset, None]  # [rows, 1]
            matches &= history[:, offset : offset + num_starts] == latest
    rows, starts = np.nonzero(matches)
    return rows, history[rows, starts + size - 1]


def _forbid_early_ends(groups: Sequence[SequenceGroup], scores: Tensor) -> None:
    rows_of_token: dict[int, list[int]] = {}
    first_beam = 0
    for group in groups:
        if group.num_new_tokens < group.options.min_new_tokens:
            for eos_id in group.request.eos_ids:
                beams = range(first_beam, first_beam + group.num_beams)
                rows_of_token.setdefault(eos_id, []).extend(beams)
        first_beam += group.num_beams
    for eos_id, rows in rows_of_token.items():
        if eos_id >= scores.shape[1]:
            continue
        if len(rows) == first_beam:
            scores[:, eos_id] = -torch.inf  # Several times quicker than an index tensor.
        else:
            scores[to_device(rows, scores.device), eos_id] = -torch.inf


def _forbid(scores: Tensor, rows: np.ndarray, tokens: np.ndarray) -> None:
    if len(rows):
        scores[tuple(to_device(np.stack([rows, tokens]), scores.device))] = -torch.inf


def _sample(groups: Sequence[SequenceGroup], logits: Tensor) -> Tensor:
    """From `[rows, vocabulary]` logits to `[rows]` tokens."""
    options = [group.options for group in groups]
    if any(option.temperature != 1 for option in options):
        logits /= _column([option.temperature for option in options], logits)
    if any(option.top_k for option in options):
        _keep_top_k(logits, np.array([option.top_k for option in options]))
    if any(option.top_p < 1 for option in options):
        _keep_top_p(logits, np.array([option.top_p for option in options]))
    # The Gumbel trick: unlike a cumulative sum, rounding changes the draw only at a near tie.
    # A generator has one stream, so each row's noise is drawn apart, from that row's seed.
    noise = torch.empty_like(logits)
    generator = torch.Generator(logits.device)
    for row, group in enumerate(groups):
        generator.manual_seed(group.rng.getrandbits(63))
        noise[row].uniform_(1e-20, generator=generator)
    return _argmax(logits - noise.log_().neg_().log_())


def _argmax(scores: Tensor) -> Tensor:
    """Each row's best token. On a CPU, NumPy finds it several times as fast as torch."""
    if scores.is_cpu:
        return torch.from_numpy(scores.numpy().argmax(1))
    return scores.argmax(1)


def _keep_top_k(logits: Tensor, top_k: np.ndarray) -> None:
    """`top_k` is `[rows]`, with 0 to keep every token."""
    limited = (top_k > 0) & (top_k < logits.shape[1])
    if not limited.any():
        return
    ranks = np.where(limited, top_k - 1, 0)[:, None]  # [rows, 1]
    best = logits.topk(int(ranks.max()) + 1).values
    thresholds = best.gather(1, to_device(ranks, logits.device))
    thresholds.masked_fill_(to_device(~limited[:, None], logits.device), -torch.inf)
    logits.masked_fill_(logits < thresholds, -torch.inf)


def _keep_top_p(logits: Tensor, top_p: np.ndarray) -> None:
    """`top_p` is `[rows]`, with 1 to keep every token."""
    rows = np.flatnonzero(top_p < 1)
    if not len(rows):
        return
    selected = _select_rows(logits, rows)
    ascending, order = selected.sort(1)
    in_tail = ascending.softmax(1).cumsum(1) <= _column(1 - top_p[rows], logits)
    in_tail[:, -1] = False  # The likeliest token always stays.
    selected.masked_fill_(in_tail.scatter(1, order, in_tail), -torch.inf)
    if selected is not logits:
        logits[to_device(rows, logits.device)] = selected


def _select_rows(logits: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    """The tensor itself if `rows` are all of its rows, and otherwise a copy of those."""
    if len(rows) == len(logits):
        return logits
    return logits[to_device(rows, logits.device)]


def _column(values: Sequence[float] | np.ndarray, like: Tensor) -> Tensor:
    return to_device(values, like.device, like.dtype)[:, None]
