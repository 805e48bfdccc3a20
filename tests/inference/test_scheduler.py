"""The scheduler's budgets, its fairness, and what it does when the model fails."""

import gc
import random
import tracemalloc
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch

import softprompt as sp
from softprompt import engine, inference
from softprompt.engine import attention_kernels
from softprompt.engine.kv_cache import KVCache
from softprompt.inference import Scheduler, Submission
from softprompt.inference.generation_queue import STEPS_BETWEEN_JOINS, STEPS_BETWEEN_PREFILLS
from softprompt.inference.scheduler import CACHE_HEADROOM
from softprompt.tasks import TruncationStats

ROWS = [f"{text} {n}" for n in range(8) for text in tiny.TEXTS[:4]]


@pytest.fixture(scope="module")
def model():
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD, sp.PrefixTuning(2))
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning(40))
    tiny.jiggle(model)
    return model.requires_grad_(False)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of rows in each step of decoding."""
    decode, sizes = engine.PackedDecodeBatch.decode, []

    def counted(batch):
        groups, logits = decode(batch)
        sizes.append(len(groups))
        return groups, logits

    monkeypatch.setattr(engine.PackedDecodeBatch, "decode", counted)
    return sizes


def lengths(new_tokens):
    return {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}


def submit(scheduler, model, rows, task, **options):
    bound_tasks = [model.bound_task(task)] * len(rows)
    requests = inference.prediction_requests(rows, bound_tasks, TruncationStats(), options)
    submission = Submission(requests)
    scheduler.add(submission)
    return submission


def finish(scheduler):
    """The prediction or error of each submission's rows."""
    results = {}
    while scheduler.busy:
        for output in scheduler.step():
            result = getattr(output.result, "prediction", output.result)
            results.setdefault(output.submission, {})[output.index] = result
    return {submission: [rows[n] for n in sorted(rows)] for submission, rows in results.items()}


