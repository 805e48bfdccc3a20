"""Hand a prompt to vLLM, which takes a request's whole input as embeddings."""

from typing import Any

import torch
from torch import Tensor

from softprompt.errors import SoftpromptError
from softprompt.model import Names, PromptModel


@torch.no_grad()
def vllm_requests(
    model: PromptModel, rows: Any, task: Names = None, **options: Any
) -> list[dict[str, Tensor]]:
    """For each row, `{"prompt_embeds": [tokens, width]}`, on the CPU and in the model's dtype.

    A long row is cut to leave room for its answer, so pass the `max_new_tokens` that you will use.
    """
    if model.runner.kind != "decoder":
        raise SoftpromptError(
            f"vLLM takes embeddings only for decoders, but this model is {model.runner.kind}. "
            "Use `softprompt serve`."
        )
    requests, stack = [], model.runner.stacks[0]
    for prompt, example in model.inputs(rows, task, **options):
        if prompt.prefixes or prompt.label_vectors is not None:
            raise SoftpromptError(
                "vLLM has no place for a prefix. Train the task with PromptTuning or PTuning, "
                "or use `softprompt serve`."
            )
        ids = torch.tensor(example.tokens)
        embeddings = stack.embed(ids.clamp(min=0)).cpu()
        if prompt.embeddings is not None:
            embeddings[ids < 0] = prompt.embeddings.to(embeddings)[-1 - ids[ids < 0]]
        requests.append({"prompt_embeds": embeddings})
    return requests
