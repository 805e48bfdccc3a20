"""LM-BFF's splits, demonstrations, label words and templates."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import tiny
import torch

import softprompt as sp
from softprompt import SoftpromptError, engine, recipes
from softprompt.recipes.prompt_search import label_words, lm_bff, templates
from softprompt.tasks import TruncationStats
from softprompt.training import validate
from softprompt.training.sampler import Sampler

TASK = sp.Task("{text} it was {mask}", {"up": "good", "down": "bad"})


@pytest.fixture(autouse=True)
def by_length(monkeypatch):
    """Texts are alike if they are about as long."""

    def embed(_, texts, declared_pooling):
        angles = np.array([len(text) / 50 for text in texts])
        return np.stack([np.cos(angles), np.sin(angles)], 1)

    monkeypatch.setattr("softprompt.bound_task.embed", embed)


def test_five_splits_with_as_many_rows_of_each_label():
    rows = [{"text": str(n), "label": "down" if n % 3 else "up"} for n in range(60)]
    splits = recipes.splits(TASK, rows, 4)
    assert len({str(split) for split in splits}) == 5 and splits == recipes.splits(TASK, rows, 4)
    for train, validation in splits:
        assert Counter(row["label"] for row in train) == {"up": 4, "down": 4}
        assert len({row["text"] for row in train + validation}) == 16
    scores = iter([1, 1, 2, 3, 3])
    assert recipes.across(splits, lambda *_: next(scores))[:2] == pytest.approx((2, 0.8**0.5))
    with pytest.raises(SoftpromptError, match="'up' has 20"):
        recipes.split(TASK, rows, 16)


POOL = [
    {"text": "cat " * n + word, "label": label}
    for n in (0, 1, 7, 8)
    for label, (word,) in TASK.verbalizer.items()
]


def test_a_masked_lm_reads_a_similar_demonstration_of_each_label_after_the_row():
    model = tiny.model("bert")
    model.add_task("mood", TASK.replace(demonstrations=POOL, draws=12))
    renderer = model.bound_task("mood").renderer
    [encoded] = renderer.encode_for_prediction(["a dog"], [""], TruncationStats())
    texts = {model.tokenizer.decode(example.tokens) for example in encoded.examples}
    assert texts == {
        f"[CLS] a dog it was [MASK] [SEP] {a}good it was good [SEP] {b}bad it was bad [SEP]"
        for a in ("", "cat ")
        for b in ("", "cat ")
    }
    examples = Sampler(POOL[:1], renderer, 0, TruncationStats()).examples(0)
    shown = {model.tokenizer.decode(next(examples)[0].tokens) for _ in range(20)}
    assert len(shown) > 1 and not any("[SEP] good it" in text for text in shown)


@pytest.mark.parametrize("family", tiny.KINDS)
def test_scores_are_averaged_over_the_draws(family, tmp_path):
    model = tiny.model(family)
    model.add_task("mood", TASK.replace(demonstrations=POOL, draws=3), sp.PrefixTuning(2))
    model.save_task("mood", tmp_path / "m.safetensors")
    model.load_task(tmp_path / "m.safetensors", replace=True)
    [encoded] = model.bound_task("mood").renderer.encode_for_prediction(
        ["a dog"], [""], TruncationStats()
    )
    rows = [
        engine.ModelInput(model.bound_task("mood").prompt(), example)
        for example in encoded.examples
    ]
    expected = engine.scores(model.runner, rows).mean(0).softmax(0).tolist()
    assert list(model.predict_proba(["the mat", "a dog"])[1].values()) == pytest.approx(
        expected, 1e-4
    )


def test_two_labels_words_are_ranked_as_by_trying_every_pair():
    scores = torch.randn(6, 20, generator=torch.Generator().manual_seed(0))
    gold = torch.arange(20) % 2

    def rank(pair):
        table = scores[list(pair)].T
        return -(table.argmax(1) == gold).sum(), torch.nn.functional.cross_entropy(table, gold)

    expected = sorted(map(list, permutations(range(6), 2)), key=rank)
    assert label_words._assign_words(scores, gold, [torch.arange(6)] * 2, 30) == expected


@pytest.mark.parametrize("family", tiny.KINDS)
def test_searched_words_come_in_order_of_accuracy(family):
    model, rows = tiny.model(family), tiny.moods()
    tasks = recipes.search_label_words(model, TASK, rows, 8, pool=10)
    [scores] = recipes.compare(model, rows, {"found": tasks}).values()
    assert len(scores) == 8 and scores == sorted(scores, reverse=True) and scores[0] > 0.5


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_shortlist_is_ranked_as_by_validating_each_candidate(family, monkeypatch):
    model, rows = tiny.model(family), tiny.moods()
    word_sets = [
        {"up": "good", "down": "bad"},
        {"down": "good", "up": "bad"},
        {"up": ["cat", "good"], "down": "dog"},
        {"up": "the mat", "down": "cat"},
    ]
    tasks = [
        sp.Task(template, words)
        for template in ("{text} it was {mask}", "a {text} {mask}")
        for words in word_sets
    ]

    def loss(task):
        model.add_task("candidate", task, replace=True)
        return validate(model, "candidate", rows).metrics["loss"]

    expected = sorted(tasks, key=loss)
    passes = []
    predict_proba = model.predict_proba
    monkeypatch.setattr(model, "predict_proba", lambda *a: passes.append(a) or predict_proba(*a))
    assert recipes.shortlist(model, tasks, rows, 7) == expected[:7]
    assert len(passes) == 2  # One for each template.


def test_a_shortlist_needs_the_same_labels_in_every_candidate():
    tasks = [TASK, TASK.replace(labels=["good", "bad"])]
    with pytest.raises(SoftpromptError, match="labels 'up', 'down', but one has 'good', 'bad'"):
        recipes.shortlist(tiny.model("bert"), tasks, tiny.moods())


def test_a_search_tries_the_template_that_fits_the_rows_and_not_the_generators_first(monkeypatch):
    model, rows = tiny.model("bert"), tiny.moods(48)
    proposals = [TASK.replace(template=f"{{text}} {word} {{mask}}") for word in ("a", "cat", "the")]
    best_first = recipes.shortlist(model, proposals, rows, 3)
    monkeypatch.setattr(lm_bff, "generate_templates", lambda *_, **__: [TASK, *best_first[::-1]])
    found = recipes.search(model, "best", TASK, rows[:16], rows[16:], templates=1, words=0)
    assert [trial.task for trial in found.trials] == [TASK, best_first[0]]


def test_one_beam_is_shared_by_all_rows():
    generator = tiny.model("t5")
    first, second = generator.sentinel_ids
    # A random model would never close a gap.
    generator.backbone.lm_head.weight[[second, 2]] *= 3
    inputs = [templates._encode_row(generator, [text], "good", 1) for text in tiny.TEXTS]
    found = templates._shared_beam_search(generator, inputs, 6)
    assert len(found) == 6
    for score, ids in found:
        given = torch.tensor([[1, first, *ids]])
        each = [
            generator.backbone(torch.tensor([input_ids]), decoder_input_ids=given).logits[0, 1:]
            for input_ids in inputs
        ]
        means = torch.stack(each).log_softmax(2).mean(0)
        closing = means[-1, sorted(generator.vocabulary.special - {first, second})].max()
        assert score == pytest.approx(float(means[range(len(ids)), ids].sum() + closing), 1e-4)


@pytest.mark.parametrize(
    ("template", "mask_last", "expected"),
    [
        ("{text}", False, ["{text} a {mask}.", "a {mask}. {text}"]),
        ("{text}", True, ["{text} a"]),
        ("{text} {target}", False, ["{text} a {mask}. {target}"]),
    ],
)
def test_where_the_generated_words_go(template, mask_last, expected, monkeypatch):
    generator = tiny.model("t5")
    ids = (*generator.tokenize(["a"])[0], generator.sentinel_ids[1])
    ids += (generator.tokenizer.convert_tokens_to_ids("."),)
    monkeypatch.setattr(templates, "_shared_beam_search", lambda *_: [(0, ids)])
    task = TASK.replace(template=template)
    found = recipes.generate_templates(task, tiny.moods(), generator, mask_last=mask_last)
    assert [candidate.template for candidate in found] == expected


@pytest.mark.parametrize("how", [{}, {"encoder": sp.PromptTuning(2)}, {"tune": True}])
def test_the_winner_of_a_search_is_kept_with_what_it_learned(how, monkeypatch):
    model, rows, generator = tiny.model("bert"), tiny.moods(48), tiny.model("t5")
    # A random T5 never closes its gaps.
    ids = (*generator.tokenize(["a"])[0], generator.sentinel_ids[1])
    monkeypatch.setattr(templates, "_shared_beam_search", lambda *_: [(0, ids)])
    options = {"templates": 2, "words": 2, "draws": 2, "steps": 2, "generator": generator}
    found = recipes.search(model, "best", TASK, rows[:16], rows[16:], **options, **how)
    assert found.trials[0].task == TASK and found.trials[-1].task.draws == 2
    generated = {trial.task.template for trial in found.trials[1:3]}
    assert generated == {"{text} a {mask}", "a {mask} {text}"}
    assert found.model.tasks == {"best": found.best.task}
    assert (found.model is model) == ("tune" not in how) == bool(model.tasks)
    best = max(trial.scores["accuracy"] for trial in found.trials)
    assert found.model.evaluate(rows[16:])["accuracy"] == found.best.scores["accuracy"] == best
