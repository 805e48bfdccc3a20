"""The census of model types: how it sorts them, and that its check can fail."""

import importlib
from pathlib import Path

import pytest

from softprompt.engine import attention


@pytest.fixture
def census(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("census")


@pytest.mark.parametrize(
    ("model_type", "outcome", "takes_prefix"),
    [
        ("gemma4_unified", "packed", True),  # Its mask looks for images.
        ("fnet", "padded", False),
        ("esm", "padded", True),  # It adds a bias after its output layer.
        ("falcon_h1", "padded", True),  # Its head reads a number from its stack.
        ("trocr", "padded", True),  # Its decoder is in a wrapper.
    ],
)
def test_a_type_is_sorted(census, model_type, outcome, takes_prefix):
    entry = census.examine(model_type)
    assert (entry["outcome"], entry["prefix"]) == (outcome, takes_prefix)


def test_an_error_that_only_long_rows_show_is_found(census, monkeypatch):
    mask = attention.AttentionMetadata.mask

    def mask_without_window(self, index, like, window, bias):
        return mask(self, index, like, None, bias)

    monkeypatch.setattr(attention.AttentionMetadata, "mask", mask_without_window)
    with pytest.raises(census.Mismatch, match="the loss is"):
        census.examine("mistral")
