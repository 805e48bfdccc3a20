"""Linear layers that compute in 8 bits, forwards and backwards.

A weight is rounded once, with a scale for each output. Each token's input is rounded with a scale
of its own, so that no row's result depends on the other rows of its batch. A few input
channels are far larger than the rest, and would leave those no precision, so they are scaled down
first and their weights up, as in SmoothQuant (Xiao and others, 2023).
"""

import warnings
from contextlib import ExitStack
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.linear import is_plain_linear, linear_weight
from softprompt.errors import SoftpromptWarning

INT8_MAX = 127
TINY = 1e-20
"""Keeps a vector of zeros from being divided by zero."""
CALIBRATION_TEXT = (
    'On Monday, 14 people asked: "Where is my order?" We wrote back at once.\n'
    "The film was slow, but I liked its music; Anna didn't. "
    "Prices rose by 3% in Paris (see the table below)."
)
"""The large channels are the same on any text, so a short one finds them."""
MAX_CALIBRATION_TOKENS = 64
_MARK = "softprompt_int8"


class Int8Linear(nn.Linear):
    """A frozen linear layer that holds only 8-bit weights, and passes a gradient to its input.

    Args:
        layer: The layer to take the place of.
        input_rms: `[inputs]`, the typical size of each input channel.
    """

    input_scale: Tensor  # [inputs]
    weight_scale: Tensor  # [outputs]

    def __init__(self, layer: nn.Linear | Conv1D, input_rms: Tensor) -> None:
        weight = linear_weight(layer).detach().float()  # [outputs, inputs]
        outputs, inputs = weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        input_scale = _smoothing_scale(input_rms, weight)
        rounded, weight_scale = quantize_rows(weight / input_scale)
        self.weight = nn.Parameter(rounded.contiguous(), requires_grad=False)
        vars(self.weight).update(vars(layer.weight))  # transformers marks what it has loaded.
        self.bias = layer.bias
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("weight_scale", weight_scale.squeeze(1))

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return _Int8Function.apply(x, self)
        return _int8_linear(x, self)


def convert_to_int8(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replace a model's linear layers by 8-bit ones, in place.

    The output layer stays as it is: it usually shares the embeddings' weights, and the scores of
    labels are small differences between its rows. So does any layer that a text doesn't call,
    since the model's own code may read its weight directly.
    """
    if not has_fast_int8():
        warnings.warn(
            "This processor has no fast 8-bit instructions that torch can use, so int8 saves "
            "memory here, but is slower than float32.",
            SoftpromptWarning,
            stacklevel=2,
        )
    input_rms = _measure_inputs(model, tokenizer)
    for name in input_rms:
        layer = model.get_submodule(name)
        model.set_submodule(name, Int8Linear(layer, input_rms[name]).eval())
    for module in model.modules():
        vars(module)[_MARK] = True


@torch.no_grad()
def _measure_inputs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> dict[str, Tensor]:
    """The size of each input channel of each linear layer, on `CALIBRATION_TEXT`."""
    input_rms: dict[str, Tensor] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0].flatten(0, -2).float()  # [tokens, inputs]
        # Each token has a scale of its own, so only a channel's share of a token matters.
        if len(tokens):
            input_rms[name] = F.normalize(tokens).square().mean(0).sqrt()

    token_ids = tokenizer(CALIBRATION_TEXT).input_ids[:MAX_CALIBRATION_TOKENS]
    batch = {"input_ids": torch.tensor([token_ids], device=model.device)}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    output_layer = model.get_output_embeddings()
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if is_plain_linear(layer) and layer is not output_layer:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        model(**batch)
    return input_rms


def _smoothing_scale(input_rms: Tensor, weight: Tensor) -> Tensor:
    """`[inputs]` factors that move half of a channel's excess from the input into the weight."""
    weight_rms = weight.square().mean(0).sqrt()  # [inputs]
    # A channel that is quiet on one text may not be on the next, so none is blown up.
    input_rms = input_rms.clamp(min=input_rms.median().item() + TINY)
    weight_rms = weight_rms.clamp(min=weight_rms.median().item() / 4 + TINY)
    return (weight_rms / input_rms).sqrt()


def is_int8(module: nn.Module) -> bool:
    """Whether a module is, or is part of, a model that `convert_to_int8` has changed."""
    return _MARK in vars(module)


@cache
def has_fast_int8() -> bool:
    """Whether torch has a fast 8-bit product on this processor. It needs AVX-512 with VNNI."""
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni", False)
    return bool(has_vnni) and torch.backends.mkldnn.is_available()


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Round `[rows, width]` floats to int8, and give them with their `[rows, 1]` scales.

    `values` is overwritten, because filling a new tensor takes longer than this arithmetic.
    """
    largest = values.amax(1, keepdim=True)
    smallest = values.amin(1, keepdim=True)
    scale = torch.maximum(largest, smallest.neg_())
    scale.div_(INT8_MAX).clamp_(min=TINY)
    return values.div_(scale).round_().to(torch.int8), scale


def _integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The fp32 product of two int8 matrices."""
    if left.is_cpu and has_fast_int8():
        product = torch._int_mm(left, right)
        return product.view(torch.float32).copy_(product)  # Both types take four bytes.
    # Torch's own fallback is hundreds of times slower than this.
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


def _int8_linear(x: Tensor, layer: Int8Linear) -> Tensor:
    smoothed = x.reshape(-1, layer.in_features) * layer.input_scale  # [tokens, inputs]
    tokens, token_scale = quantize_rows(smoothed)
    result = _integer_matmul(tokens, layer.weight.T)  # [tokens, outputs]
    result.mul_(token_scale)
    if layer.bias is None:
        result.mul_(layer.weight_scale)
    else:
        torch.addcmul(layer.bias.detach(), result, layer.weight_scale, out=result)
    return result.view(*x.shape[:-1], layer.out_features).to(x.dtype)


class _Int8Function(torch.autograd.Function):
    """The gradient is that of the layer with its rounded weights and an unrounded input."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return _int8_linear(x, layer)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None]:
        layer: Int8Linear = ctx.layer
        # With the weight's scales folded into the gradient, the same int8 matrix serves again.
        scaled_grad = grad_output.reshape(-1, layer.out_features) * layer.weight_scale
        tokens, token_scale = quantize_rows(scaled_grad)
        grad_input = _integer_matmul(tokens, layer.weight)  # [tokens, inputs]
        grad_input.mul_(token_scale).mul_(layer.input_scale)
        grad_input = grad_input.view(*grad_output.shape[:-1], layer.in_features)
        return grad_input.to(grad_output.dtype), None
