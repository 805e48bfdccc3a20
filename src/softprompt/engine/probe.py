"""Check on a tiny batch that a runner computes what the model itself does, and its gradient too.

No tolerance is a guess. The model's own pass is also run on an input that differs only by
rounding, and the runner may be a few times as far off as that pass is.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.attention import UnsupportedModel
from softprompt.engine.cpu import prepacking
from softprompt.engine.head import has_readable_rows, project_in_fp32
from softprompt.engine.patching import current_forward, override, override_once, with_attention
from softprompt.engine.runner import ModelInput, ModelRunner, input_stack
from softprompt.errors import SoftpromptError, first_line
from softprompt.tasks import Example, TokenIds

ATTEMPTS = 3
"""Rounding can send a token to another expert, so a model fails only if it does on each input."""
ROUNDING_MARGIN = 3
"""How many times the measured rounding a result may be off."""
FINITE_DIFFERENCE_TOLERANCE = 0.05
"""The share of a finite difference that the gradient may leave unexplained, beyond rounding."""

_INPUT_LENGTH = 6
_LEARNED = slice(1, 4)
"""The positions in the input at which the runner is given embeddings in place of ids."""
_MASK_INDEX = 4
_NUM_LABEL_IDS = 128
# torch raises most failures of a device or a kernel as a plain RuntimeError.
_DEVICE_ERROR = re.compile(
    r"\b(cuda|cudnn|cublas|nccl|hip|mps|xpu|triton|onednn|mkldnn)(\b|_)|\bkernels?\b"
    r"|out of memory|can't allocate memory|not implemented for|same device",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Measurement:
    """One result of the model's own computation."""

    value: Tensor
    rounded: Tensor
    """The same from an input that differs only by rounding."""
    scale: Tensor
    """What a difference is a share of."""

    def distance(self, other: Tensor) -> float:
        return _relative_size(other.detach() - self.value, self.scale)


@dataclass(frozen=True)
class _Reference:
    """What the model's own forward and backward passes give for one row."""

    logits: _Measurement
    """`[answer tokens, vocabulary]`."""
    label_ids: Tensor
    label_logits: _Measurement
    """`[answer tokens, label ids]`, projected in fp32, as labels' logits are."""
    upstream_gradient: Tensor
    """`[answer tokens, label ids]`: what is passed backward from those."""
    gradient: _Measurement
    """`[learned tokens, width]`: what then reaches the learned tokens."""
    gradient_is_true: bool
    """Whether that gradient agrees with a finite difference of the logits."""


@torch.inference_mode(False)
@torch.enable_grad()
def probe(runner: ModelRunner) -> None:
    """Raise `UnsupportedModel` unless the runner's logits and gradient are the model's own.

    If the model's own gradient is wrong, the runner can still predict, but refuses to train.
    """
    mismatches = []
    with torch.autocast(runner.device.type, enabled=False):
        for attempt in range(ATTEMPTS):
            example = _make_example(runner, attempt)
            reference = _run_reference(runner, example, seed=attempt)
            mismatch = _compare(runner, example, reference)
            if mismatch is None and reference.gradient_is_true:
                return
            mismatches.append(mismatch)
    if None not in mismatches:
        raise UnsupportedModel(mismatches[0])
    runner.head.gradient_error = (
        f"{type(runner.model).__name__} can predict, but no prompt can be trained on it: its "
        "gradient doesn't agree with how its logits change. One of its layers has no true "
        "backward pass, as with quantised activations or a kernel made for inference. Train on "
        "the model without those; the prompt will then load on this one."
    )


@contextmanager
def failures_as_unsupported(reason: str = "its code fails") -> Iterator[None]:
    """Blame an error on the architecture, for `reason`, unless it is the device's or a kernel's."""
    try:
        yield
    except (
        UnsupportedModel,
        SoftpromptError,
        MemoryError,
        ImportError,
        OSError,
        torch.OutOfMemoryError,
        torch.AcceleratorError,
    ):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and _DEVICE_ERROR.search(first_line(error)):
            raise
        raise UnsupportedModel(reason) from error


def _make_example(runner: ModelRunner, attempt: int) -> Example:
    """A row of ordinary tokens, from the middle of the vocabulary, with a two-token answer."""
    vocabulary_size = len(runner.embedding.weight)
    first_id = vocabulary_size // 3 + 16 * attempt
    ids = tuple((first_id + index) % vocabulary_size for index in range(_INPUT_LENGTH + 3))
    return Example(
        ids[:_INPUT_LENGTH],
        mask_index=_MASK_INDEX,
        decoder_start_ids=ids[-3:-2],
        answers=(ids[-2:],),
    )


