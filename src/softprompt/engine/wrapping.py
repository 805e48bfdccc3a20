"""Choose the runner for a transformers model, or refuse the model with the reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from softprompt.engine.attention import UnsupportedModel
from softprompt.engine.head import Head
from softprompt.engine.packed_runner import (
    DecoderRunner,
    EncoderDecoderRunner,
    MaskedLMRunner,
    PackedRunner,
    SentenceEncoderRunner,
)
from softprompt.engine.padded.head import WholeModelHead
from softprompt.engine.padded.probe import probe_padded
from softprompt.engine.padded.runner import PaddedRunner
from softprompt.engine.patching import clone
from softprompt.engine.pretrained import AutoClass, quiet_transformers
from softprompt.engine.probe import failures_as_unsupported, probe
from softprompt.engine.runner import ModelRunner
from softprompt.errors import SoftpromptError, first_line, format_list
from softprompt.tasks.example import Kind

if TYPE_CHECKING:
    from peft import PeftModel

_PACKED_RUNNERS: dict[Kind, type[PackedRunner]] = {
    "decoder": DecoderRunner,
    "encoder-decoder": EncoderDecoderRunner,
    "masked": MaskedLMRunner,
    "sentence-encoder": SentenceEncoderRunner,
}


def wrap(model: nn.Module) -> ModelRunner:
    """Freeze a transformers model, or a PEFT model around one, and return a runner for it.

    The runner is the packed one if that is exact for this model, and otherwise the padded one. It
    has been checked against the model's own forward pass. A refused model is left as it was.
    """
    model = _unwrap_peft(model)
    if not isinstance(model, PreTrainedModel):
        raise SoftpromptError(
            f"Expected a transformers model, but found {type(model).__name__}. "
            "To load one by name, use PromptModel.from_pretrained."
        )
    name = type(model).__name__
    if model.name_or_path:
        name += f" ({model.name_or_path})"
    if kind_of_model(model) != "sentence-encoder":
        _require_trained_head(model, name)
    _require_no_activated_lora(model, name)
    try:
        with _frozen(model), quiet_transformers():
            runner = _choose_runner(model)
    except UnsupportedModel as reason:
        _require_plain_forward(model, name)
        raise SoftpromptError(
            f"{name} can't be run exactly: {reason}. Choose a backbone of another family, such as "
            "Llama, GPT-2, T5 or BERT."
        ) from reason
    # transformers' own eval() would fetch the Hub's kernels for that mode.
    nn.Module.train(model, False)
    return runner


def kind_of(config: PreTrainedConfig) -> Kind:
    """Whether a config is that of a decoder, an encoder-decoder or a masked language model."""
    if config.is_encoder_decoder:
        return "encoder-decoder"
    fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if fills_masks and not getattr(config, "is_decoder", False):
        return "masked"
    return "decoder"


def kind_of_model(model: PreTrainedModel) -> Kind:
    """Its config's kind, except that an encoder with no head is a sentence encoder."""
    kind = kind_of(model.config)
    is_encoder = kind == "masked" or type(model).__name__.endswith("EncoderModel")
    return "sentence-encoder" if is_encoder and model.get_output_embeddings() is None else kind


def auto_class_for(config: PreTrainedConfig) -> AutoClass:
    """The transformers class that loads this config's model with its language-modelling head."""
    if any(name.endswith("T5EncoderModel") for name in config.architectures or ()):
        return transformers.AutoModelForTextEncoding  # Such as sentence-T5, which has no decoder.
    kind = kind_of(config)
    if kind == "masked":
        return transformers.AutoModelForMaskedLM
    if kind == "encoder-decoder":
        return transformers.AutoModelForSeq2SeqLM
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal_lm and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _choose_runner(model: PreTrainedModel) -> ModelRunner:
    """The one place where a runner is chosen. Raises `UnsupportedModel` if none is exact."""
    kind = kind_of_model(model)
    try:
        return _packed_runner(model, kind)
    except UnsupportedModel as reason:
        description = f"padded, since {reason}"
    try:
        runner = _padded_runner(model, kind, Head)
    except UnsupportedModel:
        runner = _padded_runner(model, kind, WholeModelHead)
    runner.description = description
    return runner


def _padded_runner(model: PreTrainedModel, kind: Kind, head_class: type[Head]) -> PaddedRunner:
    reason = "it isn't built as transformers' other models are, so a prompt can't be put into it"
    with failures_as_unsupported(reason):
        runner = PaddedRunner(model, kind, frozen=True, head_class=head_class)
        probe_padded(runner)
    return runner


