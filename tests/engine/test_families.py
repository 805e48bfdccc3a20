"""Families that are packed only by way of a quirk, against the plain transformers computation."""

import copy
from functools import cache

import mixed
import peft
import plain
import pytest
import tiny
import torch
import transformers
from mixed import assert_same_gradients, close, inputs_for, mean_loss, rows_for

import softprompt as sp
from softprompt.engine.packed_runner import PackedRunner
from softprompt.engine.patching import with_attention

PER_LAYER = {
    **tiny.LLAMA,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 500,
    "final_logit_softcapping": 5.0,
    # A learned token has the padding token's per-layer embeddings.
    "pad_token_id": plain.PLACEHOLDER,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
IDS = {"vocab_size": 500, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
T5GEMMA_STACK = {**tiny.LLAMA, **tiny.WINDOW, **IDS, "attn_logit_softcapping": 2.0}
TRANSLATION = {**tiny.BART, "decoder_start_token_id": 2, "forced_eos_token_id": None}

# model type: (its auto class, its config). Windows and chunks are shorter than the rows.
FAMILIES = {
    "gemma3n_text": (
        "CausalLM",
        {**PER_LAYER, "laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.9]},
    ),
    "gemma4_text": (
        "CausalLM",
        {
            **PER_LAYER,
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
        },
    ),
    "llama4_text": (
        "CausalLM",
        {
            **tiny.LLAMA,
            **EXPERTS,
            "intermediate_size_mlp": 48,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 5,
            "floor_scale": 4,
            "attn_scale": 1.0,
        },
    ),
    "deepseek_v3": (
        "CausalLM",
        {
            **tiny.BERT,
            "num_key_value_heads": 4,
            "kv_lora_rank": 8,
            "q_lora_rank": 16,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 4,
            "v_head_dim": 6,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 2,
            "topk_group": 1,
            "moe_intermediate_size": 16,
        },
    ),
    "phimoe": ("CausalLM", {**tiny.BERT, **EXPERTS, "num_key_value_heads": 2, "sliding_window": 6}),
    "umt5": ("Seq2SeqLM", tiny.T5),
    "t5gemma": ("Seq2SeqLM", {"encoder": T5GEMMA_STACK, "decoder": T5GEMMA_STACK}),
    "marian": ("Seq2SeqLM", TRANSLATION),
    "pegasus": ("Seq2SeqLM", TRANSLATION),
    "m2m_100": ("Seq2SeqLM", TRANSLATION),
}
METHODS = ("hard", "prompt", "prefix")
NOT_FOR_PEFT = {
    ("gemma3n_text", "prompt"): "an embedding of each token for every layer",
    ("gemma4_text", "prompt"): "an embedding of each token for every layer",
    ("gemma3n_text", "prefix"): "reuse the keys of others",
    ("gemma4_text", "prefix"): "reuse the keys of others",
    ("deepseek_v3", "prefix"): "don't all have the one shape",
    ("marian", "prompt"): "other logits than for the same tokens' ids",
    ("pegasus", "prompt"): "other logits than for the same tokens' ids",
    # With untied embeddings, PEFT looks tokens up in a table that the encoder doesn't use.
    ("m2m_100", "prompt"): "other logits than for the same tokens' ids",
}

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@cache
def loaded(family):
    auto_class, options = FAMILIES[family]
    tokenizer = tiny.tokenizer("llama" if auto_class == "CausalLM" else "roberta")
    # With tied embeddings, a random model only repeats its last token.
    config = transformers.AutoConfig.for_model(family, **IDS | options, tie_word_embeddings=False)
    torch.manual_seed(0)
    backbone = getattr(transformers, f"AutoModelFor{auto_class}").from_config(config).eval()
    with torch.no_grad():
        for weight in backbone.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.2)
            else:
                weight += torch.randn_like(weight) / 9
    model = sp.PromptModel(backbone, tokenizer)
    assert isinstance(model.runner, PackedRunner)
    for name in METHODS:
        model.add_task(name, tiny.ECHO, mixed.METHODS[name]())
    tiny.jiggle(model)
    return model


def test_the_limit_on_a_row_is_the_configs(family):
    expected = None if family == "umt5" else tiny.BERT["max_position_embeddings"]
    assert loaded(family).runner.spec.positions == expected


def test_a_mixed_batch_has_the_plain_losses_and_gradients(family):
    model = loaded(family)
    rows = rows_for(family)[1:4] * len(METHODS)
    names = [name for name in METHODS for _ in range(3)]
    examples = model.collate(rows, names).examples
    losses = [
        plain.Plain(model, name).loss(examples[3 * index : 3 * index + 3])
        for index, name in enumerate(METHODS)
    ]
    expected = torch.stack(losses).mean()
    loss = mean_loss(model.runner, inputs_for(model, rows, names), checkpoint=True)
    close(loss, expected)
    assert_same_gradients(loss, expected, list(model.prompts.parameters()))


def test_greedy_generation_is_the_plain_one(family):
    model = loaded(family)
    row = rows_for(family)[1]
    expected = []
    for name in METHODS:
        [example] = model.collate([row], name).examples
        ids = plain.Plain(model, name).generate(example, [2], max_new_tokens=8)
        expected.append(model.tokenizer.decode(ids, skip_special_tokens=True).strip())
    for _ in range(2):  # The second call finds each task's first tokens in the cache.
        texts = model.generate([row] * len(METHODS), list(METHODS), max_new_tokens=8)
        assert [text.strip() for text in texts] == expected


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("method", ["prompt", "prefix"])
def test_an_export_gives_the_same_logits_in_peft_or_is_refused(family, method, tmp_path):
    model = loaded(family).without_tasks()
    if method == "prompt":
        model.add_task("t", tiny.ECHO, sp.PromptTuning(3, before_bos=True))
    else:
        model.add_task("t", tiny.ECHO, sp.PrefixTuning(3, decoder_only=True))
    if (family, method) in NOT_FOR_PEFT:
        with pytest.raises(sp.SoftpromptError, match=NOT_FOR_PEFT[family, method]):
            model.export_task("t", tmp_path)
        return
    model.export_task("t", tmp_path)
    # transformers' SDPA path may leave out Gemma's cap on scores.
    backbone = with_attention(copy.deepcopy(model.backbone), "eager")
    peer = peft.PeftModel.from_pretrained(backbone, tmp_path).eval()
    inputs = model.tokenizer("text: fine film answer:", return_tensors="pt")
    if model.kind == "encoder-decoder":
        inputs["decoder_input_ids"] = torch.tensor([model.runner.spec.decoder_start_ids])
    close(peer(**inputs).logits[:, -1], model.logits(["fine film"]))
