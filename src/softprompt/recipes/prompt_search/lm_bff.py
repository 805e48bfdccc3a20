"""From a few labelled rows to the best wording and prompt that can be found for them."""

import warnings
from typing import Any

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptWarning, require_count
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import require_one_label
from softprompt.recipes.prompt_search.candidates import CandidateSearch, Found
from softprompt.recipes.prompt_search.label_words import require_vocabulary, search_label_words
from softprompt.recipes.prompt_search.screening import shortlist
from softprompt.recipes.prompt_search.templates import GENERATOR, generate_templates
from softprompt.tasks import Task

MIN_BEAMS = 20
MIN_WORD_SETS = 100


def search(
    model: PromptModel,
    name: str,
    task: Task,
    train: Data,
    validation: Data | None = None,
    *,
    templates: int = 4,
    words: int = 4,
    draws: int | None = None,
    generator: PromptModel | str = GENERATOR,
    **options: Any,
) -> Found:
    """Search for a classifier's template and label words, and add the best to the model.

    The task itself is tried first, then generated templates, and then other label words on the
    best template so far. About 40 templates and 100 sets of words are proposed, and `shortlist`
    picks the ones to try by their untrained loss on the training and validation rows together.

    Args:
        model: The model to try the candidates on.
        name: The name under which the winner is added.
        task: A task with labels, from which the search starts.
        train: Labelled rows for each candidate to learn from.
        validation: Labelled rows to rank the candidates on; by default half of `train`.
        templates: How many generated templates to try. With 0, the generator is not loaded.
        words: How many sets of label words to try.
        draws: Lastly, try the winner with similar demonstrations, averaged over this many draws.
        generator: The T5 that writes templates, or its name.
        options: `encoder=`, a new one of which each candidate trains a copy, or `tune=True` to
            tune the backbone for each; with neither, nothing is learned. `report=` is called with
            each trial. The rest go to the trainer, with 40 `steps` of 8 rows by default.

    Returns:
        The `model` that holds the winner, the `best` trial and all the `trials`.
    """
    require_count("templates", templates, 0, 200)
    require_count("words", words, 0, 1000)
    if templates or words:
        require_one_label(task, "The search")
    if words:
        require_vocabulary(model)
    candidates = CandidateSearch(model, name, task, train, validation, **options)
    rows = candidates.train_rows

    # These two come first, so that a bad option or generator shows before any training.
    few_shot_task = None
    if draws is not None:
        few_shot_task = task.replace(demonstrations=rows, nearest=None, draws=draws)
    generated = []
    if templates:
        mask_last = model.kind in ("decoder", "sentence-encoder")  # Neither fills a mask.
        generated = generate_templates(
            task, rows, generator, beams=max(templates, MIN_BEAMS), mask_last=mask_last
        )
        if not generated:
            warnings.warn(
                "The generator wrote no template. Use a T5 that fills in spans, as t5-base does.",
                SoftpromptWarning,
                stacklevel=2,
            )

    # The label words are fitted to the training rows, so those rows alone would misjudge them.
    all_rows = [*rows, *candidates.validation_rows]
    candidates.try_tasks([task])
    if templates:
        generated = [proposal for proposal in generated if proposal != task]
        candidates.try_tasks(shortlist(model, generated, all_rows, templates))
    if words:
        reworded = search_label_words(model, candidates.best_task, rows, max(words, MIN_WORD_SETS))
        candidates.try_tasks(shortlist(model, reworded, all_rows, words))
    if few_shot_task is not None:
        best = candidates.best_task
        few_shot_task = few_shot_task.replace(template=best.template, labels=best.verbalizer)
        candidates.try_tasks([few_shot_task])
    return candidates.finish()
