"""Backbones that can't be packed, against transformers on one unpadded row at a time."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from generating import generate
from mixed import assert_same_gradients, close, mean_loss
from server import call, serving
from transformers import AttentionInterface, GenerationConfig

import softprompt as sp
from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.engine.padded import cache as padded_cache
from softprompt.engine.padded import runner as padded_runner
from softprompt.engine.padded.cache import CacheAbilities
from softprompt.engine.padded.head import WholeModelHead
from softprompt.engine.padded.rows import PaddedRow
from softprompt.tasks import Example, GenerationOptions

WORDS = (21, 22, 23)
"""A learned prompt is given the embeddings of these ids, so that transformers can read it too."""
INPUTS = [tuple(range(30, 30 + length)) for length in (2, 30, 7, 8)]
GENERATORS = [*tiny.PADDED_DECODERS, *tiny.PADDED_ENCODER_DECODERS]

loaded = cache(tiny.model)


def example_for(runner, tokens, **options):
    start_ids = runner.spec.decoder_start_ids
    return Example(tokens, mask_index=len(tokens) - 1, decoder_start_ids=start_ids, **options)


def plain_logits(backbone, example, written=(), **keywords):
    """The logits that follow the `written` part of an answer."""
    ids = [WORDS[-1 - token] if token < 0 else token for token in example.tokens]
    if backbone.config.is_encoder_decoder:
        keywords["decoder_input_ids"] = torch.tensor([example.decoder_start_ids + written])
    else:
        ids += written
    return backbone(input_ids=torch.tensor([ids]), use_cache=False, **keywords).logits[0, -1]


def prefix_for(runner, length=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    prefixes = {
        site: torch.randn(layers, 2, length, *shape, generator=generator).requires_grad_()
        for site, (layers, *shape) in runner.sites.items()
    }
    return Prompt(prefixes=prefixes)


@pytest.mark.parametrize("family", tiny.PADDED)
def test_each_row_has_its_plain_logits_and_gradient(family, monkeypatch):
    monkeypatch.setattr(padded_runner, "CPU_CALL_TOKENS", 30)  # So that these take two calls.
    runner = loaded(family).runner
    assert runner.description.startswith("padded")
    learned = runner.embed(WORDS).requires_grad_()
    rows = [engine.ModelInput(Prompt(), example_for(runner, ids)) for ids in INPUTS]
    prompt = Prompt(learned)
    rows += [engine.ModelInput(prompt, example_for(runner, (-1, -2, -3, *ids))) for ids in INPUTS]

    backbone = copy.deepcopy(runner.model)

    def use_learned(module, inputs, output):
        for word, embedding in zip(WORDS, learned, strict=True):
            output = torch.where(inputs[0][..., None] == word, embedding, output)
        return output

    stack = backbone.get_encoder() if runner.kind == "encoder-decoder" else backbone
    stack.get_input_embeddings().register_forward_hook(use_learned)
    expected = torch.stack([plain_logits(backbone, row.example) for row in rows])
    for checkpoint in (False, True):
        hidden = runner.forward(rows, checkpoint)
        logits = runner.head(hidden.states)[hidden.answer_index]
        close(logits, expected)
    assert_same_gradients(logits.logsumexp(1).sum(), expected.logsumexp(1).sum(), [learned])


@pytest.mark.parametrize("family", ["bloom", "qwen3_5", "rwkv", "mvp"])
def test_labels_of_several_tokens_have_their_plain_probabilities(family, monkeypatch):
    monkeypatch.setattr(padded_runner, "CPU_CALL_TOKENS", 40)  # So that a cache is worth using.
    runner = loaded(family).runner
    answers = ((5,), (5, 6, 7), (5, 6), (8, 9), (5, 9, 9, 6))
    options = {"answers": answers, "labels": (0, 1, 2, 3, 4)}
    examples = [example_for(runner, (-1, -2, -3, *ids), **options) for ids in INPUTS[:3]]
    expected = torch.zeros(len(examples), len(answers))
    for row, example in enumerate(examples):
        for label, answer in enumerate(answers):
            for count, token in enumerate(answer):
                logits = plain_logits(runner.model, example, answer[:count])
                expected[row, label] += logits.log_softmax(0)[token]

    prompt = Prompt(runner.embed(WORDS).requires_grad_())
    rows = [engine.ModelInput(prompt, example) for example in examples]
    with torch.no_grad():
        close(engine.scores(runner, rows).log_softmax(1), expected.log_softmax(1))
    # With checkpointing, each answer has a row of its own and no cache is used.
    losses = [mean_loss(runner, rows, checkpoint=checkpoint) for checkpoint in (False, True)]
    close(losses[0], -expected.log_softmax(1)[:, 0].mean())
    assert_same_gradients(*losses, [prompt.embeddings])


@pytest.mark.parametrize("family", ["lfm2", "mvp", "deberta"])
def test_the_inputs_states_are_read_beside_answers(family):
    runner = loaded(family).runner
    tagged = Example(INPUTS[2], answers=((-1,), (-2,)), objective="tags", token_indices=(1, 6))
    rows = [example_for(runner, INPUTS[1]), tagged]
    hidden = runner.forward([engine.ModelInput(Prompt(), example) for example in rows])
    stack = runner.model.get_encoder() if family == "mvp" else runner.model.base_model
    expected = stack(torch.tensor([tagged.tokens]))[0][0, [1, 6]]
    close(hidden.input_states[hidden.input_index], expected)


def test_a_head_that_cannot_be_cut_out_gives_logits_and_label_vectors():
    runner = loaded("mobilebert").runner
    assert isinstance(runner.head, WholeModelHead)
    states = runner.forward([engine.ModelInput(Prompt(), example_for(runner, INPUTS[2]))]).states
    vectors = torch.randn(3, runner.head.features)
    close(runner.head.against(states, vectors), runner.head.features_of(states) @ vectors.T)


def _attention_with_prefix(module, query, key, value, mask, scaling, prefix, **unused):
    keys, values = prefix[0].transpose(1, 2)[:, None]  # These models have one attention layer.
    key, value = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(keys.shape[2])
    output = F.scaled_dot_product_attention(
        query, key, value, visible, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


AttentionInterface.register("with_prefix", _attention_with_prefix)


def plain_logits_with_prefix(family, runner, prompt, example):
    backbone = copy.deepcopy(runner.model)
    [prefix] = prompt.prefixes.values()
    length = prefix.shape[2]
    positions = torch.arange(len(example.tokens))[None]
    if runner.kind == "decoder":
        backbone.config._attn_implementation = "with_prefix"
        return plain_logits(backbone, example, position_ids=positions + length, prefix=prefix)

    names = (".k", ".v") if family == "mpnet" else (".key_proj", ".value_proj")
    projections = [module for name, module in backbone.named_modules() if name.endswith(names)]
    tokens = (7,) * length + example.tokens
    for projection, given in zip(projections, prefix.flatten(0, 1).flatten(2), strict=True):

        def use_prefix(module, inputs, output, given=given):
            if output.shape[1] != len(tokens):
                return output  # DeBERTa's relative positions.
            return torch.cat([given[None], output[:, length:]], 1)

        projection.register_forward_hook(use_prefix)
    positions = F.pad(positions, (length, 0)) + (2 if family == "mpnet" else 0)
    return plain_logits(backbone, replace(example, tokens=tokens), position_ids=positions)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "mpnet", "deberta"])
def test_a_prefix_is_attended_to_at_every_attention_layer(family, checkpoint):
    runner = loaded(family).runner
    prompts = [prefix_for(runner), prefix_for(runner, seed=1), prefix_for(runner, length=5)]
    pairs = zip([*prompts, prompts[0]], INPUTS, strict=True)
    rows = [engine.ModelInput(prompt, example_for(runner, ids)) for prompt, ids in pairs]
    hidden = runner.forward(rows, checkpoint)
    logits = runner.head(hidden.states)[hidden.answer_index]
    expected = torch.stack([plain_logits_with_prefix(family, runner, *row) for row in rows])
    close(logits, expected)
    prefixes = [prefix for prompt in prompts for prefix in prompt.prefixes.values()]
    assert_same_gradients(logits.logsumexp(1).sum(), expected.logsumexp(1).sum(), prefixes)


def test_checkpointing_keeps_fewer_activations():
    runner = loaded("bloom").runner
    row = engine.ModelInput(prefix_for(runner), example_for(runner, INPUTS[1]))

    def kept_values(checkpoint):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), int):
            runner.forward([row], checkpoint)
        return sum(sizes)

    assert kept_values(True) < kept_values(False) / 4


@pytest.mark.parametrize("family", ["mamba", "longformer"])
def test_a_prefix_is_refused_where_attention_cannot_take_one(family):
    with pytest.raises(sp.SoftpromptError, match=r"can't take a prefix.*PromptTuning"):
        loaded(family).add_task("t", tiny.MOOD, sp.PrefixTuning(2))


def request_for(row, num_beams, max_new_tokens):
    options = GenerationOptions(num_beams=num_beams, max_new_tokens=max_new_tokens)
    return engine.GenerationRequest(row, options, eos_ids=(), detokenize=str)


def plain_generate(backbone, request, before=()):
    example = request.row.example
    ids = [WORDS[-1 - token] if token < 0 else token for token in (*before, *example.tokens)]
    length = request.options.max_new_tokens
    backbone = copy.deepcopy(backbone)
    backbone.generation_config = GenerationConfig(
        pad_token_id=1, decoder_start_token_id=next(iter(example.decoder_start_ids), None)
    )
    num_beams = request.options.num_beams
    output = backbone.generate(
        torch.tensor([ids]), max_new_tokens=length, num_beams=num_beams, use_cache=False
    )
    return tuple(output[0, -length:].tolist())


@pytest.mark.parametrize("family", GENERATORS)
def test_generation_token_for_token(family):
    model = loaded(family)
    runner = model.runner
    learned = Prompt(runner.embed(WORDS))
    rows = [engine.ModelInput(Prompt(), example_for(runner, ids)) for ids in INPUTS[:2]]
    rows += [engine.ModelInput(learned, example_for(runner, (-1, -2, *ids))) for ids in INPUTS[2:]]
    requests = list(map(request_for, rows, [1, 1, 3, 2], [7, 3, 5, 4]))
    expected = [plain_generate(runner.model, request) for request in requests]
    assert generate(model, requests) == expected
    assert generate(model, requests, steps_between_arrivals=1) == expected
    # RWKV keeps its state in a list of its own, and so reads each sequence again at every step.
    assert runner.cache_abilities() == (None if family == "rwkv" else CacheAbilities())


@pytest.mark.parametrize("family", ["bloom", "gpt_neo"])
def test_the_prefix_of_some_words_generates_as_those_words_do(family):
    """GPT-Neo's window is shorter than the longest row, whose padding must not hide a prefix."""
    model = loaded(family)
    prompt = Prompt(prefixes=model.runner.activations(model.runner.embed(WORDS), (), ()))
    rows = [engine.ModelInput(prompt, Example(ids)) for ids in INPUTS]
    requests = list(map(request_for, rows, [1, 2, 1, 1], [8, 4, 8, 8]))
    expected = [plain_generate(model.backbone, request, before=WORDS) for request in requests]
    assert generate(model, requests) == expected
    assert generate(model, requests, steps_between_arrivals=1) == expected


