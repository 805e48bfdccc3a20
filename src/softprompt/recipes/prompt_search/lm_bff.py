"""From a few labelled rows to the best wording and prompt that can be found for them."""

import warnings
from typing import Any

from softprompt.errors import SoftpromptWarning, require_count
from softprompt.model import PromptModel
from softprompt.recipes.prompt_search.candidates import CandidateSearch, Found
from softprompt.recipes.prompt_search.label_words import search_label_words
from softprompt.recipes.prompt_search.templates import GENERATOR, generate_templates
from softprompt.tasks import Task


def search(
    model: PromptModel,
    name: str,
    task: Task,
    train: Any,
    validation: Any = None,
    *,
    templates: int = 4,
    words: int = 4,
    draws: int | None = None,
    generator: PromptModel | str = GENERATOR,
    **options: Any,
) -> Found:
    """Try the task, then generated templates, then searched label words on the best so far.

    Each candidate learns from `train` and is judged on `validation`, by default half of `train`.
    The winner is added as `name`.

    Args:
        templates: How many to try. The `generator` is not loaded for 0.
        words: How many sets of label words to try.
        draws: Lastly, try the winner with similar demonstrations, averaged over this many draws.
        options: `encoder=`, a new one of which each candidate trains a copy, or `tune=True` to
            tune the backbone for each; with neither, nothing is learned. `report=` is called with
            each trial. The rest go to the trainer, with 40 `steps` of 8 rows by default.
    """
    require_count("templates", templates, 0, 200), require_count("words", words, 0, 1000)
    contest = CandidateSearch(model, name, task, train, validation, **options)
    rows, generated = contest.data.train, []
    # These come first, so that a bad option or generator shows before any training.
    shown = task if draws is None else task.replace(demonstrations=rows, nearest=None, draws=draws)
    if templates:
        how: Any = {"beams": max(templates, 20), "mask_last": model.runner.kind == "decoder"}
        generated = generate_templates(task, rows, generator, **how)[:templates]
        if not generated:
            message = (
                "The generator wrote no template. Use a T5 that fills in spans, as t5-base does."
            )
            warnings.warn(message, SoftpromptWarning, stacklevel=2)
    contest.enter([task, *generated])
    if words:
        contest.enter(search_label_words(model, contest.best.task, rows, words))
    if draws:
        best = contest.best.task
        contest.enter([shown.replace(template=best.template, labels=best.verbalizer)])
    return contest.close()
