"""The limits on a pass and on the caches."""

import pytest
import tiny
import torch
import transformers
from mixed import close, record_pass_sizes

from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.engine import prefix_cache
from softprompt.tasks import Example


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr(engine.ModelRunner, "max_batch_tokens", 100)
    return tiny.model("gpt2").runner


@pytest.fixture
def pass_sizes(runner, monkeypatch):
    return record_pass_sizes(monkeypatch)


def rows_of(tasks, rows_each, shared):
    """Each row has its task's `shared` tokens, and two more."""
    rows = []
    for task in range(tasks):
        prompt = Prompt()
        for row in range(rows_each):
            tokens = (10 + task,) * shared + (100 + row, 9)
            rows.append(engine.ModelInput(prompt, Example(tokens, shared_prefix_length=shared)))
    return rows


def count_tokens(runner, rows):
    counter = engine.TokenCounter(runner)
    for row in rows:
        counter.add(row)
    return counter.total


def run_in_batches(runner, rows):
    parts = [
        engine.scores(runner, [rows[i] for i in part]) for part in engine.batches(runner, rows)
    ]
    return torch.cat(parts)


def test_shared_tokens_count_once_in_a_pass_and_not_at_all_when_cached(runner, pass_sizes):
    rows = rows_of(tasks=6, rows_each=3, shared=40)
    assert count_tokens(runner, rows) == 6 * 46
    with torch.no_grad():
        run_in_batches(runner, rows)
        assert count_tokens(runner, rows) == 36
        run_in_batches(runner, rows)
    assert pass_sizes == [92, 92, 92, 36]
    assert count_tokens(runner, rows) == 6 * 46  # Training can't use the cache.


def test_a_shared_prefix_that_fills_a_pass_is_not_computed_for_every_row(runner, pass_sizes):
    run_in_batches(runner, rows_of(tasks=1, rows_each=70, shared=120))
    assert pass_sizes == [240, 140]


def test_rows_are_split_into_as_many_passes_as_asked(runner):
    rows = rows_of(tasks=1, rows_each=6, shared=40)
    assert list(engine.split_rows(runner, rows)) == [slice(0, 6)]
    assert list(engine.split_rows(runner, rows, 3)) == [slice(0, 2), slice(2, 4), slice(4, 6)]


def test_a_larger_model_gets_smaller_passes():
    def tokens(**size):
        with torch.device("meta"):
            backbone = transformers.LlamaForCausalLM(transformers.LlamaConfig(**size))
        runner = engine.PaddedRunner(backbone, "decoder")
        return runner.max_batch_tokens

    # The meta device is given a GPU's limits.
    assert tokens(hidden_size=768, num_hidden_layers=2) == 16384
    assert tokens(hidden_size=4096, num_hidden_layers=32) == 2048


def test_the_prefix_cache_keeps_to_its_limit_and_the_answers_stay(runner, pass_sizes, monkeypatch):
    entry_bytes = 2 * 2 * 10 * 32 * 4  # layers x (keys, values) x tokens x hidden x fp32
    monkeypatch.setattr(prefix_cache, "MAX_BYTES", 2 * entry_bytes)
    rows = rows_of(tasks=3, rows_each=1, shared=10)
    with torch.no_grad():
        expected = engine.scores(runner, rows)
        close(engine.scores(runner, rows), expected)
        rows = rows[1:]  # A prompt's entry goes with it, and makes room.
        engine.scores(runner, rows)
        engine.scores(runner, rows)
    assert pass_sizes == [36, 16, 14, 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[-1, -20:].add_(1),
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", weight.data.flip(0)),
    ],
    ids=["in place", "through data", "replaced"],
)
def test_changed_weights_are_never_answered_from_the_cache(runner, change):
    rows = rows_of(tasks=1, rows_each=2, shared=10)
    with torch.no_grad():
        before = engine.scores(runner, rows)
        version = runner.weights_version()
        assert runner.weights_version() == version
        change(runner.model.transformer.h[0].attn.c_attn.weight)
        after = engine.scores(runner, rows)
    assert runner.weights_version() != version
    assert not torch.allclose(after, before)
    close(after, engine.scores(runner, rows))  # With gradients on, the cache isn't used.


@pytest.mark.parametrize(("family", "sites"), [("gpt2", ["decoder"]), ("t5", ["decoder", "cross"])])
def test_a_rows_keys_include_its_prefixes(family, sites):
    runner = tiny.model(family).runner
    prefixes = {}
    for site, (layers, heads, size) in runner.sites.items():
        prefixes[site] = torch.zeros(layers, 2, 7, heads, size)
    example = Example((5, 6, 7), decoder_start_ids=runner.spec.decoder_start_ids)
    row = engine.ModelInput(Prompt(prefixes=prefixes), example)
    key_index = runner.prefill([row]).key_index
    assert runner.num_keys(row) == sum(len(key_index[site][0]) for site in sites)