def _packed_runner(model: PreTrainedModel, kind: Kind) -> PackedRunner:
    if not model._supports_attention_backend and not model._can_set_attn_implementation():
        raise UnsupportedModel(
            "it doesn't compute attention through transformers' AttentionInterface"
        )
    with failures_as_unsupported("its code can't read a packed batch"):
        runner = _PACKED_RUNNERS[kind](model)
        probe(runner)
    runner.description = "packed"
    # Other libraries' quantised or offloaded weights are rebuilt while the model runs.
    runner.allows_inference_mode = all(map(_is_plain_weight, model.parameters()))
    return runner


def _is_plain_weight(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and not weight.is_meta


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Freeze the weights for good, unless the body fails."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    except BaseException:
        for weight in trainable:
            weight.requires_grad_(True)
        raise


def _unwrap_peft(model: nn.Module) -> nn.Module:
    """PEFT puts a LoRA's layers inside the transformers model, so its wrapper isn't needed."""
    if isinstance(model, PreTrainedModel) or not hasattr(model, "get_base_model"):
        return model
    peft_model = cast("PeftModel", model)
    if peft_model.active_peft_config.is_prompt_learning:
        raise SoftpromptError(
            "This PEFT model holds a prompt, which is a task and no part of a backbone. Save it "
            "with save_pretrained, wrap its get_base_model(), and pass the folder to load_task."
        )
    return peft_model.get_base_model()


def _require_no_activated_lora(model: PreTrainedModel, name: str) -> None:
    """Only PEFT's own wrapper turns an activated LoRA on, so it would silently do nothing."""
    for config in getattr(model, "peft_config", {}).values():
        if getattr(config, "alora_invocation_tokens", None):
            raise SoftpromptError(
                f"{name} has an activated LoRA, which applies to only part of a row. "
                "Use an ordinary LoRA, or the base model."
            )


@torch.no_grad()
def _require_plain_forward(model: PreTrainedModel, name: str) -> None:
    """Where a model fails even without a prompt, its own error is the true reason."""
    input_ids = torch.arange(3, 11, device=model.device)[None]  # [1, tokens]
    inputs = {"input_ids": input_ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = input_ids
    try:
        with quiet_transformers():
            clone(model)(**inputs)
    except Exception as error:
        raise SoftpromptError(
            f"{name} fails on plain token ids, even without softprompt: {first_line(error)} "
            "Check that it is a model for text, and that its config is right."
        ) from error


def _require_trained_head(model: PreTrainedModel, name: str) -> None:
    if model.get_output_embeddings() is None:
        auto_class = auto_class_for(model.config).__name__
        raise SoftpromptError(f"{name} has no language-modelling head. Load it with {auto_class}.")
    if not _was_loaded(model.get_input_embeddings().weight):
        return  # It was made or copied in this process, so nothing tells which weights are new.
    body = {model.base_model}
    if model.config.is_encoder_decoder:
        body = {model.get_encoder(), model.get_decoder()}
    body_weights = {weight for module in body for weight in module.parameters()}
    new_weights = {
        weight_name: weight
        for weight_name, weight in model.named_parameters()
        if weight not in body_weights and not _was_loaded(weight) and "lora_" not in weight_name
    }
    # Weights that weren't in the checkpoint may have been trained, or resized, since.
    if new_weights and all(map(_looks_untrained, new_weights.values())):
        raise SoftpromptError(
            f"{name} has a random head: its checkpoint had no weights for "
            f"{format_list(new_weights, 3)}. Use a checkpoint that has its language-modelling head."
        )


def _was_loaded(weight: Tensor) -> bool:
    """transformers marks each weight that it reads from a checkpoint."""
    return getattr(weight, "_is_hf_initialized", False)


def _looks_untrained(weight: Tensor) -> bool:
    """Whether a weight is as initialisers leave it: a constant, or independent noise."""
    if not _is_plain_weight(weight):
        return False
    if weight.ndim < 2:
        return bool(weight.min() == weight.max())
    rows = weight.detach()[:4096].flatten(1).float()  # [rows, columns]
    # The means of independent noise shrink with the square root of their count. Trained rows
    # have a direction in common.
    return bool(len(rows) * rows.mean(0).square().mean() < 3 * rows.square().mean())
