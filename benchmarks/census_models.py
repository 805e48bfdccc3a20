"""Build a tiny random model of any type in transformers, by shrinking its default config."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

VOCABULARY_SIZE = 400
NUM_LAYERS = 4
MAX_PARAMETERS = 20_000_000
"""A model that is still larger has a size that nothing here shrinks, and is never allocated."""

# A type that is in several of these is counted once, as the first.
AUTO_CLASSES = {
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}

# Each size, and the config fields that are set to it. Windows are shorter than the longer rows.
FIELDS_BY_SIZE = {
    VOCABULARY_SIZE: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size
        decoder_vocab_size encoder_vocab_size unpadded_vocab_size text_vocab_size""",
    256: "max_position_embeddings n_positions max_seq_len context_length",
    48: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim dff
        ffn_hidden_size intermediate_size_mlp d_inner dim_ff feed_forward_size
        dense_intermediate_size prefix_dense_intermediate_size""",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim attention_hidden_size pooler_hidden_size input_embedding_size
        output_embedding_size cross_attention_hidden_size true_hidden_size intra_bottleneck_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        o_lora_rank global_head_dim chunk_size mamba_chunk_size mamba_d_head mamba_head_dim
        entity_vocab_size entity_emb_size index_head_dim""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim qk_head_dim
        sliding_window sliding_window_size window_size attention_chunk_size attention_window
        attention_window_size local_attention local_radius linear_key_head_dim linear_head_dim
        linear_value_head_dim hidden_size_per_layer_input state_size ssm_state_size mamba_d_state
        laurel_rank index_topk""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        qk_nope_head_dim qk_rope_head_dim rotary_dim linear_num_value_heads linear_num_heads
        mamba_n_heads mamba_num_heads n_mamba_heads""",
    2: """encoder_layers decoder_layers num_encoder_layers num_decoder_layers depth moe_k moe_topk
        num_key_value_heads num_experts_per_tok num_experts_per_token top_k_experts o_groups
        linear_num_key_heads num_kv_shared_layers""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        attn_layer_offset""",
}
SIZES = {name: size for size, names in FIELDS_BY_SIZE.items() for name in names.split()}
# With few heads, a sparse attention's indexer gives tied scores, and picks among them by chance.
SIZES["index_n_heads"] = 32
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
SIZES |= dict.fromkeys(LAYER_COUNTS, NUM_LAYERS)
SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
SPECIAL_TOKENS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}

HYBRID_LAYERS = ["linear_attention", "full_attention"] * 2
SHARED_ATTENTION = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "attention_hidden_size": 64,
    "attention_head_dim": 16,
    "num_key_value_heads": 4,
}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}

# What those rules get wrong or a default config leaves out, by the type of a config or sub-config.
OVERRIDES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "bert-generation": {"is_decoder": True},
    "blt": {"use_cache": False, "encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {**ROPE, "mrope_section": [1, 1, 2]}}
    },
    "cpmant": {"prompt_types": 3, "prompt_length": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_audio_encoder": {
        "adapter_input_size": 32,
        "adapter_out_dim": 32,
        "downsample_hidden_size": 8,
    },
    "dots3_note_text": {
        "per_layer_config": {},
        "head_dim": 8,
        "shared_experts_intermediate_size": 16,
    },
    "dots3_note_vision_encoder": {
        "adapter_in_dim": 32,
        "adapter_out_dim": 32,
        "per_layer_config": {},
    },
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "esm": {"vocab_size": VOCABULARY_SIZE, "mask_token_id": 4},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID_LAYERS},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_pool_size": 32,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
        "mlp_only_intermediate_size": 48,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4, "num_layers": 2},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mobilebert": {"embedding_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron3_diarization": {"head_config": {"hidden_size": 32, "audio_hidden_size": 32}},
    "neomme": {"head_dim": 16},
    "perceiver": {"num_latents": 8, "d_latents": 32, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 16], "hash_seed": 0},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": NUM_LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_ATTENTION,
    "zamba2": SHARED_ATTENTION,
    "zaya": {"num_experts_per_tok": 1},
}


def model_types():
    """The name of every causal, sequence-to-sequence and masked language model, in order."""
    return sorted({name for names in AUTO_CLASSES.values() for name in names})


def auto_class_of(model_type):
    return next(auto_class for auto_class, names in AUTO_CLASSES.items() if model_type in names)


def build_model(model_type, **options):
    """A tiny model of this type. Every call gives it the same weights."""
    auto_class = auto_class_of(model_type)
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**shrink(default))
    with torch.device("meta"):
        num_parameters = auto_class.from_config(config).num_parameters()
    if num_parameters > MAX_PARAMETERS:
        raise ValueError(f"it still has {num_parameters:,} parameters")

    torch.manual_seed(0)
    config = type(default)(**shrink(default))
    model = auto_class.from_config(config, dtype=torch.float32, **options).eval()
    # The usual start is so small that attention is flat, and a wrong position would not show.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.15)
            else:
                weight += torch.randn_like(weight) / 9
    return model


def shrink(config):
    """The arguments for a config like this one, with small sizes and our special tokens."""
    fields = config.to_dict()
    num_layers = None
    for name in LAYER_COUNTS:
        num_layers = fields.get(name) or num_layers
    small = {}
    for name, value in fields.items():
        sub_config = vars(config).get(name)
        if isinstance(sub_config, transformers.PreTrainedConfig):
            small[name] = {**shrink(sub_config), "model_type": sub_config.model_type}
        elif name in SPECIAL_IDS:
            small[name] = SPECIAL_IDS[name]
        elif name in ("forced_eos_token_id", "forced_bos_token_id"):
            small[name] = None
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            small[name] = min(value, VOCABULARY_SIZE - 1)
        elif name in SIZES and type(value) is int and value > 0:
            small[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == num_layers:
            small[name] = shorten(value, SIZES.get(name))
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        # Latent attention has keys for every head, and `head_dim` is only their rotated part.
        small["num_key_value_heads"] = SIZES["num_attention_heads"]
        small.pop("head_dim", None)
    for name, value in OVERRIDES.get(config.model_type, {}).items():
        small[name] = small.get(name, {}) | value if isinstance(value, dict) else value
    return small


def shorten(per_layer, size):
    """A list with an entry for each of `NUM_LAYERS`, which keeps every type of layer."""
    if size is not None:
        return [size] * NUM_LAYERS
    distinct = []
    for entry in per_layer:
        if entry not in distinct:
            distinct.append(entry)
    return [distinct[layer % len(distinct)] for layer in range(NUM_LAYERS)]


def build_tokenizer(frame):
    """A tokenizer in which each letter is a word. `frame` places its special tokens."""
    tokens = [*SPECIAL_TOKENS.values(), *string.ascii_letters, "."]
    tokens += [f"w{index}" for index in range(len(tokens), VOCABULARY_SIZE)]
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(frame, None, [("<s>", 0), ("</s>", 2)])
    names = {f"{name}_token": token for name, token in SPECIAL_TOKENS.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