def test_rows_that_join_late_share_one_call(monkeypatch):
    model = loaded("lfm2")
    model.runner.cache_abilities()
    decode = type(model.runner.decoder).decode
    sizes = []

    def counted(self, token_ids, *arguments):
        sizes.append(len(token_ids))
        return decode(self, token_ids, *arguments)

    monkeypatch.setattr(type(model.runner.decoder), "decode", counted)
    rows = [engine.ModelInput(Prompt(), Example(ids)) for ids in INPUTS[:3]]
    generate(model, [request_for(row, 1, 4) for row in rows], steps_between_arrivals=1)
    assert sizes == [1, 2, 3, 2, 1]


def test_what_a_cache_gets_wrong_is_not_used(monkeypatch):
    join = padded_cache.join
    monkeypatch.setattr(padded_cache, "join", lambda cache, _, width: join(cache, cache, width))
    assert tiny.model("bloom").runner.cache_abilities() == CacheAbilities(joins=False)
    # With biases, padding on the left reaches Mamba's state.
    assert not tiny.model("mamba", use_bias=True).runner.cache_abilities().pads


def test_rows_are_split_by_length_to_waste_little():
    runner = loaded("bloom").runner
    rows = [PaddedRow(None, (), (5,) * n, ()) for n in (10, 400, 12, 11, 390)]
    assert list(runner.split(rows)) == [[1, 4], [2, 3, 0]]


