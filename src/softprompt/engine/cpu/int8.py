"""Linear layers that compute in 8 bits, forwards and backwards.

A weight is rounded once, with a scale for each output. Each token's input is rounded with a scale
of its own, so that no row's result depends on the other rows of its batch. A few input
channels are far larger than the rest, and would leave those no precision, so they are scaled down
first and their weights up, as in SmoothQuant (Xiao and others, 2023).
"""

import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.int8_matmul import (
    INT8_MAX,
    TINY,
    Int8Matmul,
    has_fast_int8,
    quantize_weight,
    saturates,
)
from softprompt.engine.cpu.linear import is_plain_linear, linear_weight
from softprompt.engine.cpu.prepacking import MAX_PREPACKED_BYTES
from softprompt.errors import SoftpromptWarning

CALIBRATION_TEXT = (
    'On Monday, 14 people asked: "Where is my order?" We wrote back at once.\n'
    "The film was slow, but I liked its music; Anna didn't. "
    "Prices rose by 3% in Paris (see the table below)."
)
"""The large channels are the same on any text, so a short one finds them."""
MAX_CALIBRATION_TOKENS = 64
INPUT_RMS = "softprompt_input_rms"
"""The attribute in which the output layer keeps its input channels' sizes, for `int8_logits.py`."""
_MARK = "softprompt_int8"


class Int8Weights:
    """The weights of one or more linear layers that read the same input, as one 8-bit matrix.

    The layers for queries, keys and values thus round their input once, and take one product.

    Args:
        layers: The layers, in the order in which they are called.
        input_rms: `[inputs]`, the typical size of each input channel.
        prepack: Whether to keep a reordered copy of the matrix, which is faster, and one of its
            transpose once there has been a backward pass.

    Attributes:
        matrix: `[outputs of all layers, inputs]` int8.
        sizes: Each layer's number of outputs.
        biases: Each layer's `[outputs]` bias, if it has one.
        input_scale: `[inputs]`, what multiplies the input before it is rounded.
        output_scales: Each layer's `[outputs]`, what multiplies the product.
        pairs_limited: A boolean: whether the matrix was rounded for a processor without VNNI.
    """

    def __init__(
        self, layers: Sequence[nn.Linear | Conv1D], input_rms: Tensor, prepack: bool = True
    ) -> None:
        weights = [linear_weight(layer).detach().float() for layer in layers]
        self.sizes = [len(weight) for weight in weights]
        self.biases = [None if layer.bias is None else layer.bias.detach() for layer in layers]
        self.input_scale = _smoothing_scale(input_rms, weights)  # [inputs]
        smoothed = torch.cat(weights).contiguous().div_(self.input_scale)
        self.pairs_limited = torch.tensor(saturates(), device="cpu")
        self.matrix, full_scale = quantize_weight(smoothed, limit_pairs=saturates())
        # Both the weights' codes and the input's count in steps of `1 / INT8_MAX`.
        output_scale = full_scale / INT8_MAX**2  # [outputs of all layers]
        self.output_scales = output_scale.split(self.sizes)
        self._forward = Int8Matmul(self.matrix, output_scale, prepack, self.pairs_limited)
        self._backward = Int8Matmul(self.matrix.T, self.input_scale, prepack, self.pairs_limited)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """From `[..., inputs]` to each layer's `[..., outputs]`."""
        return _Int8Function.apply(x, self) if x.requires_grad else self.forward(x)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The same, with no gradient."""
        product, largest = self._forward(x.to("cpu", torch.float32) * self.input_scale)
        if len(self.sizes) == 1:
            return (_rescale(product, largest, self.biases[0], out=product).to(x),)
        # A model's code may expect contiguous outputs, so these aren't views of the product.
        parts = zip(product.split_with_sizes(self.sizes, -1), self.biases, strict=True)
        return tuple(_rescale(part, largest, bias).to(x) for part, bias in parts)

    def backward(self, grad_outputs: Sequence[Tensor]) -> Tensor:
        """From the gradient of each layer's `[..., outputs]` to that of `[..., inputs]`."""
        # With the weights' scales folded into the gradient, the same int8 matrix serves again.
        shape = (*grad_outputs[0].shape[:-1], sum(self.sizes))
        scaled = self.input_scale.new_empty(shape)
        parts = scaled.split_with_sizes(self.sizes, -1)
        for grad, scale, part in zip(grad_outputs, self.output_scales, parts, strict=True):
            torch.mul(grad.cpu(), scale, out=part)
        product, largest = self._backward(scaled)
        return product.mul_(largest).to(grad_outputs[0])


