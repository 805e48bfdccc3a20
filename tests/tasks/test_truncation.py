"""Rows that don't fit the backbone."""

import pytest
import tiny

import softprompt as sp

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


@pytest.mark.parametrize("family", tiny.KINDS)
@pytest.mark.parametrize("method", [sp.PrefixTuning, sp.PromptTuning])
def test_a_prompt_and_input_longer_than_the_model(family, method):
    model = tiny.model(family)
    model.add_task("mood", tiny.MOOD, method(8))
    with pytest.warns(sp.SoftpromptWarning, match="cut"):
        long, longer = model.predict_proba(["a cat " * 1000, "a cat " * 2000])
    assert long == pytest.approx(longer)