@pytest.mark.filterwarnings("ignore:.*for every row")  # A random model learns little.
@pytest.mark.parametrize(
    ("family", "method"),
    [("lfm2", sp.PrefixTuning), ("mamba", sp.PTuning), ("mpnet", sp.PrefixTuning)],
)
def test_a_task_is_trained_saved_and_answered(family, method, tmp_path):
    load = tiny.sentence_encoder if family == "mpnet" else tiny.model
    model = load(family)
    model.add_task("t", sp.Task("{text}", ["up", "down"]), method(4))
    rows = tiny.moods(8)
    loss = model(model.collate(rows)).loss.item()
    sp.Trainer(model, "t", steps=4, batch_size=8).fit(rows)
    assert model(model.collate(rows)).loss.item() < loss

    model.save_task("t", tmp_path / "t.safetensors")
    other = load(family)
    other.load_task(tmp_path / "t.safetensors")
    assert other.predict_proba(rows)[0] == pytest.approx(model.predict_proba(rows[:1])[0], abs=1e-4)
    assert "padded" in str(model)
    if family != "mpnet":
        model.add_task("echo", tiny.ECHO, method(2))
        options = {"max_new_tokens": 4, "do_sample": True, "seed": 0}
        together = model.generate(tiny.TEXTS, "echo", **options)
        assert together[:1] == model.generate(tiny.TEXTS[:1], "echo", **options)
        assert model.logits(tiny.TEXTS, "echo").shape[0] == len(tiny.TEXTS)


