"""PromptModel's promises."""

import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiny
import torch

import softprompt as sp
from softprompt import engine
from softprompt.engine.runner import ModelRunner


def several(family):
    model = tiny.model(family)
    short = sp.Task("{text} answer:", generation={"max_new_tokens": 5})
    model.add_task("hard", tiny.MOOD)
    model.add_task("prompt", tiny.MOOD, sp.PromptTuning(7))
    model.add_task("prefix", tiny.MOOD, sp.PrefixTuning(3))
    model.add_task("p.tuning", short, sp.PTuning(2, hidden=8))
    model.add_task(
        "train",
        sp.Task("{text}", generation={"num_beams": 3, "max_new_tokens": 7}),
        sp.PrefixTuning(5),
    )
    model.add_task(
        "sample", sp.Task("{text}", generation={"top_k": 9, "seed": 1, "max_new_tokens": 6})
    )
    tiny.jiggle(model)
    pairs = [(text, name) for text in tiny.TEXTS for name in model.tasks]
    return model, *map(list, zip(*pairs, strict=True))


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_row_answers_the_same_alone_mixed_and_in_small_passes(family, monkeypatch):
    model, rows, names = several(family)
    alone = [model.predict([row], name)[0] for row, name in zip(rows, names, strict=True)]
    assert model.predict(rows, names) == alone
    monkeypatch.setattr(ModelRunner, "max_batch_tokens", 64)
    assert model.predict(rows[::-1], names[::-1]) == alone[::-1]


def test_threads_get_their_own_answers():
    model, rows, names = several("llama")
    model.prompts.requires_grad_(False)
    with ThreadPoolExecutor(6) as pool:
        answers = list(
            pool.map(lambda row, name: model.predict([row], name)[0], rows * 2, names * 2)
        )
    assert answers == model.predict(rows, names) * 2


def test_a_loop_over_the_modules_survives_adding_and_removing_tasks():
    model, _, _ = several("gpt2")
    before = list(model.prompts.parameters())
    parameters = model.prompts.parameters()
    first = next(parameters)
    model.add_task("new", tiny.MOOD, sp.PromptTuning(2))
    model.remove_task("prefix")
    model.remove_task("p.tuning")
    assert [*map(id, [first, *parameters])] == [*map(id, before)]
    assert set(model.prompts.values()) == {model.encoder(n) for n in ("prompt", "train", "new")}


@pytest.mark.parametrize("family", ["gpt2", "t5", "bart", "albert"])
def test_the_backbone_works_as_before_and_training_leaves_it_alone(family):
    backbone, tokenizer = tiny.backbone(family)
    before = copy.deepcopy(backbone)
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("t", sp.Task("{text}", {"up": "good", "down": "bad"}), sp.PrefixTuning(3))
    sp.Trainer(model, "t", 3, progress=False).fit([r for r in tiny.moods() if r["label"] == "up"])
    assert not model.train().backbone.training
    assert {p for p in model.parameters() if p.requires_grad} == set(
        model.encoder("t").parameters()
    )
    assert backbone.config.to_dict() == before.config.to_dict()
    assert list(backbone.state_dict()) == list(before.state_dict())
    torch.testing.assert_close(backbone.state_dict(), before.state_dict(), atol=0, rtol=0)
    ids = torch.tensor([[9, 10, 11]])
    assert torch.equal(
        backbone(ids, labels=ids).logits, before.requires_grad_(False)(ids, labels=ids).logits
    )
    if family != "albert":
        assert torch.equal(
            backbone.generate(ids, max_new_tokens=3), before.generate(ids, max_new_tokens=3)
        )


def test_sampling_follows_the_models_distribution():
    model = tiny.model("t5")
    model.add_task("t", sp.Task("{text}"))
    ids = torch.tensor([model.tokenizer.encode("the cat")])
    logits = model.backbone(ids, decoder_input_ids=torch.tensor([[1]])).logits[0, 0]
    best = (logits / 0.1).topk(3)
    words = [
        model.tokenizer.decode(token, skip_special_tokens=True).strip() for token in best.indices
    ]
    draw = partial(model.generate, ["the cat"] * 900, max_new_tokens=1, temperature=0.1, top_k=3)
    counts = Counter(draw(seed=0))
    assert [counts[word] / 900 for word in words] == pytest.approx(
        best.values.softmax(0).tolist(), abs=0.05
    )
    assert draw(seed=0) == draw(seed=0) != draw(seed=1)
    assert set(draw(top_p=1e-6)) == set(draw(temperature=0)) == {words[0]}


