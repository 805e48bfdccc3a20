"""Where architectures differ. Each quirk is found by a module's traits, not by its name."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedConfig

from softprompt.engine.patching import clone, override

if TYPE_CHECKING:
    from transformers.models.albert.modeling_albert import AlbertTransformer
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
            override(module, _attend_with_relative_bias)
        if hasattr(module, "albert_layer_groups"):
            _unshare_layers(module)


def first_position(stack: nn.Module) -> int:
    """The position id of a row's first token. RoBERTa counts from after its padding id."""
    embeddings = getattr(stack, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_input_ids"):
        return embeddings.padding_idx + 1
    return 0


def detach_positions(stack: nn.Module) -> nn.Module | None:
    """Take over a table of positions, such as BART's, that ignores `position_ids`.

    The stack's table then adds nothing, and the copy that is returned is for the engine to apply.
    """
    table = stack._modules.get("embed_positions")
    if table is None:
        return None
    working_table = clone(table)
    override(table, _no_positions)
    return working_table


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest row whose result doesn't depend on its batch, or None if there is no limit.

    Past its original context, LongRoPE picks its frequencies by the batch's longest row.
    Dynamic RoPE does the same past `max_position_embeddings`.
    """
    config = getattr(config, "text_config", config)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


@dataclass(frozen=True)
class _RelativeBias:
    """T5's bias for real positions. Its own would be a square over the whole packed row."""

    module: "T5Attention"

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """From `[n, queries, 1]` and `[n, 1, keys]` to `[n, heads, queries, keys]`."""
        module = self.module
        if not module.has_relative_attention_bias:
            return query_positions.new_zeros(())
        buckets = module._relative_position_bucket(
            key_positions - query_positions,
            bidirectional=not module.is_decoder,
            num_buckets=module.relative_attention_num_buckets,
            max_distance=module.relative_attention_max_distance,
        )
        return module.relative_attention_bias(buckets).permute(0, 3, 1, 2).contiguous()


def _attend_with_relative_bias(
    module: "T5Attention",
    *args: object,
    position_bias: _RelativeBias | None = None,
    **kwargs: object,
) -> tuple[Tensor, ...]:
    # T5 hands the first layer's bias on to the others, whatever it is.
    bias = position_bias or _RelativeBias(module)
    return type(module).forward(module, *args, position_bias=bias, **kwargs)


def _no_positions(module: nn.Embedding, *args: object, **kwargs: object) -> Tensor:
    return module.weight.new_zeros(())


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
