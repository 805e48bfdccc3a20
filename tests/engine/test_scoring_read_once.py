"""A prefix that reads once, against a plain masked computation, and the work that it saves."""

from functools import cache
from unittest.mock import Mock

import pytest
import tiny
import torch
from mixed import assert_same_gradients, close, inputs_for, mean_loss, record_pass_sizes
from plain import Plain
from plain_read_once import PlainReadOnce
from server import call, serving

import softprompt as sp
from softprompt import engine
from softprompt.engine.cpu import cascade

FAMILIES = ["gpt2", "llama", "qwen2", "gemma2", "t5", "bart", "bert", "roberta", "modernbert"]
LABELS = tiny.MOOD.verbalizer
TASKS = {
    "mood": sp.Task("text: {text} it was", LABELS),
    "bare": sp.Task("text: {text}", LABELS),
    "pair": sp.Task("text: {text} or {other} it was", LABELS),
    "echo": sp.Task("text: {text} answer:"),
}
ROWS = [
    {"text": text, "other": "a dog", "label": label, "target": "yes"}
    for text, label in zip(
        tiny.TEXTS[:2] + tiny.TEXTS[3:], ["up", "flat", "down", "up"], strict=True
    )
]


@cache
def load(family):
    model = tiny.sentence_encoder("bert") if family == "bare" else tiny.model(family)
    for name, task in TASKS.items():
        if family != "bare" or task.labels:
            model.add_task(name, task, sp.PrefixTuning(3, read_once=True))
    model.add_task("vectors", TASKS["mood"], sp.PrefixTuning(2, read_once=True, label_vectors=True))
    model.add_task("ordinary", TASKS["mood"], sp.PrefixTuning(3))
    model.add_task("embeddings", TASKS["mood"], sp.PromptTuning(2))
    tiny.jiggle(model)
    return model


def reference(model, name):
    plain_class = PlainReadOnce if model.bound_task(name).prompt().read_once else Plain
    return plain_class(model, name)


def all_tasks_of_all_rows(model, names):
    return inputs_for(model, ROWS * len(names), [name for name in names for _ in ROWS])


@pytest.mark.parametrize("family", [*FAMILIES, "bare"])
def test_each_row_has_its_plain_loss_and_gradient_among_ordinary_prompts(family):
    model = load(family)
    names = [name for name in model.tasks if family != "gemma2" or name != "vectors"]
    rows = all_tasks_of_all_rows(model, names)
    expected = []
    for name in names:
        plain = reference(model, name)
        expected += [plain.loss([example]) for example in model.collate(ROWS, name).examples]
    losses = engine.losses(rows, engine.scores(model.runner, rows))
    close(losses, torch.stack(expected))
    parameters = [weight for name in names for weight in model.encoder(name).parameters()]
    assert_same_gradients(losses.sum(), sum(expected), parameters)


@pytest.mark.parametrize("family", [*FAMILIES, "bare"])
@torch.no_grad()
def test_attending_to_texts_and_prefixes_apart_gives_the_plain_loss(family, monkeypatch):
    model = load(family)
    names = ["mood", "bare", "pair", "ordinary"]
    if family != "gemma2":
        names.append("vectors")
    monkeypatch.setattr(cascade, "MIN_PREFIXES_PER_TEXT", 1)
    monkeypatch.setattr(cascade, "_attend_to_part", Mock(wraps=cascade._attend_to_part))
    expected = []
    for name in names:
        plain = reference(model, name)
        expected += [plain.loss([example]) for example in model.collate(ROWS, name).examples]
    rows = all_tasks_of_all_rows(model, names)
    engine.scores(model.runner, rows)  # A pass that caches an opening isn't split.
    close(engine.losses(rows, engine.scores(model.runner, rows)), torch.stack(expected))
    # A relative bias, or a cap on scores, is left to ordinary attention.
    assert cascade._attend_to_part.called == (family not in ("t5", "gemma2"))


