"""The words that learned embeddings resemble."""

import pytest
import tiny

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


def test_an_untrained_prompt_is_nearest_to_its_start():
    model = tiny.model("gemma")
    model.add_task("t", tiny.ECHO, sp.PromptTuning(2, init=sp.init.text("cat dog")))
    assert sp.recipes.nearest_words(model, "t", 1) == [[" cat"], [" dog"]]
