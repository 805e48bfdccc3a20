"""Every objective against the plain computation, alone and mixed in one pass."""

import math
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
from mixed import assert_same_gradients, close, record_pass_sizes
from plain import Plain

import softprompt as sp
from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.tasks import Example
from softprompt.tasks.example import IGNORED_TAG

BACKBONES = ["gpt2", "qwen2", "opt", "t5", "bart", "bert", "albert", "bare bert", "bare roberta"]
TEXTS = [(11, 12, 13, 14, 15, 16, 17), (11, 12, 20, 21), (30, 31, 32, 33, 34)]


@cache
def load(backbone):
    if backbone.startswith("bare"):
        return tiny.sentence_encoder(backbone.split()[1])
    return tiny.model(backbone)


def make_task(model, objective, method, num_vectors):
    """Rows of one prompt, whose tensors are all leaves."""
    runner = model.runner
    generator = torch.Generator().manual_seed(num_vectors)

    def learned(*shape):
        return (torch.randn(shape, generator=generator) / 3).requires_grad_()

    prompt, opening = Prompt(), (9,)
    if method == "embeddings":
        prompt, opening = Prompt(learned(2, runner.width)), (9, -1, -2)
    elif method == "prefix":
        # Tags and spans never reach an encoder-decoder's decoder.
        only_input = runner.kind == "encoder-decoder" and objective in ("tags", "span")
        sites = {"encoder": runner.sites["encoder"]} if only_input else runner.sites
        prompt = Prompt(
            prefixes={
                site: learned(n, 2, 3, heads, size) for site, (n, heads, size) in sites.items()
            }
        )
    answers = ((0,),)
    if objective != "next_tokens":
        vectors = learned(num_vectors, runner.num_features(objective))
        bias = None if objective == "span" else learned(num_vectors)
        prompt = replace(prompt, label_vectors=vectors, label_bias=bias)
        answers = tuple((-1 - index,) for index in range(num_vectors))

    rows = []
    for number, text in enumerate(TEXTS):
        text_indices = tuple(range(len(opening), len(opening) + len(text)))
        tags = (IGNORED_TAG, *(token % num_vectors for token in text[1:]))
        fields = {
            "answers": {"labels": tuple(range(num_vectors)), "gold": number},
            "multi_label": {"target_probs": tuple(float(n < number) for n in range(num_vectors))},
            "tags": {"token_indices": text_indices, "token_targets": tags},
            "span": {"token_indices": (0, *text_indices), "token_targets": (number, 2 * number)},
            "next_tokens": {"token_indices": text_indices[:1] + text_indices[2:]},
        }
        example = Example(
            opening + text,
            shared_prefix_length=len(opening),
            mask_index=len(opening) + 1,
            decoder_start_ids=runner.spec.decoder_start_ids,
            answers=answers,
            objective=objective,
            **fields[objective],
        )
        rows.append(engine.ModelInput(prompt, example))
    return rows


def make_tasks(model):
    tasks = []
    for number, method in enumerate(["hard", "embeddings", "prefix"]):
        for objective in ("answers", "multi_label", "tags"):
            tasks.append(make_task(model, objective, method, 3 + number))
        tasks.append(make_task(model, "span", method, 2))
        if model.kind == "decoder":
            tasks.append(make_task(model, "next_tokens", method, 1))
    return tasks


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_objective_in_one_pass_has_its_plain_scores_loss_and_gradient(backbone):
    model = load(backbone)
    tasks = make_tasks(model)
    rows, expected_scores, expected_losses = [], [], []
    plain = Plain(model, prompt=Prompt())
    for task_rows in zip(*tasks, strict=True):  # So that neighbours differ in their objectives.
        for row in task_rows:
            plain.prompt = row.prompt
            rows.append(row)
            expected_scores += plain.scores([row.example])
            expected_losses.append(plain.loss([row.example]))

    scores = engine.scores(model.runner, rows)
    for row, row_scores, expected in zip(rows, scores, expected_scores, strict=True):
        size = math.prod(row.example.scores_shape)
        close(row_scores[:size].view(row.example.scores_shape), expected)
        assert row_scores[size:].isneginf().all()
    losses, expected = engine.losses(rows, scores), torch.stack(expected_losses)
    close(losses, expected)
    tensors = [tensor for task in tasks for tensor in task[0].prompt.tensors().values()]
    assert_same_gradients(losses.sum(), expected.sum(), tensors)

    with torch.no_grad():
        for _ in range(2):  # A decoder's second pass finds the openings in its cache.
            close(engine.scores(model.runner, rows), scores)


