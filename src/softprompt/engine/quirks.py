"""Where architectures differ. Each quirk is found by a module's traits, not by its name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from softprompt.engine.patching import clone, current_forward, override

if TYPE_CHECKING:
    from transformers.models.albert.modeling_albert import AlbertTransformer
    from transformers.models.gemma3n.modeling_gemma3n import Gemma3nTextModel
    from transformers.models.llama4.modeling_llama4 import Llama4TextAttention
    from transformers.models.t5.modeling_t5 import T5Attention


def keep_gradients_true(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights into a form whose gradient is wrong."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def adapt(patched_model: nn.Module) -> None:
    """Change a cloned model wherever its code assumes one ordinary row."""
    for module in list(patched_model.modules()):
        if hasattr(module, "has_relative_attention_bias"):
            _use_relative_bias(module)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module)["attn_temperature_tuning"] = False
            override(module, _attend_with_temperature)
        if hasattr(module, "_maybe_slice_kv_shared_inputs"):
            vars(module)["_maybe_slice_kv_shared_inputs"] = _keep_every_token
        config = vars(module).get("config")
        if config is not None and getattr(config, "use_bidirectional_attention", None) == "vision":
            # Gemma 4's mask would look tokens up by index, to find the images that we never have.
            config.use_bidirectional_attention = None
        if hasattr(module, "albert_layer_groups"):
            _unshare_layers(module)


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head. Llama 4 misnames it, so that `base_model` is the whole."""
    if model.base_model is model and model.get_output_embeddings() is not None:
        return getattr(model, "model", model)
    if list(model.base_model._modules) == ["decoder"]:
        return model.base_model.decoder  # TrOCR's wrapper around it has no input embeddings.
    return model.base_model


def outer_biases(model: nn.Module, projection_name: str) -> list[tuple[str, str]]:
    """The biases that modules around the output layer add to its logits, as BART and ESM do.

    Returns:
        For each, the name of its module and its own name there.
    """
    vocabulary_size = model.get_submodule(projection_name).out_features
    path = projection_name.split(".")
    found = []
    for depth in range(len(path)):
        module_name = ".".join(path[:depth])
        module = model.get_submodule(module_name)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and tensor.shape[-1:] == (vocabulary_size,):
                found.append((module_name, name))
    return found