def test_rows_of_every_kind_of_task_mix_in_one_pass():
    model = tiny.model("lfm2")
    model.add_task("tags", sp.Task("{text}", ["a", "b"], multi_label=True), sp.PrefixTuning(3))
    model.add_task("spans", sp.Task("{text}", ["pet"], extract="text"), sp.PromptTuning(3))
    model.add_task("chat", sp.Task("{messages}", chat=True), sp.PTuning(3, hidden=8))
    messages = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    rows = {
        "tags": {"text": "the cat sat", "label": ["a"]},
        "spans": {"text": "the cat sat", "spans": [{"start": 4, "end": 7, "label": "pet"}]},
        "chat": {"messages": messages * 2},
    }
    alone = [model(model.collate([row], name)).loss for name, row in rows.items()]
    close(model(model.collate(list(rows.values()), list(rows))).losses, torch.stack(alone))


def test_a_hybrid_is_served():
    model = tiny.model("lfm2")
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning(3))
    expected = model.generate(tiny.TEXTS[:2], max_new_tokens=4)
    body = {"model": "echo", "prompt": tiny.TEXTS[:2], "max_tokens": 4, "temperature": 0}
    with serving(model) as port:
        _, reply = call(port, "/v1/completions", body)
    assert [choice["text"].strip() for choice in reply["choices"]] == [e.strip() for e in expected]


def test_an_answer_that_is_too_long_for_leds_decoder_is_refused():
    sizes = {name: size for name, size in tiny.BART.items() if "coder" in name}
    config = transformers.LEDConfig(
        **sizes, d_model=32, vocab_size=500, attention_window=8, max_decoder_position_embeddings=24
    )
    model = sp.PromptModel(
        transformers.LEDForConditionalGeneration(config), tiny.tokenizer("roberta")
    )
    model.add_task("echo", tiny.ECHO)
    long_text = "the film was good " * 20
    assert len(model.generate([long_text], min_new_tokens=24, max_new_tokens=24)) == 1
    with pytest.raises(sp.SoftpromptError, match="has 24 positions"):
        model.generate([long_text], max_new_tokens=25)
    with pytest.raises(sp.SoftpromptError, match="has 24 positions"):
        model(model.collate([{"text": "fine", "target": long_text}]))
