"""Generation against transformers' own."""

import pytest
import tiny
import torch
from mixed import METHODS, loaded
from plain import Plain

from softprompt import engine
from softprompt.tasks import GenerationOptions, TruncationStats


def requests_for(model, names, texts, options, eos_ids):
    return [
        engine.GenerationRequest(
            engine.ModelInput(
                bound_task.prompt(),
                *bound_task.renderer.encode_for_generation([text], [""], TruncationStats(), 8),
            ),
            GenerationOptions.parse(options),
            eos_ids,
        )
        for bound_task, text in zip(map(model.bound_task, names), texts, strict=True)
    ]


@torch.no_grad()
def assert_generates_alike(family, options):
    model = loaded(family)
    names = [f"echo/{method}" for method in METHODS]
    texts = [*tiny.TEXTS, tiny.TEXTS[0]]
    options = {"max_new_tokens": 8, **options}
    # A random model never ends by itself, so tokens that it does write serve as the ends.
    free = engine.generate(model.runner, requests_for(model, names, texts, options, (2,)), str)
    eos_ids = tuple({free[0][-1], free[3][len(free[3]) // 2]})
    requests = requests_for(model, names, texts, options, eos_ids)
    expected = [
        Plain(model, name).generate(request.row.example, eos_ids, **options)
        for name, request in zip(names, requests, strict=True)
    ]
    assert engine.generate(model.runner, requests, str) == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [*tiny.DECODERS, *tiny.ENCODER_DECODERS])
def test_generation_token_for_token(family, beams):
    assert_generates_alike(family, {"num_beams": beams})


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "length_penalty": 2.0},
        {"num_beams": 2, "length_penalty": 0.0, "early_stopping": True},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"repetition_penalty": 1.7, "max_new_tokens": 40},
    ],
)
def test_generation_options(options):
    assert_generates_alike("bart", options)
