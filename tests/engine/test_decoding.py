"""Generation against transformers' own."""

from dataclasses import replace

import pytest
import tiny
import torch
from generating import generate
from mixed import METHODS, loaded, record_pass_sizes
from plain import Plain
from transformers import TopKLogitsWarper, TopPLogitsWarper

from softprompt import engine, inference
from softprompt.engine import drafts
from softprompt.tasks import GenerationOptions, TruncationStats

NAMES = [f"echo/{method}" for method in METHODS]
TEXTS = [*tiny.TEXTS, tiny.TEXTS[0]]


def generation_request(model, name, text, options, **changes):
    bound_task = model.bound_task(name)
    [request] = inference.text_requests([text], [bound_task], TruncationStats(), options)
    return replace(request.generation, **changes)


@torch.no_grad()
def assert_generates_alike(family, options_of_rows):
    model = loaded(family)
    options_of_rows = [{"max_new_tokens": 8, **options} for options in options_of_rows]
    rows = list(zip(NAMES, TEXTS, options_of_rows, strict=True))
    # A random model never ends by itself, so tokens that it does write serve as the ends.
    free = generate(model, [generation_request(model, *row) for row in rows])
    eos_ids = tuple({free[0][-1], free[3][len(free[3]) // 2]})
    requests = [generation_request(model, *row, eos_ids=eos_ids) for row in rows]
    expected = [
        Plain(model, name).generate(request.row.example, eos_ids, **options)
        for (name, _, options), request in zip(rows, requests, strict=True)
    ]
    assert generate(model, requests) == expected
    assert generate(model, requests, steps_between_arrivals=2) == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [*tiny.DECODERS, *tiny.ENCODER_DECODERS])
def test_generation_token_for_token(family, beams):
    assert_generates_alike(family, [{"num_beams": beams}] * len(NAMES))


@pytest.mark.parametrize("family", ["bart", "gpt2"])
@pytest.mark.parametrize(
    "options_of_rows",
    [
        [
            {"no_repeat_ngram_size": 1, "max_new_tokens": 12},
            {"repetition_penalty": 0.6},
            {"no_repeat_ngram_size": 3, "repetition_penalty": 0.3, "max_new_tokens": 20},
            {"min_new_tokens": 7},
            {"repetition_penalty": 1.7, "max_new_tokens": 40},
            {"no_repeat_ngram_size": 50},
        ],
        [
            {"num_beams": 4, "length_penalty": 2.0},
            {"num_beams": 2, "length_penalty": 0.0, "early_stopping": True},
            {"num_beams": 3, "repetition_penalty": 1.5, "max_new_tokens": 20},
            {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 6},
            {},
            {"num_beams": 4, "length_penalty": -1.0},
        ],
    ],
)
def test_each_row_of_a_batch_has_its_own_options(family, options_of_rows):
    assert_generates_alike(family, options_of_rows)


def draft_from(monkeypatch, answer, wrong_at):
    """Make drafts of four tokens that follow `answer`, except at the indices `wrong_at`."""
    guesses = [abs(token - 1) if n in wrong_at else token for n, token in enumerate(answer)]

    def propose(group, embeddings):
        start = len(group.beams[0])
        return guesses[start:-1][:4]

    monkeypatch.setattr(drafts, "propose", propose)


@pytest.mark.parametrize("family", [*tiny.DECODERS, *tiny.ENCODER_DECODERS])
@torch.no_grad()
def test_drafts_save_passes_and_leave_every_token_as_it_was(family, monkeypatch):
    model = loaded(family)
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "no_repeat_ngram_size": 2}
    request = generation_request(model, "echo/prefix", TEXTS[0], options)
    expected = Plain(model, "echo/prefix").generate(request.row.example, request.eos_ids, **options)
    draft_from(monkeypatch, expected, wrong_at={1, 4, 13})
    sizes = record_pass_sizes(monkeypatch)
    assert generate(model, [request]) == [expected]
    assert sizes[len(model.runner.stacks) :] == [5, 5, 5, 5, 5, 5]


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("steps_before_next_row", [1, 3, 5])
def test_a_row_may_join_or_end_in_the_middle_of_a_draft(family, steps_before_next_row, monkeypatch):
    model = loaded(family)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": True, "seed": 1}
    requests = [generation_request(model, "echo/prompt", text, options) for text in TEXTS[:2]]
    expected = generate(model, requests)
    draft_from(monkeypatch, expected[0], wrong_at=())
    assert generate(model, requests, steps_before_next_row) == expected
    ending = replace(requests[0].options, max_new_tokens=3, min_new_tokens=3)
    requests[0] = replace(requests[0], options=ending)
    assert generate(model, requests, steps_before_next_row) == [expected[0][:3], expected[1]]


@pytest.mark.parametrize(
    ("input_ids", "new_ids", "draft"),
    [
        ((1, 2, 3, 4, 5, 6, 7, 8), (1, 2), [3, 4, 5, 6]),
        ((1, 2, 3, 4, 9, 2, 3, 5), (1, 2, 3), [4, 9, 2, 3, 5, 1]),  # The longest match,
        ((1, 2, 3, 1, 2, 4, 5, 6), (1, 2), [4, 5, 6, 1]),  # and then the latest.
        ((1, 2, -1, 3, 99, 4, 5, 6), (1, 2), [3, 4, 5, 6]),  # Only what the decoder can embed.
        ((9,), (1, 2, 3, 4, 5, 6, 7, 1, 2, 3), [4]),  # Not past the last token that is allowed.
        ((1, 2, 3), (4, 2), []),  # One token is no evidence.
        ((-1,), (4,), []),
    ],
)
def test_a_draft_is_what_followed_the_same_tokens_before(input_ids, new_ids, draft):
    request = generation_request(loaded("gpt2"), NAMES[0], "a", {"max_new_tokens": 12})
    row = request.row._replace(example=replace(request.row.example, tokens=input_ids))
    group = engine.SequenceGroup(replace(request, row=row))
    group.beams = [new_ids]
    assert drafts.propose(group, embeddings=torch.empty(50, 4)) == draft


def test_a_row_samples_the_same_alone_and_among_others():
    model = loaded("llama")
    options_of_rows = [
        {"top_k": 3},
        {"top_p": 0.3},
        {},
        {"temperature": 2.0},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3},
        {"num_beams": 2},
    ]
    requests = [
        generation_request(model, name, text, {"max_new_tokens": 6, "seed": 1, **options})
        for name, text, options in zip(NAMES, TEXTS, options_of_rows, strict=True)
    ]
    alone = [generate(model, [request])[0] for request in requests]
    assert generate(model, requests) == generate(model, requests, 1) == alone


def test_top_k_and_top_p_allow_the_tokens_that_transformers_allows():
    request = generation_request(loaded("gpt2"), NAMES[0], "a", {})
    logits = torch.linspace(0, 1, 12)[None]
    cases = [(3, 1.0), (0, 0.5), (8, 0.6), (0, 1.0), (99, 0.0)]
    groups = []
    for top_k, top_p in cases:
        options = GenerationOptions(do_sample=True, top_k=top_k, top_p=top_p)
        groups += [
            engine.SequenceGroup(replace(request, options=options, seed=n)) for n in range(150)
        ]
    engine.choose_next_tokens(groups, logits.repeat(len(groups), 1))
    for top_k, top_p in cases:
        allowed = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits))
        drawn = {
            g.beams[0][0] for g in groups if (g.options.top_k, g.options.top_p) == (top_k, top_p)
        }
        assert drawn == set(allowed[0].isfinite().nonzero().flatten().tolist())
