"""Where architectures differ. Each quirk is found by a module's traits, not by its name."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from softprompt.engine.patching import clone, override


def keep_gradients_true(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights into a form whose gradient is wrong."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def adapt(patched_model: Any) -> None:
    for module in list(patched_model.modules()):
        if hasattr(module, "has_relative_attention_bias"):
            override(module, _with_bias_as_rule)
        if hasattr(module, "albert_layer_groups"):
            _unshare_layers(module)


def first_position(stack: Any) -> int:
    """RoBERTa counts positions from after its padding id."""
    embeddings = getattr(stack, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_input_ids"):
        return embeddings.padding_idx + 1
    return 0


def detach_positions(stack: Any) -> nn.Module | None:
    """BART takes no position ids. Silence its table, and return a copy for the engine to apply."""
    table = stack._modules.get("embed_positions")
    if table is None:
        return None
    working = clone(table)
    override(table, _no_positions)
    return working


def position_limit(config: Any) -> int | None:
    """How many positions give each row a result of its own.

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

    module: Any

    def __call__(self, asking: Tensor, seen: Tensor) -> Tensor:
        module = self.module
        if not module.has_relative_attention_bias:
            return asking.new_zeros(())
        buckets = module._relative_position_bucket(
            seen - asking,
            bidirectional=not module.is_decoder,
            num_buckets=module.relative_attention_num_buckets,
            max_distance=module.relative_attention_max_distance,
        )
        return module.relative_attention_bias(buckets).permute(0, 3, 1, 2).contiguous()


def _with_bias_as_rule(module: Any, *args: Any, position_bias: Any = None, **kwargs: Any) -> Any:
    # T5 hands the first layer's bias on to the others, whatever it is.
    bias = position_bias or _RelativeBias(module)
    return type(module).forward(module, *args, position_bias=bias, **kwargs)


def _no_positions(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    return module.weight.new_zeros(())


def _unshare_layers(encoder: Any) -> None:
    """ALBERT runs one layer many times, and each run needs a prefix of its own."""
    groups, layers = encoder.albert_layer_groups, encoder.config.num_hidden_layers
    runs = [clone(groups[int(layer / (layers / len(groups)))]) for layer in range(layers)]
    encoder.albert_layer_groups = nn.ModuleList(runs).eval()
    encoder.config.num_hidden_groups = layers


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