def test_staggered_rows_share_one_call_of_attention_in_each_layer(model, monkeypatch):
    scheduler = Scheduler(model.runner, online=True)
    options = [{**lengths(45 + n), "temperature": n / 10, "seed": n} for n in range(len(ROWS))]
    submissions = []
    for row, row_options in zip(ROWS, options, strict=True):
        submissions.append(submit(scheduler, model, [row], "echo", **row_options))
        scheduler.step()
    for _ in range(STEPS_BETWEEN_JOINS):
        scheduler.step()
    attention, batches = attention_kernels.batched_products, []

    def counted(query, *args, **kwargs):
        batches.append(len(query))
        return attention(query, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(attention_kernels, "batched_products", counted)
        scheduler.step()
    assert batches == [32, 32]
    results = finish(scheduler)
    for n in (0, 13, 31):
        assert results[submissions[n]] == model.predict([ROWS[n]], "echo", **options[n])


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_rows_that_join_and_leave_at_random_answer_as_they_do_alone(family, monkeypatch):
    model = tiny.model(family)
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning(3))
    tiny.jiggle(model)
    # A cache's spare room is not cleared, so show that none of it is ever read.
    new_empty = torch.Tensor.new_empty

    def dirty(tensor, *shape):
        empty = new_empty(tensor, *shape)
        return empty.fill_(torch.nan if empty.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
    rng = random.Random(0)
    scheduler = Scheduler(model.runner, online=True)
    asked, results = {}, {}
    for _ in range(14):
        rows = ["a cat " * rng.choice([1, 4, 25]) + word for word in "ab"[: rng.randint(1, 2)]]
        options = {**lengths(rng.choice([1, 3, 9, 24])), "num_beams": rng.choice([1, 1, 2])}
        asked[submit(scheduler, model, rows, "echo", **options)] = rows, options
        if rng.random() < 0.2:
            rng.choice(list(asked)).cancelled = True
        for _ in range(rng.randint(0, 5)):
            results |= {(o.submission, o.index): o.result for o in scheduler.step()}
    while scheduler.busy:
        results |= {(o.submission, o.index): o.result for o in scheduler.step()}
    kept = [submission for submission in asked if not submission.cancelled]
    assert len(kept) > 8 and not any(isinstance(r, Exception) for r in results.values())
    for submission in kept:
        rows, options = asked[submission]
        texts = [results[submission, index].prediction for index in range(len(rows))]
        assert texts == model.predict(rows, **options)


@pytest.mark.parametrize(("max_keys", "max_rows"), [(300, 5), (1, 1)])
def test_the_cache_keeps_to_its_budget_with_the_prefix_counted(
    model, monkeypatch, batch_sizes, max_keys, max_rows
):
    rows = ["the cat"] * 12
    num_keys = 40 + len(model.inputs(rows, "echo")[0].example.tokens) + 5
    assert max_rows == max(max_keys // num_keys, 1)
    monkeypatch.setattr(model.runner, "max_cache_tokens", lambda: max_keys * CACHE_HEADROOM)
    texts = model.predict(rows, "echo", **lengths(5))
    assert max(batch_sizes) == max_rows
    assert texts == model.predict(rows[:1], "echo", **lengths(5)) * 12


def test_padding_and_spare_room_stay_within_the_budget(model, monkeypatch):
    monkeypatch.setattr(model.runner, "max_cache_tokens", lambda: 6000)
    decode, allocated = engine.PackedDecodeBatch.decode, []

    def measured(batch):
        result = decode(batch)
        caches = [bucket.caches["decoder"] for bucket in batch._buckets.values()]
        allocated.append(sum(cache._positions.numel() for cache in caches))
        return result

    monkeypatch.setattr(engine.PackedDecodeBatch, "decode", measured)
    scheduler = Scheduler(model.runner, online=True)
    # One long row makes every short one beside it as long.
    submit(scheduler, model, ["a " * 95], "echo", **lengths(10))
    for _ in range(10):
        submit(scheduler, model, ["a"] * 10, "echo", **lengths(8))
        scheduler.step()
    while scheduler.busy:
        scheduler.step()
    assert 3000 < max(allocated) <= 6000


def test_the_cache_gives_back_the_memory_of_rows_and_columns_that_have_left(model):
    prefill = model.runner.prefill(model.inputs(["a " * 50, *["a"] * 15], "echo"))
    key_index = prefill.key_index["decoder"]
    cache = KVCache(num_beams=1, grows=True)
    lengths = np.array([len(keys) for keys in key_index])
    cache.reserve(prefill.key_values["decoder"], lengths, max_new_tokens=np.full(16, 8))
    cache.add_rows(prefill.key_values["decoder"], key_index)
    full_size = cache._states[0].numel()
    cache.remove_rows(1, holes=[0], fillers=[15])
    assert cache.visible.shape == (1, 1, len(key_index[15])) and cache.visible.all()
    assert cache._states[0].numel() < full_size / 16


def test_the_rows_of_several_passes_share_a_cache_that_is_allocated_once(model, monkeypatch):
    expected = model.predict(ROWS, "echo", **lengths(30))
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 64)
    monkeypatch.setattr("softprompt.inference.scheduler.TOKENS_PER_BEAM", 1)
    with (
        patch.object(model.runner, "prefill", wraps=model.runner.prefill) as prefill,
        patch.object(
            KVCache, "_reallocate", autospec=True, side_effect=KVCache._reallocate
        ) as grow,
    ):
        assert model.predict(ROWS, "echo", **lengths(30)) == expected
    assert prefill.call_count > 2 and grow.call_count == 1


@pytest.mark.parametrize("scarce", ["beams", "keys"])
def test_a_short_request_passes_one_that_fills_the_batch(model, monkeypatch, batch_sizes, scarce):
    if scarce == "beams":
        monkeypatch.setattr(type(model.runner), "max_batch_tokens", 256)
    else:
        monkeypatch.setattr(model.runner, "max_cache_tokens", lambda: 2000 * CACHE_HEADROOM)
    scheduler = Scheduler(model.runner, online=True)
    submit(scheduler, model, ROWS, "echo", **lengths(30))
    while len(batch_sizes) < STEPS_BETWEEN_JOINS:
        scheduler.step()
    assert 8 < batch_sizes[-1] < len(ROWS)
    short = submit(scheduler, model, ["a", "b"], "echo", **lengths(2))
    assert [output.submission for output in scheduler.step() + scheduler.step()] == [short] * 2


def test_a_short_request_does_not_wait_for_a_large_ones_prefill(model, monkeypatch):
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 64)
    monkeypatch.setattr("softprompt.inference.scheduler.TOKENS_PER_BEAM", 1)
    passes = []
    scheduler = Scheduler(model.runner, online=True, on_batch=lambda kind, _: passes.append(kind))
    long_rows = [f"{word} {'a cat ' * 20}" for word in tiny.WORDS.split()[:24]]
    large = submit(scheduler, model, long_rows, "echo", **lengths(2))
    scheduler.step()
    passes.clear()
    short = submit(scheduler, model, ["a"], "echo", **lengths(STEPS_BETWEEN_PREFILLS))
    while short not in [output.submission for output in scheduler.step()]:
        pass
    assert passes.count("prefill") == 2  # Its own, and one of the large request's.
    assert finish(scheduler)[large]


def test_a_small_classification_joins_the_next_pass_of_a_large_one(model, monkeypatch):
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 128)
    scheduler = Scheduler(model.runner, online=True)
    submit(scheduler, model, ROWS, "mood")
    small = submit(scheduler, model, ["a"], "mood")
    assert small in [output.submission for output in scheduler.step()] and scheduler.busy