def _compare(runner: ModelRunner, example: Example, reference: _Reference) -> str | None:
    """Run the row behind another, with some of its tokens as a prompt. Say what is wrong."""
    learned = _embed(runner, example.tokens[_LEARNED]).requires_grad_()
    neighbour = learned.detach().flip(0).requires_grad_()
    learned_ids = tuple(range(-1, -1 - len(learned), -1))
    tokens = example.tokens[: _LEARNED.start] + learned_ids + example.tokens[_LEARNED.stop :]
    neighbour_example = Example(learned_ids, mask_index=1, decoder_start_ids=example.tokens[:1])
    output = runner.forward(
        [
            ModelInput(Prompt(neighbour), neighbour_example),
            ModelInput(Prompt(learned), replace(example, tokens=tokens)),
        ]
    )
    states = output.states[output.answer_index[1:]]  # [answer tokens, hidden]
    label_logits = runner.head(states, reference.label_ids)
    gradient, leak = _backward(label_logits, reference.upstream_gradient, [learned, neighbour])

    # In half precision a small leak hides in the rounding, but a gradient is zero or it isn't.
    if (leak.nan_to_num() != 0).any():
        raise UnsupportedModel("it mixes tokens outside attention")

    # A GPU may multiply float32 matrices in TF32, whose rounding a small change doesn't show.
    min_tolerance = 2e-3 if states.is_cpu else 0.02
    checks = [
        ("logits", label_logits, reference.label_logits, min_tolerance),
        ("logits", runner.head(states.detach()), reference.logits, min_tolerance),
    ]
    if reference.gradient_is_true:
        checks.append(("gradients", gradient, reference.gradient, 5 * min_tolerance))
    for name, found, expected, tolerance in checks:
        error = expected.distance(found)
        rounding = expected.distance(expected.rounded)
        if not error <= max(tolerance, ROUNDING_MARGIN * rounding):
            return (
                f"its {name} for a batch with a prompt differ from those for one plain row by "
                f"{error:.1%}, where rounding explains {rounding:.1%}"
            )
    return None


def _run_reference(runner: ModelRunner, example: Example, seed: int) -> _Reference:
    """Run four copies of the row: as it is, rounded otherwise, and a step to either side."""
    inputs, answer_positions = _model_inputs(runner, example)
    offsets = _make_offsets(runner, inputs["input_ids"], seed)  # [4, seq, width]
    label_ids = torch.arange(_NUM_LABEL_IDS, device=runner.device) + example.tokens[0]
    label_ids = (label_ids % len(runner.embedding.weight)).unique()

    model = _reference_model(runner, offsets, label_ids)
    batch = {key: torch.tensor([ids] * 4, device=runner.device) for key, ids in inputs.items()}
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    output = model(**batch, use_cache=False)
    if runner.kind == "sentence-encoder":
        logits = runner.head(output[0][:, answer_positions])
    else:
        logits = output.logits[:, answer_positions]
    logits = logits.float().to(runner.device)  # [4, answer tokens, vocabulary]
    if not logits.isfinite().all():
        raise SoftpromptError(
            f"{type(runner.model).__name__} gives NaN or infinite logits in {runner.model.dtype}. "
            "Load it with dtype='float32' or, if it already is, check its weights."
        )
    label_logits = logits[..., label_ids]  # [4, answer tokens, label ids]
    logits = logits.detach()

    unchanged, rounded, ahead, behind = label_logits.detach()
    difference = _centre(ahead - behind)
    curvature = _centre(ahead + behind - 2 * unchanged)  # Rounding shows up here too.
    upstream_gradient = difference / difference.norm().clamp(min=1e-12)
    [gradients] = _backward(label_logits[:2], upstream_gradient.expand(2, -1, -1), [offsets])
    # The change that the gradient predicts along the difference, over the change that was found.
    step = (offsets[2] - offsets[3]).detach()
    ratio = (gradients[0] * step).sum() / difference.norm()
    uncertainty = _relative_size(curvature, _rms(difference)) ** 2
    tolerance = FINITE_DIFFERENCE_TOLERANCE + 1.5 * uncertainty
    if quirks.precision(runner.model) == "quantized" or not gradients.any():
        # Quantised activations are so noisy that a gradient that predicts nothing would pass.
        tolerance = min(tolerance, 0.97)
    # Logits that don't move at all show nothing either way.
    gradient_is_true = not difference.any() or abs(ratio - 1) <= tolerance

    spread = logits[0].std(1).mean()
    gradient, rounded_gradient = gradients[:2, _LEARNED]
    return _Reference(
        logits=_Measurement(logits[0], logits[1], spread),
        label_ids=label_ids,
        label_logits=_Measurement(unchanged, rounded, spread),
        upstream_gradient=upstream_gradient,
        gradient=_Measurement(gradient, rounded_gradient, _rms(gradient)),
        gradient_is_true=bool(gradient_is_true),
    )


