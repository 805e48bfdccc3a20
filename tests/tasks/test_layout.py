"""Where the second text of a pair begins, against the tokenizer's pair encoding."""

import pytest
import tiny

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary

PAIR = sp.Task("{a} {mask} [SEP] {b}", ["yes", "no"])
ROW = {"a": "the [SEP] cat", "b": "a dog", "label": "yes"}


def encode(task, row=ROW, style="wordpiece", has_token_types=True, **options):
    spec = ModelSpec("masked", 60, (), (), has_token_types)
    renderer = Renderer(task, Vocabulary(tiny.tokenizer(style)), spec, **options)
    return renderer.training_examples([row], ["Row 1"], TruncationStats())[0][0]


def test_token_types_are_those_of_the_tokenizers_pair_encoding():
    example = encode(PAIR, {**ROW, "a": "the cat"})
    pair = tiny.tokenizer("wordpiece")("the cat [MASK]", "a dog")
    assert list(example.tokens) == pair.input_ids
    assert example.second_segment_start == pair.token_type_ids.index(1)


@pytest.mark.parametrize(
    ("changes", "row"),
    [
        ({}, {**ROW, "a": "cat " * 200}),
        ({"instruction": "one [SEP] two", "demonstrations": [{**ROW, "b": "red"}]}, ROW),
        ({"template": "[SEP] {a} [SEP] {b} [SEP] {mask}"}, ROW),
    ],
)
def test_the_second_segment_starts_at_the_rows_second_field(changes, row):
    example = encode(PAIR.replace(**changes), row, num_soft_tokens=3)
    second_segment = example.tokens[example.second_segment_start :]
    assert tiny.tokenizer("wordpiece").decode(second_segment).startswith("a dog [SEP]")


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"template": "{a} {b} [SEP] {mask}"}, {}),
        ({"rendering_version": 1}, {}),
        ({}, {"has_token_types": False}),
        ({"template": "{a}</s>{b}"}, {"style": "roberta"}),
    ],
)
def test_otherwise_every_token_has_type_0(changes, options):
    assert encode(PAIR.replace(**changes), **options).second_segment_start is None
