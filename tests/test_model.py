"""PromptModel's promises."""

import copy
import math
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers
from accelerate import Accelerator, dispatch_model
from torch.utils.data import DataLoader

import softprompt as sp
from softprompt.engine import tiles
from softprompt.engine.forest import GROUND, Forest
from softprompt.engine.runner import ModelRunner
from softprompt.engine.stack import Stack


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


@pytest.fixture
def packed(monkeypatch):
    """The number of tokens in each pass."""
    counts, run = [], Stack.__call__
    monkeypatch.setattr(
        Stack, "__call__", lambda self, x, *a: counts.append(len(x)) or run(self, x, *a)
    )
    return counts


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


def test_shared_tokens_are_computed_once_and_a_loaded_prompt_only_once(tmp_path, packed):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", ["good", "bad"]), sp.PromptTuning(30))
    model.save_task("t", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "loaded")
    packed.clear()
    answers = [
        model.predict_proba([" the cat", " the dog sat"], n) for n in ("t", "t", "loaded", "loaded")
    ]
    assert packed == [34, 34, 34, 4]
    assert answers[3] == [pytest.approx(row, abs=1e-5) for row in answers[0]]


def test_a_changed_prompt_or_dtype_is_never_answered_from_the_cache():
    model = tiny.model("gpt2")
    model.add_task("t", tiny.MOOD, sp.PromptTuning(3))
    model.requires_grad_(False)
    first = model.predict_proba(["a"])
    tiny.jiggle(model)
    second = model.predict_proba(["a"])
    assert second != [pytest.approx(first[0], abs=1e-4)]
    model.backbone.bfloat16()
    assert model.predict_proba(["a"]) == [pytest.approx(second[0], abs=0.05)]


def test_attention_grows_linearly_with_the_rows():
    def pairs(rows):
        forest = Forest(causal=True)
        for row in range(rows):
            forest.grow(GROUND, [0] * 100 + [row + 1] * (5 + row % 30))
        spans = forest.order().spans
        return sum(
            group.visible.numel()
            for group in tiles.tile(spans, spans.positions, torch.device("cpu")).groups
        )

    assert pairs(2400) < 11 * pairs(240)


def test_hundreds_of_labels_that_begin_alike():
    model, words = tiny.model("gpt2"), tiny.WORDS.split()[:17]
    labels = words + [f"{a} {b}" for a in words for b in words]
    model.add_task("t", sp.Task("{text}", labels))
    for row in model.predict_proba(tiny.TEXTS):
        assert list(row) == labels and math.isclose(sum(row.values()), 1) and min(row.values()) > 0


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


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_end_and_are_cut_from_the_text(beams):
    model = tiny.model("llama")
    model.add_task("t", tiny.ECHO)
    generate = partial(model.generate, ["the cat"], max_new_tokens=12, num_beams=beams)
    [free] = generate()
    stop = next(c for c in free[3:] if c.isalpha())
    [text] = generate(stop_strings=["never", stop])
    assert stop not in text
    assert beams > 1 or text == free.partition(stop)[0].strip()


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
    "init",
    [sp.init.task, sp.init.labels, sp.init.vocabulary, sp.init.noise, sp.init.text("red cat")],
)
def test_every_start_is_seeded_and_of_the_embeddings_scale(init):
    model = tiny.model("gemma")
    state = torch.get_rng_state()
    for name in "ab":
        model.add_task(name, tiny.MOOD, sp.PromptTuning(6, init=init))
    first, second = (model.encoder(name)().embeddings for name in "ab")
    real = model.backbone.get_input_embeddings()(torch.arange(300))
    assert torch.equal(first, second) and 0.5 < first.std() / real.std() < 1.5
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "encoder", [sp.PromptTuning, sp.PTuning, sp.PrefixTuning, partial(sp.PrefixTuning, mlp=True)]
)
def test_a_prompt_started_from_text_acts_as_that_text(encoder):
    model = tiny.model("qwen3")
    model.add_task(
        "soft", sp.Task("{text}", ["good", "bad"]), encoder(3, init=sp.init.text("the red cat"))
    )
    model.add_task("hard", sp.Task(" the red cat{text}", ["good", "bad"]))
    soft, hard = model.predict_proba([" sat"] * 2, ["soft", "hard"])
    assert soft == pytest.approx(hard, abs=1e-5)