def _make_offsets(runner: ModelRunner, ids: TokenIds, seed: int) -> Tensor:
    """`[4, seq, width]`, to add to the embeddings: zero, rounding noise, a step, its negative."""
    embeddings = _embed(runner, ids)  # [seq, width]
    if not embeddings.any():
        raise SoftpromptError(
            f"{type(runner.model).__name__} has no weights in this process, as happens under "
            "FSDP's RAM-efficient loading. Load it with PromptModel.from_pretrained."
        )
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(2, *embeddings.shape, generator=generator, device="cpu").to(embeddings)
    epsilon = machine_epsilon(runner.model)
    rounding = noise[0] * embeddings * epsilon / 2
    step = torch.zeros_like(embeddings)
    # This size balances a finite difference's rounding against its curvature.
    step[_LEARNED] = noise[1, _LEARNED] * _rms(embeddings) * epsilon ** (1 / 3) / 2
    return torch.stack([torch.zeros_like(step), rounding, step, -step]).requires_grad_()


def _reference_model(runner: ModelRunner, offsets: Tensor, label_ids: Tensor) -> nn.Module:
    """The model's own code, but for offsets to its embeddings and fp32 logits for `label_ids`."""
    # Only eager attention is complete: transformers' SDPA path ignores Gemma's cap on scores.
    model = with_attention(runner.model, "eager")
    quirks.treat_as_learned(model, _LEARNED)
    first_stack = input_stack(model, runner.kind)
    embedding = first_stack.get_input_embeddings()
    override_once(embedding, _add_offsets, current_forward(embedding), offsets)
    projection = model.get_output_embeddings()
    if projection is not None and has_readable_rows(projection):
        override(projection, _project_labels_in_fp32, current_forward(projection), label_ids)
    return model


def _model_inputs(runner: ModelRunner, example: Example) -> tuple[dict[str, TokenIds], slice]:
    """The row as transformers takes it, and the positions whose logits predict its answer."""
    tokens, first_answer_token = example.tokens, example.answers[0][:1]
    if runner.kind in ("masked", "sentence-encoder"):
        two_masks = tokens[: _MASK_INDEX + 1] + tokens[_MASK_INDEX:]
        return {"input_ids": two_masks}, slice(_MASK_INDEX, _MASK_INDEX + 2)
    if runner.kind == "decoder":
        return {"input_ids": tokens + first_answer_token}, slice(-2, None)
    decoder_ids = example.decoder_start_ids + first_answer_token
    return {"input_ids": tokens, "decoder_input_ids": decoder_ids}, slice(-2, None)


def _embed(runner: ModelRunner, ids: TokenIds) -> Tensor:
    return runner.embed(ids).float()


def machine_epsilon(model: nn.Module) -> float:
    """The relative rounding of the model's coarsest arithmetic."""
    if quirks.precision(model) == "quantized":
        return torch.finfo(torch.bfloat16).eps  # Activations in 8 bits round about as much.
    return max(torch.finfo(weight.dtype).eps for weight in model.parameters())


def _add_offsets(
    module: nn.Module, forward: Callable[[Tensor], Tensor], offsets: Tensor, ids: Tensor
) -> Tensor:
    embeddings = forward(ids)
    offsets = F.pad(offsets, (0, 0, 0, ids.shape[1] - offsets.shape[1]))  # Longformer pads ids.
    return (embeddings + offsets.to(embeddings.device)).to(embeddings.dtype)


def _project_labels_in_fp32(
    projection: nn.Linear, forward: Callable[[Tensor], Tensor], label_ids: Tensor, states: Tensor
) -> Tensor:
    """GPT-2's logits lie near -100, where their own rounding in bf16 would hide any mismatch."""
    label_ids = label_ids.to(projection.weight.device)
    bias = None if projection.bias is None else projection.bias[label_ids]
    label_logits = project_in_fp32(projection, projection.weight[label_ids], bias, states)
    return forward(states.detach()).float().index_copy(-1, label_ids, label_logits)


def _backward(output: Tensor, output_gradient: Tensor, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of each input, which is zero where no backward pass leads to it."""
    if not output.requires_grad:
        return tuple(torch.zeros_like(tensor) for tensor in inputs)
    with prepacking.no_new_copies():
        return torch.autograd.grad(output, inputs, output_gradient, materialize_grads=True)


def _centre(logits: Tensor) -> Tensor:
    """A softmax ignores each row's mean."""
    return logits - logits.mean(-1, keepdim=True)


def _rms(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


def _relative_size(tensor: Tensor, scale: Tensor) -> float:
    return (_rms(tensor) / scale.clamp(min=1e-30)).item()
