"""Rank many candidate tasks with no training, so that only the best few need any."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError, format_list, require_count
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import balanced_sample
from softprompt.recipes.model_tasks import temporary_task, without_demonstrations
from softprompt.tasks import Task
from softprompt.tasks.rows import Row

MAX_ROWS = 128


def shortlist(model: PromptModel, tasks: Iterable[Task], data: Data, count: int = 4) -> list[Task]:
    """Keep the candidates under which the untrained model finds the right labels likeliest.

    On a few dozen rows, many candidates tie in accuracy or differ by one row, so they are ranked
    by their loss. Each template costs one pass over the rows, however many sets of label words are
    tried with it. Demonstrations and calibration are left out while a candidate is scored.

    Args:
        model: The model that the candidates are for.
        tasks: The candidates, which all have the same labels and read the same rows.
        data: Labelled rows, with some of every label. At most 128 are used.
        count: The most candidates to return.

    Returns:
        The candidates with the lowest loss, the best first.
    """
    require_count("count", count)
    candidates = list(tasks)
    if not candidates:
        return []
    rows, row_label_ids = balanced_sample(candidates[0], data, MAX_ROWS)
    labels = candidates[0].labels
    label_ids = torch.tensor(row_label_ids)  # [rows]

    indices_by_input = defaultdict(list)
    for index, task in enumerate(candidates):
        if set(task.labels) != set(labels):
            raise SoftpromptError(
                f"Expected every candidate to have the labels {format_list(labels)}, but one has "
                f"{format_list(task.labels) or 'none'}."
            )
        options = without_demonstrations(task).to_dict()
        del options["labels"]
        indices_by_input[repr(options)].append(index)

    losses = {}
    for indices in indices_by_input.values():
        words: list[str] = []
        for index in indices:
            for synonyms in candidates[index].verbalizer.values():
                words += synonyms
        log_probs = word_log_probs(model, candidates[indices[0]], words, rows)
        for index in indices:
            label_scores = []
            for label in labels:
                synonyms = candidates[index].verbalizer[label]
                label_scores.append(torch.stack([log_probs[word] for word in synonyms]).mean(0))
            scores = torch.stack(label_scores, 1)  # [rows, labels]
            losses[index] = torch.nn.functional.cross_entropy(scores, label_ids).item()
    ranked = sorted(range(len(candidates)), key=losses.__getitem__)
    return [candidates[index] for index in ranked[:count]]


def word_log_probs(
    model: PromptModel, task: Task, words: Sequence[str], rows: list[Row]
) -> dict[str, Tensor]:
    """Score words as the labels of the task's template, and return each one's `[rows]` scores."""
    # Two labels can't have the same tokens, as "Good" and "good" do on an uncased model.
    tokens_of_word = dict(zip(words, model.tokenize(list(words)), strict=True))
    word_of_tokens = {tokens: word for word, tokens in tokens_of_word.items()}
    labels = list(word_of_tokens.values())
    zero_shot_task = without_demonstrations(task).replace(labels=labels, regression=False)
    with temporary_task(model, zero_shot_task) as name:
        row_probs = [list(probs.values()) for probs in model.predict_proba(rows, name)]
    probs = torch.tensor(row_probs, dtype=torch.float64)  # [rows, labels]
    log_probs = probs.clamp(min=1e-300).log().float().T  # [labels, rows]
    by_tokens = dict(zip(word_of_tokens, log_probs, strict=True))
    return {word: by_tokens[tokens] for word, tokens in tokens_of_word.items()}
