"""Tasks that score and tasks that generate share one reading of a text, and answer as if alone."""

import random
from functools import cache

import pytest
import tiny
import torch
from mixed import record_pass_sizes
from server import call, serving

import softprompt as sp
from softprompt import engine, inference
from softprompt.inference import Scheduler, Submission
from softprompt.tasks import TruncationStats

TEXTS = [f"{text} {number}" for number in range(4) for text in tiny.TEXTS[:2] + tiny.TEXTS[3:]]
MOOD = sp.Task("text: {text} it was", tiny.MOOD.verbalizer)
ECHO = sp.Task("text: {text} answer:", generation={"min_new_tokens": 3, "max_new_tokens": 3})
BACKBONES_AND_PROMPTS = [
    ("gpt2", "read once"),
    ("llama", "read once"),
    ("t5", "read once"),
    ("bart", "read once"),
    ("gpt2", "hard"),
    ("llama", "hard"),
]


@cache
def load(family, prompts):
    model = tiny.model(family)
    for name, task in {"mood": MOOD, "echo": ECHO}.items():
        model.add_task(
            name, task, None if prompts == "hard" else sp.PrefixTuning(3, read_once=True)
        )
    if prompts != "hard":
        model.add_task("vectors", MOOD, sp.PrefixTuning(2, read_once=True, label_vectors=True))
    tiny.jiggle(model)
    return model.requires_grad_(False)


def assert_as_alone(model, answers, texts=TEXTS, **options):
    for name in model.tasks:
        alone = model.answer(texts, name, **options)
        assert [row[name]["prediction"] for row in answers] == [row["prediction"] for row in alone]
        for row, expected in zip(answers, alone, strict=True):
            probabilities = expected.get("probabilities", {})
            assert row[name].get("probabilities", {}) == pytest.approx(probabilities, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"min_new_tokens": 1, "max_new_tokens": 1}]
)
@pytest.mark.parametrize(("family", "prompts"), BACKBONES_AND_PROMPTS)
def test_each_task_answers_as_it_does_alone(family, prompts, options):
    model = load(family, prompts)
    assert_as_alone(model, model.answer_all(TEXTS, **options), **options)


@pytest.mark.parametrize("route", ["predict_all", "server"])
@pytest.mark.parametrize(("family", "prompts"), BACKBONES_AND_PROMPTS)
def test_scoring_adds_no_reading_of_the_texts(family, prompts, route, monkeypatch):
    model = load(family, prompts)
    sizes = record_pass_sizes(monkeypatch)

    def tokens_read(texts):
        sizes.clear()
        if route == "predict_all":
            model.predict_all(texts)
        else:
            with serving(model) as port:
                call(port, "/predict", {"rows": texts})
        return sum(sizes)

    texts = ["the film", "a cat", "good food"]
    longer_texts = [f"{text} was good" for text in texts]
    tokens_read(texts)  # This caches the templates' opening.
    assert tokens_read(longer_texts) - tokens_read(texts) == 2 * len(texts)


@pytest.mark.filterwarnings("ignore:.*too long")
@pytest.mark.parametrize("prompts", ["read once", "hard"])
@pytest.mark.parametrize("max_length", [None, 40])
def test_a_decoder_shares_a_text_whose_end_differs_between_tasks(prompts, max_length, monkeypatch):
    model = tiny.model("gpt2")
    tasks = {
        "bare": sp.Task("{text}", MOOD.verbalizer, max_length=max_length),
        "mood": sp.Task("{text} it was", MOOD.verbalizer, max_length=max_length),
        "echo": ECHO.replace(template="{text} the answer is :", max_length=max_length),
    }
    for name, task in tasks.items():
        model.add_task(
            name, task, None if prompts == "hard" else sp.PrefixTuning(3, read_once=True)
        )
    tiny.jiggle(model)
    texts = [f"{word} {'a cat ' * 25}" for word in tiny.WORDS.split()[:12]]
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 160)
    sizes = record_pass_sizes(monkeypatch)
    model.predict(texts, "echo")
    tokens_alone = sum(sizes)
    sizes.clear()
    answers = model.answer_all(texts)
    assert sum(sizes) < 1.5 * tokens_alone
    assert_as_alone(model, answers, texts)


