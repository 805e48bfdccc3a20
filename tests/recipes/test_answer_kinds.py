"""Each recipe either works with a kind of answer, or says truly why it doesn't."""

import kinds
import pytest
import tiny
import torch
from kinds import ROWS, TASKS

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
NEW_KINDS = ["threshold", "multi_label", "spans", "tags", "answer", "conversation"]
TRAINING = {"steps": 2, "batch_size": 4, "progress": False}


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_prompt_is_compared_transferred_distilled_and_chosen(kind):
    model = kinds.model_with(kind)
    sp.Trainer(model, kind, **TRAINING).fit(ROWS)
    [score] = sp.recipes.compare(model, ROWS[:4], {"trained": kind})["trained"]
    assert score == next(iter(model.evaluate(ROWS[:4], kind).values()))

    model.add_task("copy", TASKS[kind], sp.recipes.start_from(model, kind))
    losses = [model(model.collate(ROWS[:4], name)).loss for name in (kind, "copy")]
    torch.testing.assert_close(*losses)

    inputs = [{**row, "messages": row["messages"][:1]} for row in ROWS[:4]]
    assert len(sp.recipes.distil(model, kind, "student", inputs, **TRAINING).steps) == 2
    options = {"encoder": sp.PrefixTuning(2), **TRAINING}
    found = sp.recipes.choose(model, "chosen", [TASKS[kind]], ROWS, **options)
    assert model.tasks["chosen"] == found.best.task


@pytest.mark.parametrize("kind", ["multi_label", "spans"])
def test_recipes_that_need_one_label_a_row_say_so(kind):
    model, task = kinds.model_with(), TASKS[kind]
    for recipe in (
        lambda: sp.recipes.split(task, ROWS, 2),
        lambda: sp.recipes.search(model, "found", task, ROWS),
        lambda: sp.recipes.search_label_words(model, task, ROWS),
        lambda: sp.recipes.generate_templates(task, ROWS),
    ):
        with pytest.raises(sp.SoftpromptError, match="needs one label for each row"):
            recipe()


def test_several_labels_are_shown_as_demonstrations_and_voted_on():
    assert len(sp.recipes.draw(TASKS["multi_label"], ROWS, 3).demonstrations) == 3
    model = kinds.model_with("multi_label")
    sp.Trainer(model, "multi_label", **TRAINING).fit(ROWS, ROWS)
    sp.recipes.ensemble(model, "both", ["multi_label", "multi_label"])
    assert model.predict(ROWS, "both") == model.predict(ROWS, "multi_label")


def test_a_sentence_encoder_is_neither_tuned_nor_asked_for_words():
    model = tiny.sentence_encoder()
    model.add_task("hard", TASKS["labels"])
    with pytest.raises(sp.SoftpromptError, match="answers with label vectors"):
        sp.recipes.tune_backbone(model, "hard", ROWS)
    with pytest.raises(sp.SoftpromptError, match="predicts no words"):
        sp.recipes.search(model, "found", TASKS["labels"], ROWS, templates=0)
