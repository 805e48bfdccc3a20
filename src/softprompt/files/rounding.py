"""Make an encoder give its prompt as a file stores it in 8 or 4 bits.

The rounded values can't be written into an encoder's weights, since a method may compute its
prompt through any network. So a forward hook swaps them in, for as long as the encoder computes
the very tensors that were rounded. Once anything trains it further, it is exact again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from softprompt.bound_task import ENCODER_LOCK, BoundTask
from softprompt.encoders import Prompt, PromptEncoder
from softprompt.files.quantization import round_to_bits

BITS = (4, 8, 32)
MIN_LABEL_VECTOR_BITS = 8
"""Label vectors are a small part of a file, and their rounding goes straight into the scores."""
_ATTRIBUTE = "_softprompt_rounding"


@dataclass(frozen=True)
class Rounding:
    """Some of a prompt's tensors, by name, before and after rounding."""

    exact: dict[str, Tensor]
    rounded: dict[str, Tensor]


def round_prompt(bound_task: BoundTask, bits: int) -> None:
    """Round the task's prompt as it is now. With 32 bits, it is left exact."""
    encoder = bound_task.encoder
    assert encoder is not None
    with ENCODER_LOCK, torch.no_grad():
        set_rounding(encoder, None)
        if bits == 32:
            return
        exact, rounded = {}, {}
        for name, tensor in bound_task.prompt().tensors().items():
            # A file holds a lone vector in fp32, and rounding would hide an overflow.
            if tensor.ndim > 1 and tensor.isfinite().all():
                tensor_bits = max(bits, MIN_LABEL_VECTOR_BITS) if name == "label_vectors" else bits
                values = round_to_bits(tensor.detach().float().cpu().numpy(), tensor_bits)
                exact[name] = tensor.detach().clone()
                rounded[name] = torch.from_numpy(values).to(tensor.device)
        set_rounding(encoder, Rounding(exact, rounded))


@torch.no_grad()
def rounded_tensors(bound_task: BoundTask) -> dict[str, Tensor]:
    """Return those of the prompt's tensors that are rounded now, by name."""
    rounding = None if bound_task.encoder is None else get_rounding(bound_task.encoder)
    if rounding is None:
        return {}
    in_use = {}
    for name, tensor in bound_task.prompt().tensors().items():
        rounded = rounding.rounded.get(name)
        if rounded is not None and torch.equal(tensor, rounded.to(tensor.device)):
            in_use[name] = rounded
    return in_use


@torch.no_grad()
def restore_rounded(bound_task: BoundTask, rounded: dict[str, Tensor]) -> None:
    """Put back what `rounded_tensors` gave, once the encoder has the weights that it had then."""
    encoder = bound_task.encoder
    assert encoder is not None
    with ENCODER_LOCK:
        set_rounding(encoder, None)
        exact, copies = {}, {}
        for name, tensor in bound_task.prompt().tensors().items():
            if name in rounded and rounded[name].shape == tensor.shape:
                exact[name] = tensor.clone()
                copies[name] = rounded[name].to(tensor, copy=True)
        set_rounding(encoder, Rounding(exact, copies))
        # A frozen prompt has just been cached unrounded, until its weights are written to.
        torch.autograd.graph.increment_version([*encoder.parameters(), *encoder.buffers()])


def get_rounding(encoder: PromptEncoder) -> Rounding | None:
    """Return what `round_prompt` last left on the encoder."""
    return getattr(encoder, _ATTRIBUTE, None)


def set_rounding(encoder: PromptEncoder, rounding: Rounding | None) -> None:
    """Give the encoder a rounding that `get_rounding` returned, or with None take it away."""
    if rounding is not None and _swap_in_rounded not in encoder._forward_hooks.values():
        encoder.register_forward_hook(_swap_in_rounded)
    setattr(encoder, _ATTRIBUTE, rounding)


def _swap_in_rounded(encoder: PromptEncoder, _inputs: object, prompt: Prompt) -> Prompt:
    rounding = get_rounding(encoder)
    if rounding is None:
        return prompt
    tensors = prompt.tensors()
    for name, exact in rounding.exact.items():
        tensor = tensors.get(name)
        if tensor is None or not torch.equal(tensor, exact.to(tensor.device)):
            continue
        tensors[name] = rounding.rounded[name].to(tensor.device)
        if tensor.requires_grad:  # This adds zero, and lets the gradient through to the weights.
            tensors[name] = tensors[name] + (tensor - tensor.detach())
    return Prompt.from_tensors(tensors, **prompt.placement)
