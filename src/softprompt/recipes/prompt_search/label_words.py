"""Find label words that the model already tells apart."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import balanced_sample
from softprompt.recipes.model_tasks import temporary_task, without_demonstrations
from softprompt.recipes.prompt_search.screening import word_log_probs
from softprompt.tasks import Task

MAX_ROWS = 512
MIN_BEAMS = 100


class _Assignment(NamedTuple):
    """A word for each of the first few labels. The better of two assignments sorts first."""

    errors: int
    loss: float
    word_ids: list[int]


def search_label_words(
    model: PromptModel, task: Task, data: Data, count: int = 100, *, pool: int = 100
) -> list[Task]:
    """Propose a one-token word for each label, such that the untrained model is most accurate.

    Args:
        model: The model that the words are for.
        task: A task with labels. Its template is kept.
        data: Labelled rows, with some of every label. At most 512 are used.
        count: The most sets of words to return.
        pool: Each label's word is one of this many that the model finds likeliest for its rows.

    Returns:
        A copy of the task for each set of words, with the most accurate on the data first.
    """
    require_count("count", count, 1, 1000)
    require_count("pool", pool, 1, 1000)
    require_vocabulary(model)
    rows, row_label_ids = balanced_sample(task, data, MAX_ROWS)
    label_ids = torch.tensor(row_label_ids)  # [rows]

    with temporary_task(model, without_demonstrations(task)) as name:
        logits = model.logits(rows, name)  # [rows, vocab]
    pools = []
    for label_id in range(len(task.labels)):
        mean_logits = logits[label_ids == label_id].mean(0)  # [vocab]
        pools.append(_likeliest_words(model, mean_logits, pool))
    words = list(dict.fromkeys(chain.from_iterable(pools)))

    # In the answer's place a word may be another token, as at the start of a line. So the words
    # are scored as labels, and not by the logits above.
    by_word = word_log_probs(model, task, words, rows)
    log_probs = torch.stack([by_word[word] for word in words])  # [words, rows]

    id_of_word = {word: index for index, word in enumerate(words)}
    pool_ids = [torch.tensor([id_of_word[word] for word in pooled]) for pooled in pools]
    tasks = []
    for word_ids in _assign_words(log_probs, label_ids, pool_ids, max(count, MIN_BEAMS))[:count]:
        chosen = [words[word_id] for word_id in word_ids]
        tasks.append(task.replace(labels=dict(zip(task.labels, chosen, strict=True))))
    return tasks


def require_vocabulary(model: PromptModel) -> None:
    """Refuse a backbone that has no output layer to propose words with."""
    if model.kind == "sentence-encoder":
        raise SoftpromptError(
            "A sentence encoder predicts no words, so it can't propose any for the labels. Leave "
            "that step out with words=0 or --words 0, or use a language model."
        )


def _likeliest_words(model: PromptModel, logits: Tensor, count: int) -> list[str]:
    """Return the likeliest tokens that are whole words, from `[vocab]` logits."""
    words = []
    for token_id in logits[: len(model.tokenizer)].argsort(descending=True).tolist():
        word = model.tokenizer.decode([token_id], skip_special_tokens=True).strip()
        if word.isalpha() and model.tokenize([word]) == [(token_id,)]:
            words.append(word)
            if len(words) == count:
                break
    return words


def _assign_words(
    log_probs: Tensor, label_ids: Tensor, pool_ids: list[Tensor], num_beams: int
) -> list[list[int]]:
    """Choose each label's word by a beam search over the labels, which for two misses nothing.

    Args:
        log_probs: `[words, rows]`.
        label_ids: `[rows]`, each row's right label.
        pool_ids: For each label, the `[pool]` words that it may have.
        num_beams: How many assignments to keep after each label.
    """
    beams = [[word_id] for word_id in pool_ids[0].tolist()]
    for label_id in range(1, len(pool_ids)):
        # Only the rows of the labels that have a word so far can be judged.
        judged = label_ids <= label_id  # [rows]
        judged_log_probs = log_probs[:, judged]
        assignments = []
        for beam in beams:
            assignments += _extend(beam, pool_ids[label_id], judged_log_probs, label_ids[judged])
        if not assignments:
            raise SoftpromptError("There are too few words for these labels. Raise pool=.")
        beams = [assignment.word_ids for assignment in sorted(assignments)[:num_beams]]
    return beams


def _extend(
    beam: list[int], pool_ids: Tensor, log_probs: Tensor, label_ids: Tensor
) -> list[_Assignment]:
    """Score a beam with each unused word of the pool as the next label's."""
    used_ids = torch.tensor(beam)  # [labels - 1]
    new_ids = pool_ids[~torch.isin(pool_ids, used_ids)]  # [new]
    extended = torch.cat([used_ids.expand(len(new_ids), -1), new_ids[:, None]], 1)  # [new, labels]

    used_scores = log_probs[used_ids]  # [labels - 1, rows]
    new_scores = log_probs[new_ids]  # [new, rows]
    right_word_ids = extended[:, label_ids]  # [new, rows]
    right_scores = log_probs.gather(0, right_word_ids)  # [new, rows]
    top_scores = torch.maximum(used_scores.amax(0), new_scores)  # [new, rows]
    log_totals = torch.logaddexp(used_scores.logsumexp(0), new_scores)  # [new, rows]

    errors = (right_scores < top_scores).sum(1)  # [new]
    losses = (log_totals - right_scores).mean(1)  # [new]
    columns = zip(errors.tolist(), losses.tolist(), extended.tolist(), strict=True)
    return [_Assignment(*values) for values in columns]