def per_layer_inputs(stack: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Gemma 3n and 4 look up a second embedding of each token for every layer.

    Returns:
        A function from `[batch, seq]` ids to the stack's `per_layer_inputs` argument, or None if
        it takes none. A learned token, whose id is negative, gets the padding token's, as the
        tokens of an image do.
    """
    for module in stack.modules():
        if "embed_tokens_per_layer" in module._modules:
            return partial(_look_up_per_layer, cast("Gemma3nTextModel", module))
    return None


def treat_as_learned(patched_model: nn.Module, positions: slice) -> None:
    """Make a cloned model that is given ids read the tokens at `positions` as learned ones."""
    for module in patched_model.modules():
        table = module._modules.get("embed_tokens_per_layer")
        if table is not None:
            override(table, _look_up_padding_at, current_forward(table), positions)


def first_position(stack: nn.Module) -> int:
    """The position id of a row's first token. RoBERTa and MPNet count from their padding id."""
    embeddings = getattr(stack, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_inputs_embeds"):
        return embeddings.padding_idx + 1
    return 0


def detach_positions(stack: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Take over a table of positions, such as BART's, that ignores `position_ids`.

    Returns:
        A function that adds `[tokens]` positions to `[1, tokens, width]` embeddings, which the
        stack itself no longer does; or None if the stack has no such table.
    """
    table = stack._modules.get("embed_positions")
    if table is None:
        return None
    working_table = clone(table)
    override(table, _no_positions)
    # Marian and Pegasus scale the embeddings outside their layer, and before adding positions.
    scale = vars(stack).get("embed_scale", 1.0)
    vars(stack)["embed_scale"] = 1.0
    return partial(_add_positions, working_table, scale)


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest row whose result doesn't depend on its batch, or None if there is no limit.

    Past its original context, LongRoPE picks its frequencies by the batch's longest row.
    Dynamic RoPE does the same past `max_position_embeddings`.
    """
    for name in ("encoder", "text_config"):  # T5Gemma and vision-language models nest theirs.
        if isinstance(getattr(config, name, None), PreTrainedConfig):
            config = getattr(config, name)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    # MPT and LED have names of their own for it.
    for name in ("max_position_embeddings", "max_seq_len", "max_encoder_position_embeddings"):
        limit = getattr(config, name, None)
        if limit is not None:
            return limit if limit > 0 else None  # XLNet's is -1.
    return None


@dataclass(frozen=True)
class _RelativeBias:
    """T5's bias for real positions. Its own would be a square over the whole packed row."""

    module: "T5Attention"
    takes_bucket_options: bool = True

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """From `[n, queries, 1]` and `[n, 1, keys]` to `[n, heads, queries, keys]`."""
        module = self.module
        if not module.has_relative_attention_bias:
            return query_positions.new_zeros(())
        distances = key_positions - query_positions  # [n, queries, keys]
        if self.takes_bucket_options:
            buckets = module._relative_position_bucket(
                distances,
                bidirectional=not module.is_decoder,
                num_buckets=module.relative_attention_num_buckets,
                max_distance=module.relative_attention_max_distance,
            )
        else:
            buckets = module._relative_position_bucket(distances)
        return module.relative_attention_bias(buckets).permute(0, 3, 1, 2).contiguous()


def _use_relative_bias(module: "T5Attention") -> None:
    if "position_bias" in inspect.signature(type(module).forward).parameters:
        override(module, _attend_with_relative_bias)
        return
    # Each layer of UMT5 computes a bias of its own or, if it has no table, a square of zeros.
    bias = None
    if module.has_relative_attention_bias:
        bias = _RelativeBias(module, takes_bucket_options=False)
    vars(module).update(has_relative_attention_bias=True, compute_bias=partial(_constant, bias))


def _constant(value: object, *args: object, **kwargs: object) -> object:
    return value


def _attend_with_relative_bias(
    module: "T5Attention",
    *args: object,
    position_bias: _RelativeBias | None = None,
    **kwargs: object,
) -> tuple[Tensor, ...]:
    # T5 hands the first layer's bias on to the others, whatever it is.
    bias = position_bias or _RelativeBias(module)
    return type(module).forward(module, *args, position_bias=bias, **kwargs)


def _attend_with_temperature(
    module: "Llama4TextAttention", *args: object, **kwargs: object
) -> tuple[Tensor, ...]:
    """Llama 4 sharpens late tokens' attention, but by their index and not their position id."""

    def query_scale(positions: Tensor) -> Tensor:
        steps = torch.floor((positions.float() + 1) / module.floor_scale)
        return torch.log1p(steps) * module.attn_scale + 1

    return type(module).forward(module, *args, query_scale=query_scale, **kwargs)


def _keep_every_token(*args: object, **kwargs: object) -> tuple[object, ...]:
    """Gemma 4 would slice its states, per-layer inputs, rotations and masks to the last tokens."""
    return args[:4]


def _look_up_per_layer(text_model: "Gemma3nTextModel", token_ids: Tensor) -> Tensor:
    """From `[batch, seq]` ids to `[batch, seq, layers, size]`."""
    table = text_model.embed_tokens_per_layer
    # Gemma 3n's table stops before the ids of images and sounds.
    in_table = (token_ids >= 0) & (token_ids < table.num_embeddings)
    embeddings = table(token_ids.where(in_table, table.padding_idx or 0))
    return embeddings.unflatten(-1, (-1, text_model.hidden_size_per_layer_input))


def _look_up_padding_at(
    table: nn.Embedding, forward: Callable[[Tensor], Tensor], positions: slice, token_ids: Tensor
) -> Tensor:
    token_ids = token_ids.clone()  # [batch, seq]
    token_ids[:, positions] = table.padding_idx or 0
    return forward(token_ids)


def _add_positions(
    table: nn.Module,
    scale: float,
    embeddings: Tensor,
    positions: Tensor,
) -> Tensor:
    if hasattr(table, "create_position_ids_from_inputs_embeds"):
        # M2M-100's table can't be given positions, and counts from after its padding id.
        weights = table.get_buffer("weights")  # [positions, width]
        rows = positions.to(weights.device) + vars(table)["padding_idx"] + 1
        position_embeddings = weights[rows].to(embeddings.device)
    else:
        position_embeddings = table(embeddings, position_ids=positions)
    return torch.add(position_embeddings, embeddings, alpha=scale)


def _no_positions(table: nn.Module, *args: object, **kwargs: object) -> Tensor:
    return torch.zeros((), device="cpu")  # A scalar on the CPU can be added to any tensor.


def _unshare_layers(encoder: "AlbertTransformer") -> None:
    """ALBERT runs one layer many times, and each run needs a prefix of its own."""
    groups = encoder.albert_layer_groups
    num_layers = encoder.config.num_hidden_layers
    layers_per_group = num_layers / len(groups)
    layers = [clone(groups[int(layer / layers_per_group)]) for layer in range(num_layers)]
    encoder.albert_layer_groups = nn.ModuleList(layers).eval()
    encoder.config.num_hidden_groups = num_layers


def is_quantized(weight: Tensor) -> bool:
    """bitsandbytes and torchao keep a quantised weight in a tensor class of their own."""
    return type(weight) is not nn.Parameter or not weight.is_floating_point()


def precision(model: nn.Module) -> str:
    """How coarsely a model computes: "full", "half" or "quantized"."""
    weights = list(model.parameters())
    if getattr(model, "is_quantized", False) or any(map(is_quantized, weights)):
        return "quantized"
    if any(weight.element_size() < 4 for weight in weights):
        return "half"
    return "full"