@pytest.mark.filterwarnings("ignore:.*8-bit")
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_in_int8_a_task_answers_alike_alone_and_among_many(family, folders):
    model = sp.PromptModel.from_pretrained(folders[family], dtype="int8")
    for seed in range(cascade.MIN_PREFIXES_PER_TEXT):
        model.add_task(str(seed), TASKS["mood"], sp.PrefixTuning(3, read_once=True, seed=seed))
    tiny.jiggle(model)
    together = [answers["0"]["probabilities"] for answers in model.answer_all(ROWS)]
    alone = [model.predict_proba([row], "0")[0] for row in ROWS]
    assert together == [pytest.approx(row, abs=1e-5) for row in alone]


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "t5", "bart"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_generated_text_is_the_plain_computations(family, num_beams):
    model = load(family)
    options = {"max_new_tokens": 8, "num_beams": num_beams}
    plain = PlainReadOnce(model, "echo")
    expected = []
    for example in model.collate(ROWS, "echo").examples:
        token_ids = plain.generate(example, model.runner.spec.eos_ids, **options)
        expected.append(model.tokenizer.decode(token_ids, skip_special_tokens=True))
    found = model.generate(ROWS, "echo", **options)
    assert [text.strip() for text in found] == [text.strip() for text in expected]


@pytest.mark.parametrize("family", [*tiny.KINDS, "bare"])
def test_tasks_share_one_reading_of_each_text(family, monkeypatch):
    model = load(family)
    sizes = record_pass_sizes(monkeypatch)
    model.predict(ROWS, "mood")
    texts_alone = sizes[0]
    sizes.clear()
    model.predict_all(ROWS, ["mood", "bare", "vectors"])
    assert sizes[0] == texts_alone
    assert len(sizes) == 1 + len(model.runner.stacks)


@pytest.mark.parametrize("route", ["predict", "server"])
@pytest.mark.parametrize("task", ["mood", "echo"])
def test_each_text_is_read_once_when_the_rows_take_several_passes(route, task, monkeypatch):
    model = tiny.model("gpt2")
    for name in "abc":
        model.add_task(name, TASKS[task], sp.PrefixTuning(2, read_once=True))
    texts = [f"{text} {number}" for number in range(8) for text in tiny.TEXTS[:3]]
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 256)
    monkeypatch.setattr(model.runner.text_cache, "put", Mock())
    if route == "predict":
        model.predict(texts * 3, [name for name in "abc" for _ in texts], max_new_tokens=2)
    else:
        with serving(model) as port:
            call(port, "/predict", {"rows": texts, "options": {"max_new_tokens": 2}})
    # A batch of generation may fill up among a text's tasks.
    readings = model.runner.text_cache.put.call_count
    assert len(texts) <= readings <= len(texts) + (4 if task == "echo" else 0)


@pytest.mark.parametrize("family", [*tiny.KINDS, "bare"])
def test_a_text_counts_once_and_its_rows_run_together(family, monkeypatch):
    model = load(family)
    rows = all_tasks_of_all_rows(model, ["mood", "vectors"])
    first_row = rows[:: len(ROWS)]
    counter = engine.TokenCounter(model.runner)
    for row in first_row:
        counter.add(row)
    sizes = record_pass_sizes(monkeypatch)
    engine.scores(model.runner, first_row)
    text_tokens = sizes[0]
    assert sum(sizes) <= counter.total  # Labels that begin alike share nodes.
    assert counter.total == text_tokens + sum(
        model.runner.token_cost(row).other_tokens for row in first_row
    )
    order = engine.sharing_order(model.runner, rows)
    assert [index % len(ROWS) for index in order] == sorted(list(range(len(ROWS))) * 2)


def test_hard_prompts_that_open_alike_share_a_text_on_a_decoder(monkeypatch):
    model = tiny.model("gpt2")
    for word in ("film", "food", "cat"):
        model.add_task(word, sp.Task("text: {text} " + word, ["good", "bad"]))
    alone = [model.predict_proba(ROWS, name) for name in model.tasks]
    sizes = record_pass_sizes(monkeypatch)
    model.predict(ROWS, "film")
    names = [name for name in model.tasks for _ in ROWS]
    together = model.predict_proba(ROWS * 3, names)
    assert sizes == [sizes[0], sizes[0] + 2 * len(ROWS)]
    assert together == [pytest.approx(row, abs=1e-4) for rows in alone for row in rows]


def test_hard_prompts_share_a_text_on_a_sentence_encoder_in_every_pass(monkeypatch):
    model = tiny.sentence_encoder("bert")
    for word in ("film", "food", "cat"):
        model.add_task(word, sp.Task("{text}", [word, "bad"]))
    texts = [f"{text} {word}" for text in tiny.TEXTS[:2] for word in tiny.TEXTS[0].split()]
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 48)
    sizes = record_pass_sizes(monkeypatch)
    alone = model.predict_proba(texts, "food")
    tokens_alone = sum(sizes)
    sizes.clear()
    together = [answers["food"]["probabilities"] for answers in model.answer_all(texts)]
    assert len(sizes) > 1 and sum(sizes) == tokens_alone
    assert together == [pytest.approx(row, abs=1e-4) for row in alone]