@pytest.mark.parametrize("backbone", ["gpt2", "t5", "bert", "bare bert"])
def test_the_padded_runner_gives_the_same_scores(backbone):
    model = load(backbone)
    rows = [row for task in make_tasks(model) for row in task if not row.prompt.prefixes]
    padded = engine.PaddedRunner(model.backbone, model.kind, frozen=True)
    close(engine.scores(padded, rows), engine.scores(model.runner, rows))


@pytest.mark.parametrize("backbone", ["gpt2", "t5", "bert", "bare bert"])
def test_a_row_alone_computes_the_tokens_that_were_counted(backbone, monkeypatch):
    model = load(backbone)
    sizes = record_pass_sizes(monkeypatch)
    for task_rows in make_tasks(model):
        counter = engine.TokenCounter(model.runner)
        counter.add(task_rows[0])
        sizes.clear()
        engine.scores(model.runner, task_rows[:1])
        # A hard prompt on a sentence encoder is also charged for pooling its copy of the states.
        is_hard = not task_rows[0].prompt.without_labels().tensors()
        pooling_cost = 1 if is_hard and backbone == "bare bert" else 0
        assert sum(sizes) + pooling_cost == counter.total


@pytest.mark.parametrize("objective", ["answers", "multi_label", "tags", "span"])
@pytest.mark.parametrize("backbone", ["gpt2", "t5", "bart", "albert", "bare bert"])
def test_features_give_the_losses_that_training_finds(backbone, objective):
    model = load(backbone)
    rows = make_task(model, objective, "prefix", 2 if objective == "span" else 4)
    prompt = rows[0].prompt
    features = engine.label_features(model.runner, rows)
    expected = engine.losses(rows, engine.scores(model.runner, rows))
    close(features.losses(prompt.label_vectors, prompt.label_bias), expected)
    logits = features.logits(prompt.label_vectors)
    assert features.targets.shape == logits.shape == (len(features.row_index), logits.shape[1])
    num_targets = {"answers": 3, "multi_label": 3, "tags": 13, "span": 6}
    assert features.targets.sum() == num_targets[objective]


@pytest.mark.parametrize("backbone", ["gpt2", "t5", "bert"])
def test_a_row_with_no_tokens_to_tag_has_no_loss(backbone):
    model = load(backbone)
    row, other, _ = make_task(model, "tags", "prefix", 3)
    empty = row._replace(example=replace(row.example, token_indices=(), token_targets=()))
    alone = engine.losses([other], engine.scores(model.runner, [other]))
    for rows, expected in (([empty], [0.0]), ([empty, other], [0.0, alone.item()])):
        losses = engine.losses(rows, engine.scores(model.runner, rows))
        close(losses, torch.tensor(expected))
        [gradient] = torch.autograd.grad(losses.sum(), [row.prompt.label_vectors])
        assert gradient.isfinite().all()


def test_what_a_backbone_cannot_score_is_refused():
    words = engine.ModelInput(Prompt(), Example(TEXTS[0], answers=((5,), (6,)), labels=(0, 1)))
    with pytest.raises(sp.SoftpromptError, match="no language-modelling head"):
        engine.scores(load("bare bert").runner, [words])
    conversation = make_task(load("gpt2"), "next_tokens", "hard", 1)
    with pytest.raises(sp.SoftpromptError, match="needs a decoder"):
        engine.scores(load("bert").runner, conversation)
