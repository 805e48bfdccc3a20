"""Tiny random models of every family, with tokenizers made on the spot."""

import csv
import string
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import softprompt as sp

WORDS = """the a it was is good bad very not great fine film food cat dog sat on mat and or this
that review answer question type text yes no maybe red green blue one two three dull fun plot"""
CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
NAMED = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


def _bytes(frame):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=[*NAMED.values(), "<mask>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + " ".join(WORDS.split())], trainer)
    core.post_processor = processors.TemplateProcessing(frame, None, [("<s>", 0), ("</s>", 2)])
    return core, {**NAMED, "mask_token": "<mask>", "chat_template": CHAT}


def _unigram():
    special = [*NAMED.values(), "<extra_id_0>", "<extra_id_1>"]
    pieces = [(token, 0.0) for token in special] + [("▁" + w, -2.0) for w in WORDS.split()]
    pieces += [(c, -5.0) for c in "▁" + string.ascii_letters + string.digits + ".,:?!/>_"]
    core = Tokenizer(models.Unigram(pieces, unk_id=3))
    core.add_special_tokens(special)
    spaces = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(spaces), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 2)])
    return core, {name: token for name, token in NAMED.items() if name != "bos_token"}


def _wordpiece():
    letters = string.ascii_letters + string.digits
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS.split(), *string.punctuation]
    tokens = dict.fromkeys([*tokens, *letters, *("##" + c for c in letters)])
    core = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    frame = [("[CLS]", 0), ("[SEP]", 2)]
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1"
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, frame)
    options = {f"{n}_token": f"[{n.upper()}]" for n in ("cls", "pad", "sep", "unk", "mask")}
    options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return core, options


@cache
def tokenizer(style):
    frames = {"gpt": "$A", "llama": "<s> $A", "roberta": "<s> $A </s>"}
    core, names = _bytes(frames[style]) if style in frames else globals()[f"_{style}"]()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT = {**SIZE, "intermediate_size": 48, "max_position_embeddings": 160}
LLAMA = {**BERT, "num_key_value_heads": 2, "head_dim": 12}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
T5 = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 3, "num_heads": 4}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 1}
BART = {"d_model": 32, "max_position_embeddings": 160, "scale_embedding": True}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}

