"""Find label words that the model already tells apart (Gao, Fisch and Chen, 2021)."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import labelled_sample
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task

MOST_ROWS = 512


def search_label_words(
    model: PromptModel, task: Task, data: Any, count: int = 100, *, pool: int = 100
) -> list[Task]:
    """The task with up to `count` sets of one-token words, the most accurate on the data first.

    A label's word is one of the `pool` that the model finds likeliest for that label's rows.
    """
    require_count("count", count, most=1000), require_count("pool", pool, most=1000)
    rows, golds = labelled_sample(task, data, MOST_ROWS)
    bare = task.replace(demonstrations=(), nearest=None, draws=None, calibrate=False)
    with temporary_task(model, bare) as name:
        logits = model.logits(rows, name)
    gold = torch.tensor(golds)
    likely = [_words(model, logits[gold == n].mean(0), pool) for n in range(len(task.labels))]
    words = list(dict.fromkeys(word for own in likely for word in own))
    # In the answer's place a word may be another token, as at the start of a line.
    with temporary_task(model, bare.replace(labels=words, regression=False)) as name:
        probs = [list(own.values()) for own in model.predict_proba(rows, name)]
    scores = torch.tensor(probs, dtype=torch.float64).clamp(min=1e-300).log().float().T
    options = [torch.tensor([*map(words.index, own)]) for own in likely]
    return [
        task.replace(labels={label: words[n] for label, n in zip(task.labels, own, strict=True)})
        for own in _assignments(scores, gold, options, max(count, 100))[:count]
    ]


def _words(model: PromptModel, logits: Tensor, count: int) -> list[str]:
    """The likeliest tokens that are whole words."""
    vocabulary = model.vocabulary
    tokens = logits[: len(model.tokenizer)].argsort(descending=True).tolist()
    spelt = ((token, vocabulary.decode([token]).strip()) for token in tokens)
    whole = (w for t, w in spelt if w.isalpha() and vocabulary.encode_answers([w]) == [(t,)])
    return list(islice(whole, count))


def _assignments(
    scores: Tensor, gold: Tensor, options: list[Tensor], width: int
) -> list[list[int]]:
    """A beam search over the labels, from `[words, rows]` scores. For two it misses nothing."""
    chosen = options[0][:, None]
    for label, words in enumerate(options[1:], 1):
        seen = gold <= label
        ranked: list[tuple[int, float, list[int]]] = []
        for words_so_far in chosen:
            fresh = words[~torch.isin(words, words_so_far)]
            tried = torch.cat([words_so_far.expand(len(fresh), -1), fresh[:, None]], 1)
            earlier, newest = scores[words_so_far][:, seen], scores[fresh][:, seen]
            right = scores[tried[:, gold[seen]], seen.nonzero()[:, 0]]
            hits = (right >= torch.maximum(earlier.amax(0), newest)).sum(1)
            loss = (torch.logaddexp(earlier.logsumexp(0), newest) - right).mean(1)
            ranked += zip((-hits).tolist(), loss.tolist(), tried.tolist(), strict=True)
        if not ranked:
            raise SoftpromptError("There are too few words for these labels. Raise pool=.")
        chosen = torch.tensor([own for *_, own in sorted(ranked)[:width]])
    return chosen.tolist()
