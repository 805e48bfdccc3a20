"""Linear layers that compute in 8 bits, forwards and backwards.

A weight is rounded once, with a scale for each output. Each token's input is rounded with a scale
of its own, so that no row's result depends on the other rows of its batch. A few input
channels are far larger than the rest, and would leave those no precision, so they are scaled down
first and their weights up, as in SmoothQuant (Xiao and others, 2023).
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.linear import is_plain_linear, linear_weight
from softprompt.engine.cpu.prepacking import MAX_PREPACKED_BYTES, PrepackedWeight
from softprompt.errors import SoftpromptWarning

INT8_MAX = 127
UINT8_ZERO = 128
"""The unsigned byte that stands for 0."""
ROUNDER = 1.5 * 2**23
"""fp32 has no fractions at this size, so adding it rounds a number into the sum's lowest byte."""
TINY = 1e-20
"""Keeps a scale from being zero."""
CALIBRATION_TEXT = (
    'On Monday, 14 people asked: "Where is my order?" We wrote back at once.\n'
    "The film was slow, but I liked its music; Anna didn't. "
    "Prices rose by 3% in Paris (see the table below)."
)
"""The large channels are the same on any text, so a short one finds them."""
MAX_CALIBRATION_TOKENS = 64
_MARK = "softprompt_int8"


class _Rounded(NamedTuple):
    """Vectors in 8 bits, each of which is `codes * largest / INT8_MAX`."""

    codes: Tensor  # [..., width]: int8, or uint8 with `UINT8_ZERO` added
    largest: Tensor  # [..., 1]: the largest magnitude in each vector


class Int8Linear(nn.Linear):
    """A frozen linear layer that holds only 8-bit weights, and passes a gradient to its input.

    Args:
        layer: The layer to take the place of.
        input_rms: `[inputs]`, the typical size of each input channel.
        prepack: Whether to keep a reordered copy of the 8-bit weight, which is faster, and one
            of its transpose once there has been a backward pass.
        siblings: All the layers that read the same input, `layer` among them, in the order of
            their calls. That input is then rounded once.
    """

    input_scale: Tensor  # [inputs]
    weight_scale: Tensor  # [outputs]

    def __init__(
        self,
        layer: nn.Linear | Conv1D,
        input_rms: Tensor,
        prepack: bool = True,
        siblings: Sequence[nn.Linear | Conv1D] = (),
    ) -> None:
        weight = linear_weight(layer).detach().float()  # [outputs, inputs]
        outputs, inputs = weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        siblings = siblings or [layer]
        input_scale = _smoothing_scale(input_rms, siblings)
        codes, largest = _round(weight / input_scale, torch.int8)
        self.weight = nn.Parameter(codes.contiguous(), requires_grad=False)
        vars(self.weight).update(vars(layer.weight))  # transformers marks what it has loaded.
        self.bias = layer.bias
        self.register_buffer("input_scale", input_scale)
        # Both the weight's codes and the input's count in steps of `1 / INT8_MAX`.
        self.register_buffer("weight_scale", largest.squeeze(1) / INT8_MAX**2)
        self._prepacked = PrepackedWeight() if prepack else None
        self._prepacked_transpose = PrepackedWeight() if prepack else None
        self._sibling_key = f"softprompt_rounded_for_{id(siblings[0])}"
        self._is_first = layer is siblings[0]
        self._is_last = layer is siblings[-1]

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return _Int8Function.apply(x, self)
        return self.output(x)

    def output(self, x: Tensor) -> Tensor:
        """From `[..., inputs]` to `[..., outputs]`, with no gradient."""
        codes, largest = self._round_input(x)
        result = _matmul(codes, self.weight, self._prepacked, self.weight_scale)
        bias = self.bias
        if bias is None:
            result.mul_(largest)
        else:
            torch.addcmul(bias.detach(), result, largest, out=result)
        return result.to(x.dtype)

    def input_gradient(self, grad_output: Tensor) -> Tensor:
        """From `[..., outputs]` to `[..., inputs]`."""
        prepacked = self._prepacked_transpose
        # With the weight's scales folded into the gradient, the same int8 matrix serves again.
        codes, largest = _round(grad_output * self.weight_scale, _code_type(grad_output, prepacked))
        result = _matmul(codes, self.weight.T, prepacked, self.input_scale)
        return result.mul_(largest).to(grad_output.dtype)

    def _round_input(self, x: Tensor) -> _Rounded:
        """The first sibling leaves its result on the tensor, where no other pass can find it."""
        key = self._sibling_key
        rounded = None if self._is_first else vars(x).get(key)
        if rounded is None:
            rounded = _round(x * self.input_scale, _code_type(x, self._prepacked))
        if self._is_last:
            vars(x).pop(key, None)
        else:
            vars(x)[key] = rounded
        return rounded