class LowRank(sp.PromptEncoder):
    def build(self, setting):
        self.left = torch.nn.Parameter(torch.randn(self.length, 2))
        self.right = torch.nn.Parameter(torch.randn(2, setting.width))
        self.dropout = torch.nn.Dropout(0.2)

    def forward(self):
        return sp.Prompt(embeddings=self.dropout(self.left @ self.right))


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_users_method_trains_in_a_users_loop_and_saves(family, tmp_path):
    model = tiny.model(family)
    model.add_task("t", tiny.ECHO, LowRank(4))
    loader = DataLoader(tiny.moods(), batch_size=24, collate_fn=partial(model.collate, task="t"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for _ in range(20):
        for batch in loader:
            losses.append(model(batch).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[0]
    model.save_task("t", tmp_path / "t.safetensors")
    model.load_task(tmp_path / "t.safetensors", "again")
    assert model.predict(tiny.TEXTS, "again") == model.predict(tiny.TEXTS, "t")


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_answers_alike_from_its_own_weights(duplicate):
    model, rows, names = several("gpt2")
    rows[0] += "</s>"
    expected = model.predict(rows, names)
    twin = duplicate(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert twin.predict(rows, names) == expected


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_backbone_with_offloaded_layers(family, tmp_path):
    backbone, tokenizer = tiny.backbone(family)
    last = "model.layers.1" if family == "llama" else "model.decoder.layers.1"
    places = {name: "cpu" for name in backbone.state_dict() if not name.startswith(last)}
    dispatch_model(backbone, {**places, last: "disk"}, main_device="cpu", offload_dir=tmp_path)
    results = []
    for model in (tiny.model(family), sp.PromptModel(backbone, tokenizer)):
        model.add_task("t", tiny.MOOD, sp.PrefixTuning(3))
        model(model.collate(tiny.moods())).loss.backward()
        results.append([p.grad for p in model.prompts.parameters()])
    assert backbone.get_submodule(last).self_attn.q_proj.weight.is_meta
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_backbone_gives_nearly_the_same_gradient(bits, tmp_path):
    backbone, tokenizer = tiny.backbone("llama", hidden_size=64, intermediate_size=64, head_dim=16)
    for part in (backbone, tokenizer):
        part.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4"
    )
    gradients = []
    for options in ({}, {"quantization_config": config, "device_map": "cpu"}):
        model = sp.PromptModel.from_pretrained(tmp_path, "float32", "cpu", **options)
        if not options:
            model.add_task("t", tiny.ECHO, sp.PromptTuning(8))
            model.save_task("t", tmp_path / "t")
        model.load_task(tmp_path / "t", replace=True)
        model.predict(["the cat"])
        model.encoder("t").unfreeze()
        model(model.collate(tiny.moods())).loss.backward()
        gradients.append(next(model.prompts.parameters()).grad.flatten())
    assert (0.98 if bits == 8 else 0.6) < torch.cosine_similarity(*gradients, dim=0) < 0.999999


def test_rope_that_depends_on_the_batch_is_kept_to_its_fixed_range():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 5.0,
        "original_max_position_embeddings": 32,
    }
    model = tiny.model(
        "llama", rope_parameters={**rope, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    )
    model.add_task("t", tiny.MOOD)
    with pytest.warns(sp.SoftpromptWarning, match="1 of 2 rows"):
        beside_long = model.predict_proba(["the cat", "a dog " * 50])[0]
    assert beside_long == pytest.approx(model.predict_proba(["the cat"])[0], abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("bloom", {}, "AttentionInterface"),
        ("deberta-v2", {}, "AttentionInterface"),
        ("mamba", {}, "AttentionInterface"),
        (
            "lfm2",
            {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
            "outside attention",
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backbones_that_cannot_be_run_exactly_are_refused(model_type, options, reason, dtype):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=500, **tiny.BERT, **options)
    auto = (
        transformers.AutoModelForMaskedLM
        if "bert" in model_type
        else transformers.AutoModelForCausalLM
    )
    backbone = auto.from_config(config).to(dtype)
    with pytest.raises(
        sp.SoftpromptError, match=f"{type(backbone).__name__} can't be run exactly.*{reason}"
    ):
        sp.PromptModel(backbone, tiny.tokenizer("gpt"))


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    backbone, tokenizer = tiny.backbone("bert")
    for part in (backbone.base_model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(sp.SoftpromptError, match="would be random"):
        sp.PromptModel.from_pretrained(tmp_path)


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
