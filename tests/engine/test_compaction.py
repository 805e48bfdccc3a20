"""A long opening's keys and values, compacted into a prefix."""

import pytest
import tiny
import torch

import softprompt as sp
from softprompt.encoders import SavedPrompt

LONG = tiny.ECHO.replace(instruction=" ".join(tiny.WORDS.split()))
ROWS = tiny.moods() + [{"text": text, "target": text} for text in tiny.TEXTS]


def with_tasks(family, teacher=LONG, **changes):
    model = tiny.model(family, **changes)
    model.add_task("long", teacher)
    model.add_task("bare", tiny.ECHO)
    return model


def compact(model, length):
    return model.compact_prefix(model.collate(ROWS, "long"), model.collate(ROWS, "bare"), length)


def plain_log_probs(model, name):
    """Transformers' own `[tokens, vocabulary]` at the rows' answers, one row at a time."""
    model.backbone.set_attn_implementation("eager")  # SDPA may leave out Gemma 2's cap.
    parts = []
    for example in model.collate(ROWS, name).examples:
        token_ids = torch.tensor([example.tokens + example.answers[0][:-1]])
        parts.append(model.backbone(token_ids).logits[0, len(example.tokens) - 1 :])
    return torch.cat(parts).log_softmax(1)


def student_log_probs(model, prefix):
    encoder = SavedPrompt(sp.Prompt(prefixes={"decoder": prefix}), "PrefixTuning")
    model.add_task("short", tiny.ECHO, encoder, replace=True)
    return torch.cat(model.token_log_probs(model.collate(ROWS, "short")))


def divergence(expected, found):
    return (expected.exp() * (expected - found)).sum(1).mean()


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gpt_neox"])
def test_a_prefix_as_long_as_the_opening_loses_nothing(family):
    model = with_tasks(family)
    long, bare = model.inputs(["a", "a"], ["long", "bare"])
    prefix = compact(model, len(long.example.tokens) - len(bare.example.tokens))
    expected = plain_log_probs(model, "long")
    torch.testing.assert_close(student_log_probs(model, prefix), expected, atol=1e-3, rtol=0)


def test_rotary_keys_are_moved_to_the_students_positions():
    """In windows of 6, only the opening's last 5 tokens are seen, so they are all that it takes."""
    model = with_tasks("qwen2", layer_types=["sliding_attention"] * 2)
    found = student_log_probs(model, compact(model, 5))
    torch.testing.assert_close(found, plain_log_probs(model, "long"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_a_short_prefix_closes_most_of_the_gap_without_training(family):
    model = with_tasks(family)
    expected = plain_log_probs(model, "long")
    gap = divergence(expected, plain_log_probs(model, "bare"))
    assert divergence(expected, student_log_probs(model, compact(model, 8))) < 0.5 * gap


def test_what_cannot_be_compacted():
    assert compact(with_tasks("t5"), 4) is None
    assert compact(with_tasks("bloom"), 4) is None
    assert compact(with_tasks("gpt2", tiny.ECHO.replace(instruction="yes")), 20) is None
    with pytest.raises(sp.SoftpromptError, match="length"):
        compact(with_tasks("gpt2"), 0)
