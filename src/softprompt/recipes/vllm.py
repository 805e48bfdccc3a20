"""Hand a task to vLLM, which takes a request's whole input as embeddings."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError
from softprompt.model import PromptModel


@torch.no_grad()
def vllm_requests(
    model: PromptModel, rows: Data, task: str | Iterable[str] | None = None, **options: Any
) -> list[dict[str, Tensor]]:
    """Turn rows into inputs for `vllm.LLM(..., enable_prompt_embeds=True).generate`.

    Args:
        model: A model whose backbone is a decoder.
        rows: The rows to answer.
        task: One task's name, or one for each row. vLLM has no place for a prefix, so each must
            be a hard prompt or have been learned by prompt tuning or P-tuning.
        options: The generation options that you will use. A long row is cut to leave room for
            `max_new_tokens`.

    Returns:
        `{"prompt_embeds": tensor}` for each row. The tensor is `[tokens, width]`, on the CPU and
        in the backbone's dtype.
    """
    if model.kind != "decoder":
        raise SoftpromptError(
            f"vLLM takes embeddings only for decoders, but this model is {model.kind}. "
            "Use `softprompt serve`."
        )
    embed = model.backbone.get_input_embeddings()
    requests = []
    for model_input in model.inputs(rows, task, **options):
        prompt = model_input.prompt
        if prompt.label_vectors is not None:
            raise SoftpromptError(
                "vLLM has no place for the label vectors that this task answers with. "
                "Use `softprompt serve`."
            )
        if prompt.prefixes:
            raise SoftpromptError(
                "vLLM has no place for a prefix. Train the task with PromptTuning or PTuning, "
                "or use `softprompt serve`."
            )
        # The ids -1, -2, ... stand for the prompt's first, second, ... learned embedding.
        input_ids = torch.tensor(model_input.example.tokens)  # [tokens]
        is_learned = input_ids < 0
        embeddings = embed(input_ids.clamp(min=0).to(model.device)).cpu()  # [tokens, width]
        if prompt.embeddings is not None:
            learned = prompt.embeddings.to(embeddings)  # [length, width]
            embeddings[is_learned] = learned[-1 - input_ids[is_learned]]
        requests.append({"prompt_embeds": embeddings})
    return requests


def vllm_sampling_params(
    model: PromptModel, task: str | None = None, **options: Any
) -> dict[str, Any]:
    """Translate a task's generation options into arguments for `vllm.SamplingParams`.

    Left to its defaults, vLLM would sample at random and stop after 16 tokens.

    Args:
        model: The model that holds the task.
        task: The name of a task that generates text.
        options: Generation options that override the task's, as in `model.generate`.

    Returns:
        The keyword arguments, under vLLM's names.
    """
    chosen = model.generation_options(task, **options)
    if chosen["num_beams"] > 1 or chosen["no_repeat_ngram_size"]:
        raise SoftpromptError(
            "vLLM's SamplingParams has no beam search and no ban on repeated n-grams. "
            "Pass num_beams=1 and no_repeat_ngram_size=0, or use `softprompt serve`."
        )
    params = {
        "max_tokens": chosen["max_new_tokens"],
        "min_tokens": chosen["min_new_tokens"],
        "repetition_penalty": chosen["repetition_penalty"],
        "stop": list(chosen["stop_strings"]),
        "stop_token_ids": chosen["eos_token_id"],
        "temperature": 0.0,  # This is how vLLM is asked for greedy decoding.
    }
    if chosen["do_sample"]:
        params.update({name: chosen[name] for name in ("temperature", "top_k", "top_p", "seed")})
    return params
