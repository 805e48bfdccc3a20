"""Find out whether PEFT would compute with a prompt what the engine does, on this backbone."""

import torch

from softprompt.engine import quirks
from softprompt.engine.patching import clone
from softprompt.engine.runner import ModelRunner
from softprompt.errors import SoftpromptError


def require_plain_embeddings(runner: ModelRunner) -> None:
    """PEFT calls a model with `inputs_embeds`, which some models don't read as they read ids."""
    if quirks.per_layer_inputs(runner.model) is not None:
        raise SoftpromptError(
            "this model also looks up an embedding of each token for every layer, which PEFT "
            "leaves out."
        )
    if not _reads_embeddings_as_ids(runner):
        raise SoftpromptError(
            "PEFT passes inputs_embeds, for which this model gives other logits than for the same "
            "tokens' ids. Marian and Pegasus, for instance, then leave out a scale."
        )


def require_plain_prefix(runner: ModelRunner) -> None:
    """PEFT's table has keys and values of one shape, for each layer of the model's config."""
    config = runner.model.config.get_text_config()
    if getattr(config, "num_kv_shared_layers", 0):
        raise SoftpromptError(
            "PEFT's table has a prefix for every layer, and some of this model's layers reuse the "
            "keys of others."
        )
    if runner.kind == "decoder" and runner.sites["decoder"][0] != config.num_hidden_layers:
        raise SoftpromptError(
            "PEFT gives every layer a prefix, and only this model's attention layers have one. "
            "Train it with PromptTuning."
        )
    if getattr(config, "kv_lora_rank", None) or _has_smaller_layers(runner):
        raise SoftpromptError(
            "this model's keys and values don't all have the one shape that PEFT's table has."
        )


@torch.no_grad()
def _reads_embeddings_as_ids(runner: ModelRunner) -> bool:
    model = clone(runner.model)
    input_ids = torch.tensor([_ordinary_ids(runner)], device=runner.device)  # [1, tokens]
    inputs = {"attention_mask": torch.ones_like(input_ids), "use_cache": False}
    if runner.kind == "encoder-decoder":
        inputs["decoder_input_ids"] = input_ids
    expected = model(input_ids=input_ids, **inputs).logits.float()  # [1, tokens, vocabulary]
    embeddings = model.get_input_embeddings()(input_ids)
    found = model(inputs_embeds=embeddings, **inputs).logits.float()
    return bool((found - expected).std() <= 1e-3 * expected.std())


def _has_smaller_layers(runner: ModelRunner) -> bool:
    """Smaller keys or values fill a corner of a prefix, and leave zeros in the opposite one."""
    embeddings = runner.embed(_ordinary_ids(runner)).float()
    prefix = runner.activations(embeddings, (), ())["decoder"]  # [layers, 2, tokens, heads, size]
    return not prefix[..., -1, -1].any(2).all()


def _ordinary_ids(runner: ModelRunner) -> list[int]:
    first_id = len(runner.embedding.weight) // 3
    return list(range(first_id, first_id + 4))