class _Int8Function(torch.autograd.Function):
    """The gradient is that of the layer with its rounded weights and an unrounded input."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return layer.output(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(grad_output), None


def _round(values: Tensor, code_type: torch.dtype) -> _Rounded:
    """Round each vector of fp32 `[..., width]` values to 8 bits.

    `values` is overwritten, because filling a new tensor takes longer than this arithmetic. A
    vector of zeros gets arbitrary codes, which its scale of zero cancels.
    """
    largest = torch.maximum(values.amax(-1, True), values.amin(-1, True).neg_())
    offset = ROUNDER + UINT8_ZERO if code_type == torch.uint8 else ROUNDER
    offsets = _constant(offset, values.shape[-1], torch.float32, values.device)
    torch.addcdiv(offsets, values, largest, value=INT8_MAX, out=values)
    return _Rounded(values.view(torch.int32).to(code_type), largest)


def _code_type(x: Tensor, prepacked: PrepackedWeight | None) -> torch.dtype:
    """Unsigned codes go to the prepacked routine, which is very slow with signed ones."""
    # A single token gains nothing from prepacking, and that routine takes longer to call.
    if prepacked is not None and x.numel() > x.shape[-1] and x.is_cpu and has_fast_int8():
        return torch.uint8
    return torch.int8


def _matmul(
    codes: Tensor, weight: Tensor, prepacked: PrepackedWeight | None, scale: Tensor
) -> Tensor:
    """`F.linear(codes, weight) * scale`, in fp32. Both fast routines give the very same bits."""
    if prepacked is not None and codes.dtype == torch.uint8:
        return torch.ops.onednn.qlinear_pointwise.default(
            qx=codes,
            x_scale=1.0,
            x_zero_point=UINT8_ZERO,
            qw=prepacked.get(weight),
            w_scale=scale,
            w_zero_point=_constant(0, len(scale), torch.int64, codes.device),
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
    if codes.is_cpu and has_fast_int8():
        product = torch._int_mm(codes.reshape(-1, codes.shape[-1]), weight.T)
        return product.view(*codes.shape[:-1], len(scale)).float().mul_(scale)
    # Torch's own fallback is hundreds of times slower than this.
    with torch.autocast(codes.device.type, enabled=False):
        return F.linear(codes.float(), weight.float()).mul_(scale)


@cache
@torch.inference_mode(False)
def _constant(value: float, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A whole vector, since torch vectorises an operation with at most one broadcast number."""
    return torch.full([width], value, dtype=dtype, device=device)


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
    groups = _measure_inputs(model, tokenizer)
    layer_names = [name for group in groups for name in group.names]
    weight_bytes = sum(model.get_submodule(name).weight.numel() for name in layer_names)
    prepack = 2 * weight_bytes <= MAX_PREPACKED_BYTES  # There is a copy for each direction.
    for names, input_rms in groups:
        siblings = [model.get_submodule(name) for name in names]
        for name, layer in zip(names, siblings, strict=True):
            if layer is model.get_output_embeddings():
                vars(layer)["softprompt_input_rms"] = input_rms
            else:
                model.set_submodule(name, Int8Linear(layer, input_rms, prepack, siblings).eval())
    for module in model.modules():
        vars(module)[_MARK] = True


class _Siblings(NamedTuple):
    """Linear layers of one module that read one input, as those for queries, keys and values do."""

    names: list[str]
    input_rms: Tensor  # [inputs]


def _measure_inputs(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[_Siblings]:
    """Find on `CALIBRATION_TEXT` which layers share an input, and the size of its channels."""
    groups: dict[tuple[str, int, int], _Siblings] = {}
    # Each layer's input is kept, so that no other tensor takes its id.
    input_of: dict[str, Tensor] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if name in input_of or not x.numel():
            return
        input_of[name] = x
        # Each token has a scale of its own, so only a channel's share of a token matters.
        tokens = F.normalize(x.flatten(0, -2).float())  # [tokens, inputs]
        input_rms = tokens.square().mean(0).sqrt()
        parent_name, _, _ = name.rpartition(".")
        key = (parent_name, id(x), x._version)
        groups.setdefault(key, _Siblings([], input_rms)).names.append(name)

    token_ids = tokenizer(CALIBRATION_TEXT).input_ids[:MAX_CALIBRATION_TOKENS]
    batch = {"input_ids": torch.tensor([token_ids], device=model.device)}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    with ExitStack() as hooks, torch.inference_mode(False), torch.no_grad():
        for name, layer in model.named_modules():
            if is_plain_linear(layer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        model(**batch)
    return list(groups.values())


def _smoothing_scale(input_rms: Tensor, layers: Sequence[nn.Linear | Conv1D]) -> Tensor:
    """`[inputs]` factors that move half of a channel's excess from the input into the weights."""
    norms = [linear_weight(layer).detach().float().norm(dim=0) for layer in layers]  # [inputs] each
    # Each layer counts alike, however large its weights are.
    weight_rms = F.normalize(torch.stack(norms)).norm(dim=0)  # [inputs]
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