# name: (model type, tokenizer, config)
DECODERS = {
    "gpt2": ("gpt2", "gpt", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 160}),
    "llama": ("llama", "llama", LLAMA),
    "qwen2": ("qwen2", "gpt", {**LLAMA, **WINDOW, "use_sliding_window": True}),
    "qwen3": ("qwen3", "gpt", LLAMA),
    "gemma": ("gemma", "llama", LLAMA),
    "gemma2": (
        "gemma2",
        "llama",
        {
            **LLAMA,
            **WINDOW,
            "query_pre_attn_scalar": 8,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma3": ("gemma3_text", "llama", {**LLAMA, **WINDOW, "query_pre_attn_scalar": 8}),
    "mistral": ("mistral", "llama", {**LLAMA, "sliding_window": 9, "num_hidden_layers": 4}),
    "olmo2": ("olmo2", "gpt", {**BERT, "num_key_value_heads": 2}),
    "gpt_neox": ("gpt_neox", "gpt", BERT),
    "opt": (
        "opt",
        "llama",
        {**SIZE, "ffn_dim": 48, "word_embed_proj_dim": 16, "max_position_embeddings": 160},
    ),
    "gpt_oss": (
        "gpt_oss",
        "gpt",
        {
            **LLAMA,
            **WINDOW,
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 131072,
        },
    ),
}
ENCODER_DECODERS = {
    "t5": ("t5", "unigram", T5),
    "flan_t5": (
        "t5",
        "unigram",
        {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "mt5": ("mt5", "unigram", T5),
    "bart": ("bart", "roberta", {**BART, "forced_eos_token_id": None}),
}
MASKED = {
    "bert": ("bert", "wordpiece", BERT),
    "roberta": ("roberta", "roberta", BERT),
    "distilbert": (
        "distilbert",
        "wordpiece",
        {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    ),
    "albert": ("albert", "wordpiece", {**BERT, "embedding_size": 16, "num_hidden_layers": 3}),
    "modernbert": (
        "modernbert",
        "roberta",
        {
            **BERT,
            "local_attention": 10,
            "global_attn_every_n_layers": 2,
            "cls_token_id": 0,
            "sep_token_id": 2,
        },
    ),
}
FAMILIES = DECODERS | ENCODER_DECODERS | MASKED

# These can't be packed. There is one for each way in which the padded runner treats a model.
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
DEBERTA |= {"position_buckets": 8, "position_biased_input": False}
MOBILE = {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1}
LOCAL = {"attention_types": [[["local", "global"], 1]], "window_size": 24}
PADDED_DECODERS = {
    "bloom": ("bloom", "gpt", SIZE),
    "gpt_neo": ("gpt_neo", "gpt", {**BERT, **LOCAL, "num_layers": 2}),
    "lfm2": ("lfm2", "llama", {**LLAMA, "layer_types": ["conv", "full_attention"]}),
    "qwen3_5": ("qwen3_5_text", "gpt", {**LLAMA, **HYBRID, "head_dim": 16}),
    "mamba": ("mamba", "gpt", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "rwkv": ("rwkv", "gpt", {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0}),
}
PADDED_ENCODER_DECODERS = {"mvp": ("mvp", "roberta", {**BART, "forced_eos_token_id": None})}
PADDED_MASKED = {
    "mpnet": ("mpnet", "wordpiece", BERT),
    "deberta": ("deberta-v2", "wordpiece", {**BERT, **DEBERTA}),
    "longformer": ("longformer", "roberta", {**BERT, "attention_window": 8}),
    "mobilebert": ("mobilebert", "wordpiece", {**BERT, **MOBILE}),
    "fnet": ("fnet", "wordpiece", BERT),
}
PADDED = PADDED_DECODERS | PADDED_ENCODER_DECODERS | PADDED_MASKED
KINDS = ["gpt2", "t5", "bert"]


def backbone(family, seed=0, **changes):
    model_type, style, options = (FAMILIES | PADDED)[family]
    ids = {
        "vocab_size": len(tokenizer(style)),
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(model_type, **{**ids, **options, **changes})
    auto = "Seq2SeqLM"
    if family in DECODERS | PADDED_DECODERS:
        auto = "CausalLM"
    elif family in MASKED | PADDED_MASKED:
        auto = "MaskedLM"
    torch.manual_seed(seed)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    # The usual start is so small that attention is flat, and a wrong position would not show.
    with torch.no_grad():
        for tensor in [*model.parameters(), getattr(model, "final_logits_bias", torch.ones(1))]:
            tensor.normal_(0, 0.2) if tensor.ndim > 1 else tensor.add_(torch.randn_like(tensor) / 9)
    return model, tokenizer(style)


def sentence_encoder(family="bert", **changes):
    """A masked LM's body, which has no head and so is pooled by the mean."""
    masked_lm, tokenizer = backbone(family, **changes)
    return sp.PromptModel(masked_lm.base_model, tokenizer)


def model(family, **changes):
    return sp.PromptModel(*backbone(family, **changes))


def jiggle(model, seed=0):
    """Move every prompt off its start, as training would."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.prompts.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)


TEXTS = [
    "the film was very good",
    "the film was not good and the plot was dull",
    "bad",
    "a cat sat on the mat and a dog sat on the cat and that was fun",
    "the food is great",
]
MOOD = sp.Task(
    "review: {text} it was", {"up": ["good", "very good"], "down": "bad", "flat": "not very good"}
)
ECHO = sp.Task("text: {text} answer:")


def moods(count=24):
    things, words = ["film", "food", "cat", "very dull plot"], ["good", "bad"]
    return [
        {
            "text": f"the {things[n // 2 % 4]} was{' very' * (n // 8 % 3)} {words[n % 2]}",
            "label": ["up", "down"][n % 2],
            "target": ["yes", "no"][n % 2],
        }
        for n in range(count)
    ]


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def task_tokens(setting, length):
    """The default start's tokens. A prefix keeps them at full strength, as the user's choice."""
    return sp.init.task(setting, length)