def test_a_failing_row_is_found_by_halving_while_the_others_stay_batched(
    model, monkeypatch, batch_sizes
):
    expected = model.predict(ROWS, "echo", **lengths(6))
    decode = engine.PackedDecodeBatch.decode

    def failing(batch):
        groups, logits = decode(batch)
        if any(group.options.max_new_tokens == 7 for group in groups):
            raise RuntimeError("a bad row")
        return groups, logits

    monkeypatch.setattr(engine.PackedDecodeBatch, "decode", failing)
    scheduler = Scheduler(model.runner, online=True)
    bad = submit(scheduler, model, ["a"], "echo", **lengths(7))
    good = submit(scheduler, model, ROWS, "echo", **lengths(6))
    batch_sizes.clear()
    results = finish(scheduler)
    assert str(*results[bad]) == "a bad row" and results[good] == expected
    assert len(batch_sizes) < len(ROWS) * 5 / 2


@pytest.mark.parametrize("task", ["mood", "echo"])
def test_a_pass_that_runs_out_of_memory_frees_its_tensors_and_is_halved(model, monkeypatch, task):
    expected = model.predict(ROWS, task, **lengths(3))
    owner, name = (engine, "scores") if task == "mood" else (model.runner, "prefill")
    run, tensors = getattr(owner, name), []

    def short_of_memory(*args, **options):
        assert all(tensor() is None for tensor in tensors)
        if len(args[-1]) > 8:
            activations = torch.zeros(1)
            tensors.append(weakref.ref(activations))
            raise torch.OutOfMemoryError
        return run(*args, **options)

    monkeypatch.setattr(owner, name, short_of_memory)
    gc.disable()
    try:
        assert model.predict(ROWS, task, **lengths(3)) == expected
    finally:
        gc.enable()
    assert len(tensors) == 3


@torch.inference_mode()
def test_a_row_that_overflows_while_decoding_spoils_no_row_that_takes_its_place(model):
    scheduler = Scheduler(model.runner)
    bad = submit(scheduler, model, [tiny.TEXTS[3]], "echo", **lengths(9))
    good = submit(scheduler, model, [tiny.TEXTS[3]] * 2, "echo", **lengths(9))
    scheduler.step()
    scheduler.step()
    [bucket] = scheduler._generation._batch._buckets.values()
    bucket.caches["decoder"]._states[1][0] = torch.nan
    [output] = scheduler.step()
    assert output.submission is bad and "NaN" in str(output.result)
    bucket.caches["decoder"]._states[1][2] = torch.nan  # The place that is now free.
    late = submit(scheduler, model, ["a"], "echo", **lengths(4))
    assert finish(scheduler) == {
        good: model.predict([tiny.TEXTS[3]] * 2, "echo", **lengths(9)),
        late: model.predict(["a"], "echo", **lengths(4)),
    }


def test_generation_needs_only_a_decode_batch():
    model = tiny.model("gpt2")
    model.add_task("hard", tiny.ECHO)

    class Uncached:
        def __init__(self):
            self.groups = []

        def logits(self, group, beam):
            ids = torch.tensor([group.request.row.example.tokens + beam])
            return model.backbone(ids).logits[0, -1]

        def prefill(self, groups):
            self.groups += groups
            return torch.stack([self.logits(group, ()) for group in groups])

        def decode(self):
            rows = [self.logits(group, beam) for group in self.groups for beam in group.beams]
            return self.groups, torch.stack(rows)

        def update(self):
            self.groups = [group for group in self.groups if not group.finished]

    scheduler = Scheduler(model.runner, new_decode_batch=Uncached)
    options = {"max_new_tokens": 4, "num_beams": 2}
    submission = submit(scheduler, model, ROWS[:3], "hard", **options)
    assert finish(scheduler) == {submission: model.predict(ROWS[:3], **options)}


def test_predict_does_not_keep_every_rows_probabilities(monkeypatch):
    model = tiny.model("gpt2")
    model.add_task("many", sp.Task("{text}", [f"c{n}" for n in range(200)]), sp.PrefixTuning(2))
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 64)

    def peak_bytes(num_rows):
        tracemalloc.start()
        model.predict([f"a {n}" for n in range(num_rows)])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    # A row's 200 probabilities would take 14,000 bytes.
    assert peak_bytes(300) - peak_bytes(100) < 200 * 4000


def test_validation_takes_losses_and_predictions_from_one_pass(model, monkeypatch):
    rows = tiny.moods(8)
    batch = model.collate(rows, "mood")
    losses, predictions = model(batch).losses.tolist(), model.predict(rows, "mood")
    scores, passes = engine.scores, []
    monkeypatch.setattr(engine, "scores", lambda *args: passes.append(args) or scores(*args))
    outputs = inference.validate(model.runner, model.bound_task("mood"), rows, batch.rows, True)
    assert [output.loss for output in outputs] == pytest.approx(losses, abs=1e-5)
    assert [output.prediction for output in outputs] == predictions and len(passes) == 1