@pytest.mark.parametrize("beams", [1, 3])
def test_stop_strings_end_a_text_where_transformers_ends_it(beams):
    model = tiny.model("llama")
    model.add_task("t", tiny.ECHO)
    options = {"max_new_tokens": 12, "num_beams": beams}
    [unstopped] = model.generate(["the cat"], **options)
    ids = torch.tensor([model.inputs(["the cat"])[0].example.tokens])

    def decode(sequence):
        return model.tokenizer.decode(sequence[ids.shape[1] :], skip_special_tokens=True)

    differs_from_cutting = False
    for stop in sorted({c for c in unstopped if c.isascii() and c.isalpha()}):

        def has_stopped(sequences, scores, stop=stop):
            return torch.tensor([stop in decode(sequence) for sequence in sequences])

        [best] = model.backbone.generate(ids, stopping_criteria=[has_stopped], **options)
        [text] = model.generate(["the cat"], stop_strings=["never", stop], **options)
        assert text.strip() == decode(best).partition(stop)[0].strip()
        differs_from_cutting |= text.strip() != unstopped.partition(stop)[0].strip()
    # A beam that stops is scored there, so the search finds other texts than cutting would.
    assert differs_from_cutting == (beams > 1)


@pytest.mark.parametrize("beams", [1, 3])
def test_barts_forced_first_token_counts_as_in_generate(beams):
    backbone, tokenizer = tiny.backbone("bart")
    backbone.generation_config.forced_bos_token_id = 0
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("t", sp.Task("{text}"))
    options = {"max_new_tokens": 6, "num_beams": beams}
    ids = backbone.generate(**tokenizer(tiny.TEXTS, padding=True, return_tensors="pt"), **options)
    expected = [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
    assert model.predict(tiny.TEXTS, **options) == expected


def test_generated_text_keeps_its_first_lines_indent(monkeypatch):
    model = tiny.model("gpt2")
    model.add_task("code", sp.Task("{head}"))
    row = {"head": "def f():\n", "target": "    a cat\n    no"}
    [taught] = model.collate([row]).examples[0].answers
    tokens = iter(taught)
    monkeypatch.setattr(engine, "choose_next_tokens", lambda g, _: g[0].append(next(tokens)))
    assert model.predict([row]) == [row["target"]]


def test_numpy_numbers_are_numbers(tmp_path):
    model = tiny.model("gpt2")
    task = sp.Task("{text}", generation={"max_new_tokens": np.int64(3), "top_p": np.float32(0.5)})
    model.add_task("t", task, sp.PrefixTuning(np.int64(2)))
    options = {"output": tmp_path / "t", "checkpoint_seconds": 0, "progress": False}
    sp.Trainer(model, "t", np.int64(2), np.int32(4), **options).fit(tiny.moods())
    model.load_task(tmp_path / "t", "again")
    assert model.tasks["again"] == task


def test_the_backbones_generation_config_gives_only_special_tokens():
    plain, (backbone, tokenizer) = tiny.model("bart"), tiny.backbone("bart")
    backbone.generation_config.update(num_beams=4, min_length=30, no_repeat_ngram_size=1)
    models = [plain, sp.PromptModel(backbone, tokenizer)]
    for model in models:
        model.add_task("t", tiny.ECHO)
    assert models[0].generate(tiny.TEXTS) == models[1].generate(tiny.TEXTS)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_answers_alike_from_its_own_weights(duplicate):
    model, rows, names = several("gpt2")
    rows[0] += "</s>"
    expected = model.predict(rows, names)
    copied = duplicate(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert copied.predict(rows, names) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(["a"], "nope"), "No task is named 'nope'.*'mood', 'echo'"),
        (lambda m: m.predict(["a"]), "Say which task"),
        (lambda m: m.predict(["a"], ["mood"] * 2), "one task per row"),
        (lambda m: m.predict("the cat", "mood"), "goes in a list"),
        (lambda m: m.predict({"text": "a"}, "mood"), "one row in a list"),
        (
            lambda m: m.predict(["a", {"txt": "a"}], "mood"),
            "Row 2: expected the column 'text'.*'txt'",
        ),
        (lambda m: m.predict_proba(["a"], "echo"), "no labels"),
        (lambda m: m.generate(["a"], "echo", num_beams=2, top_k=3), "does not sample"),
        (lambda m: m.generate(["a"], "echo", max_new_tokens=500), "don't fit"),
        (lambda m: m.evaluate([], "mood"), "no rows"),
        (lambda m: m.evaluate(tiny.moods(), "mood", "bleu"), "one of the metrics"),
        (lambda m: m.add_task("mood", tiny.MOOD), "replace=True"),
        (lambda m: m.add_task("new", tiny.MOOD, sp.PrefixTuning), "Expected add_task"),
        (lambda m: m.add_task("new", tiny.MOOD, m.encoder("echo")), "belongs to 'echo'"),
        (lambda m: m.add_task("new", tiny.MOOD, sp.PrefixTuning(200)), "no room"),
        (lambda m: m.encoder("mood"), "hard prompt"),
        (lambda m: m({"input_ids": []}), "collate"),
    ],
)
def test_mistakes_are_named(call, message):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.add_task("echo", tiny.ECHO, sp.PromptTuning(2))
    with pytest.raises(sp.SoftpromptError, match=message):
        call(model)
    assert list(model.tasks) == ["mood", "echo"]
    assert model.predict([], "mood") == [] and len(model.predict([""], "mood")) == 1
