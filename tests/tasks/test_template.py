"""A template is data, never code."""

import pytest

import softprompt as sp


def test_a_template_reaches_no_attribute():
    with pytest.raises(sp.SoftpromptError, match=r"column 'text\.__class__'"):
        sp.Task("{text.__class__}").fields({"text": "a"})