def _rescale(
    product: Tensor, largest: Tensor, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    if bias is None:
        return torch.mul(product, largest, out=out)
    return torch.addcmul(bias, product, largest, out=out)


class Int8Linear(nn.Linear):
    """A frozen linear layer that holds only 8-bit weights, and passes a gradient to its input.

    Args:
        layer: The layer to take the place of.
        weights: Its weights, and those of any other layers that read the same input.
        index: Which of those layers it is.
    """

    def __init__(self, layer: nn.Linear | Conv1D, weights: Int8Weights, index: int = 0) -> None:
        weight = weights.matrix.split(weights.sizes)[index]
        outputs, inputs = weight.shape
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        vars(self.weight).update(vars(layer.weight))  # transformers marks what it has loaded.
        self.bias = layer.bias
        self._weights = weights
        self._index = index
        # These share memory with `weights`, so that `load_state_dict` reaches the arithmetic.
        self.register_buffer("output_scale", weights.output_scales[index])
        if index == 0:
            self.register_buffer("input_scale", weights.input_scale)
            self.register_buffer("pairs_limited", weights.pairs_limited)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A deep copy gives each parameter memory of its own, so share it again."""
        super().__setstate__(state)
        weights = self._weights
        matrix = weights.matrix.split(weights.sizes)[self._index]
        self.weight = nn.Parameter(matrix, requires_grad=False)
        if self.bias is not None:
            weights.biases[self._index] = self.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        weights = self._weights
        if len(weights.sizes) == 1:
            return weights(x)[0]
        # The model calls these layers one by one on the same tensor, and the first call computes
        # all of their outputs. Those wait in an attribute of that tensor, so that no other pass
        # can find them and a failed pass leaks nothing. The last layer doesn't put them back.
        key = f"softprompt_outputs_{id(weights)}_{threading.get_ident()}"
        outputs = vars(x).pop(key, None)
        if outputs is None or self._index == 0:
            outputs = weights(x)
        if self._index + 1 < len(outputs):
            vars(x)[key] = outputs
        return outputs[self._index]


class _Int8Function(torch.autograd.Function):
    """The gradient is that of the layers with their rounded weights and an unrounded input."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weights: Int8Weights) -> tuple[Tensor, ...]:
        ctx.weights = weights
        return weights.forward(x)

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return ctx.weights.backward(grad_outputs), None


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
    output_layer = model.get_output_embeddings()
    for names, input_rms in groups:
        layers = [model.get_submodule(name) for name in names]
        if output_layer in layers:
            vars(output_layer)[INPUT_RMS] = input_rms
            continue
        weights = Int8Weights(layers, input_rms, prepack)
        for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
            model.set_submodule(name, Int8Linear(layer, weights, index).eval())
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


def _smoothing_scale(input_rms: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`[inputs]` factors that move half of a channel's excess from the input into the weights."""
    norms = torch.stack([weight.square().sum(0).sqrt() for weight in weights])  # [layers, inputs]
    # Layers that share an input share these factors, so the one that a channel fills most decides.
    weight_rms = F.normalize(norms).amax(0)  # [inputs]
    # A channel that is quiet on one text may not be on the next, so none is blown up.
    input_rms = input_rms.clamp(min=input_rms.median().item() + TINY)
    weight_rms = weight_rms.clamp(min=weight_rms.median().item() / 4 + TINY)
    return (weight_rms / input_rms).sqrt()


def is_int8(module: nn.Module) -> bool:
    """Whether a module is, or is part of, a model that `convert_to_int8` has changed."""
    return _MARK in vars(module)
