"""The whole distribution at each token of a target text, and its divergence from a teacher's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as with_checkpoint

from softprompt.engine.batching import batches
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner
from softprompt.engine.transfer import select, to_device
from softprompt.engine.word_scores import MAX_KEPT_LOGITS
from softprompt.errors import SoftpromptError


@torch.no_grad()
def token_log_probs(runner: ModelRunner, rows: Sequence[ModelInput]) -> list[Tensor]:
    """For each row, `[target tokens, vocabulary]` log-probabilities on the CPU."""
    if not all(example.num_target_tokens for _, example in rows):
        raise SoftpromptError(
            "Tokens' distributions are for tasks that generate. For labels, use predict_proba."
        )
    log_probs: dict[int, Tensor] = {}
    for row_index in batches(runner, rows):
        pass_rows = [rows[index] for index in row_index]
        states = _target_states(pass_rows, runner.forward(pass_rows))
        counts = [example.num_target_tokens for _, example in pass_rows]
        by_row = runner.head(states).log_softmax(1).cpu().split(counts)
        log_probs.update(zip(row_index, by_row, strict=True))
    return [log_probs[index] for index in range(len(rows))]


def divergence_scores(
    runner: ModelRunner, rows: Sequence[ModelInput], hidden: HiddenStates
) -> Tensor:
    """The scores of rows with `token_probs`, end to end.

    Each token's negative KL divergence takes the place of its log-probability, which is the same
    thing where the teacher is certain. So the objectives' losses need no change.
    """
    states = _target_states(rows, hidden)  # [tokens, hidden]
    targets = [example.token_probs for _, example in rows if example.token_probs is not None]
    device = states.device
    token_ids = to_device(np.concatenate([t.token_ids for t in targets]), device, torch.int64)
    probs = to_device(np.concatenate([t.probs for t in targets]), device)  # [tokens, top]

    def of_chunk(chunk: Tensor, chunk_ids: Tensor, chunk_probs: Tensor) -> Tensor:
        return _divergences(runner.head(chunk), chunk_ids, chunk_probs)

    chunk_size = max(runner.max_batch_tokens // 8, 1)
    # The logits are kept twice: whole, and without the listed tokens.
    max_kept_states = MAX_KEPT_LOGITS // 2 // len(runner.embedding.weight)
    parts = []
    for start in range(0, len(states), chunk_size):
        chunk = slice(start, start + chunk_size)
        arguments = (states[chunk], token_ids[chunk], probs[chunk])
        if torch.is_grad_enabled() and chunk.stop > max_kept_states:
            parts.append(with_checkpoint(of_chunk, *arguments, use_reentrant=False))
        else:
            parts.append(of_chunk(*arguments))

    by_row = torch.cat(parts).split([len(target.probs) for target in targets])
    scores = []
    for (_, example), divergences in zip(rows, by_row, strict=True):
        is_by_token = example.objective == "next_tokens"
        scores.append(-divergences if is_by_token else -divergences.mean(0, keepdim=True))
    return torch.cat(scores)


def _divergences(logits: Tensor, token_ids: Tensor, probs: Tensor) -> Tensor:
    """`[tokens]` KL divergences, in which all tokens that aren't listed count as one."""
    listed_logits = logits.gather(1, token_ids)  # [tokens, top]
    other_logit = logits.scatter(1, token_ids, -torch.inf).logsumexp(1, keepdim=True)
    log_probs = torch.cat([listed_logits, other_logit], 1).log_softmax(1)  # [tokens, top + 1]
    other_prob = (1 - probs.sum(1, keepdim=True)).clamp(min=0)
    probs = torch.cat([probs, other_prob], 1)
    return (torch.xlogy(probs, probs) - probs * log_probs).sum(1)


def _target_states(rows: Sequence[ModelInput], hidden: HiddenStates) -> Tensor:
    """`[tokens, hidden]`: the state that predicts each of the rows' target tokens, end to end."""
    state_index = []
    num_answer_tokens = 0
    num_input_tokens = 0
    for _, example in rows:
        count = example.num_target_tokens
        if example.objective == "next_tokens":
            # Only decoders have these, and their `input_states` are their `states`.
            state_index.append(hidden.input_index[num_input_tokens:][:count])
            num_input_tokens += count
        else:
            state_index.append(hidden.answer_index[num_answer_tokens:][:count])
            num_answer_tokens += sum(map(len, example.answers))
    return select(hidden.states, np.concatenate(state_index))