@pytest.mark.parametrize("family", [*tiny.KINDS, "bare"])
def test_kept_texts_are_not_read_again_until_the_weights_change(family, monkeypatch):
    model = load.__wrapped__(family)
    runner = model.runner
    rows = inputs_for(model, ROWS, ["mood"] * len(ROWS))
    sizes = record_pass_sizes(monkeypatch)

    def run():
        sizes.clear()
        return mean_loss(runner, rows), len(sizes) - len(runner.stacks)

    with runner.text_cache.keeping():
        with torch.inference_mode():
            first_loss, first_readings = run()
        loss, readings = run()
        assert (first_readings, readings) == (1, 0)
        close(loss, first_loss)
        loss.backward()
        with torch.no_grad():
            runner.embedding.weight.mul_(2)
        assert run()[1] == 1
    assert run()[1] == 1


def test_the_cache_stays_within_its_limit(monkeypatch):
    model = load.__wrapped__("gpt2")
    rows = inputs_for(model, ROWS, ["mood"] * len(ROWS))
    first_text = model.runner.token_cost(rows[0])
    model.runner.text_cache.max_bytes = (
        first_text.text_tokens * model.runner.cache_bytes_per_token()
    )
    with model.runner.text_cache.keeping():
        first_loss = mean_loss(model.runner, rows)
        kept = [model.runner.token_cost(row).text in model.runner.text_cache for row in rows]
        assert kept == [True, False, False, False]
        close(mean_loss(model.runner, rows), first_loss)


def test_training_reads_each_text_once_and_the_saved_prompt_answers_alike(tmp_path, monkeypatch):
    model = tiny.model("gpt2")
    model.add_task("mood", sp.Task("{text} .", ["up", "down"]), sp.PrefixTuning(4, read_once=True))
    rows = tiny.moods()
    before = model(model.collate(rows, "mood")).loss
    read = []
    put = type(model.runner.text_cache).put

    def record(cache, entry, version):
        read.append(entry.text)
        put(cache, entry, version)

    with monkeypatch.context() as patch:
        patch.setattr(type(model.runner.text_cache), "put", record)
        sp.Trainer(model, "mood", steps=40, batch_size=8).fit(rows)
    assert len(read) == len(set(read)) == len({row["text"] for row in rows})
    assert model(model.collate(rows, "mood")).loss < before / 2

    model.save_task("mood", tmp_path / "mood.safetensors")
    other = tiny.model("gpt2")
    name = other.load_task(tmp_path / "mood.safetensors")
    assert other.bound_task(name).prompt().read_once
    expected = model.predict_proba(rows, "mood")
    assert other.predict_proba(rows, name) == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
def test_tasks_that_train_together_share_texts_that_are_not_kept(monkeypatch):
    model = tiny.model("bert")
    model.runner.text_cache.max_bytes = 0
    for name in ("a", "b", "c"):
        model.add_task(name, tiny.MOOD, sp.PrefixTuning(2, read_once=True))
    monkeypatch.setattr(type(model.runner), "max_batch_tokens", 64)
    passes = []
    forward = model.runner.forward

    def record(rows, *arguments):
        if torch.is_grad_enabled():
            passes.append({row.example.tokens for row in rows})
        return forward(rows, *arguments)

    monkeypatch.setattr(model.runner, "forward", record)
    rows = [{"text": text, "label": "up"} for text in tiny.TEXTS]
    rows[0]["label"] = "down"
    sp.Trainer(model, ["a", "b", "c"], steps=1, batch_size=5).fit(dict.fromkeys("abc", rows))
    assert len(passes) > 1
    # Only a text at the end of a pass may also begin the next.
    assert sum(map(len, passes)) < len(rows) + len(passes)


def test_an_answer_inside_the_text_is_refused():
    model = tiny.model("bert")
    early_mask = sp.Task("{mask} : {text}", LABELS)
    with pytest.raises(sp.SoftpromptError, match=r"Move \{mask\} after"):
        model.add_task("early", early_mask, sp.PrefixTuning(2, read_once=True))
        model.predict(ROWS, "early")
    spans = sp.Task("{text}", ["thing"], extract="text")
    with pytest.raises(sp.SoftpromptError, match="Leave read_once out"):
        model.add_task("spans", spans, sp.PrefixTuning(2, read_once=True))
        model.predict(ROWS, "spans")