def test_asking_several_tasks_blames_none_for_the_call():
    model = load("gpt2", "hard")
    with pytest.raises(sp.SoftpromptError, match=r"^Unknown generation option 'beams'"):
        model.predict_all(TEXTS, beams=2)
    with pytest.raises(sp.SoftpromptError, match="with tasks="):
        model.predict_all(TEXTS, task="mood")
    with pytest.warns(sp.SoftpromptWarning, match=r"2 of 4 rows .* once for each task"):
        model.predict_all(["a", "a cat " * 2000])


@pytest.mark.parametrize("max_tokens", [8, 24, 64])
@pytest.mark.parametrize("prompts", ["read once", "hard"])
def test_passes_keep_to_their_budget(prompts, max_tokens, monkeypatch):
    model = load("gpt2", prompts)
    longest_row = max(len(example.tokens) for _, example in model.inputs(TEXTS, "mood"))
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", max_tokens)
    sizes = record_pass_sizes(monkeypatch)
    answers = model.answer_all(TEXTS)
    assert max(sizes) <= 1.25 * max(max_tokens, longest_row)
    assert_as_alone(model, answers)


@torch.no_grad()
def test_only_the_generating_rows_keys_wait_for_the_cache():
    model = load("gpt2", "read once")
    rows = model.inputs(TEXTS, "echo")
    prefill = model.runner.prefill(rows, rows_to_score=model.inputs(TEXTS, "mood"))
    alone = model.runner.prefill(rows)
    assert len(prefill.key_values["decoder"].positions) == len(
        alone.key_values["decoder"].positions
    )


def test_a_shared_pass_that_fails_is_run_again_in_its_two_parts(monkeypatch):
    model = load("gpt2", "read once")
    prefill, failures = model.runner.prefill, []

    def short_of_memory(rows, keep_keys, rows_to_score):
        if rows_to_score:
            failures.append(len(rows_to_score))
            raise torch.OutOfMemoryError
        return prefill(rows, keep_keys)

    monkeypatch.setattr(model.runner, "prefill", short_of_memory)
    assert_as_alone(model, model.answer_all(TEXTS))
    assert sum(failures) == 2 * len(TEXTS)


def test_rows_that_start_again_have_their_inputs_scored_only_once(monkeypatch):
    model = load("gpt2", "read once")
    decode = engine.PackedDecodeBatch.decode

    def fail_once(batch):
        monkeypatch.setattr(engine.PackedDecodeBatch, "decode", decode)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.PackedDecodeBatch, "decode", fail_once)
    tasks = [model.bound_task(name) for name in model.tasks for _ in TEXTS]
    requests = inference.prediction_requests(TEXTS * 3, tasks, TruncationStats(), {})
    scheduler = Scheduler(model.runner)
    scheduler.add(Submission(requests))
    answered = []
    while scheduler.busy:
        answered += [output.index for output in scheduler.step()]
    assert engine.PackedDecodeBatch.decode is decode
    assert sorted(answered) == list(range(len(requests)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("family", "prompts"), [("t5", "read once"), ("gpt2", "hard")])
def test_requests_that_come_and_go_at_random_answer_as_alone(family, prompts, seed, monkeypatch):
    model = load(family, prompts)
    alone = {name: model.predict(TEXTS, name) for name in model.tasks}
    rng = random.Random(seed)
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", rng.choice([16, 48, 128]))
    scheduler = Scheduler(model.runner, online=True)
    expected, outputs = {}, []
    for _ in range(8):
        pairs = [(index, name) for index in range(len(TEXTS)) for name in model.tasks]
        pairs = rng.sample(pairs, rng.randint(1, len(pairs)))
        rows = [TEXTS[index] for index, _ in pairs]
        tasks = [model.bound_task(name) for _, name in pairs]
        submission = Submission(inference.prediction_requests(rows, tasks, TruncationStats(), {}))
        scheduler.add(submission)
        expected[submission] = [alone[name][index] for index, name in pairs]
        for _ in range(rng.randint(0, 6)):
            outputs += scheduler.step()
        if rng.random() < 0.3:
            cancelled = rng.choice(list(expected))
            cancelled.cancelled = True
            del expected[cancelled]
    while scheduler.busy:
        outputs += scheduler.step()

    assert expected
    for submission, predictions in expected.items():
        found = [(o.index, o.result.prediction) for o in outputs if o.submission is submission]
        assert sorted(found) == list(enumerate(predictions))
