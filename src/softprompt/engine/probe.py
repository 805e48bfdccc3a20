"""Check on a tiny batch that the engine computes what the model itself does."""

import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.patching import with_attention
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.stack import UnsupportedModel
from softprompt.tasks import Example


@torch.inference_mode(False)
@torch.enable_grad()
def probe(runner: ModelRunner) -> None:
    stack = runner.stacks[0]
    size = len(stack.embedding.weight)
    ids = tuple((size // 3 + index) % size for index in range(12))
    neighbour = stack.embed(ids[:3]).float().requires_grad_()
    row = Example(ids[3:9], mask_index=2, decoder_start_ids=ids[9:10], answers=(ids[10:12],))
    before = Example((-1, -2, -3), mask_index=1, decoder_start_ids=ids[:1])
    reading = runner.forward([ModelInput(Prompt(neighbour), before), ModelInput(Prompt(), row)])
    states = reading.states[reading.answer_index[1:]]

    # In half precision a small leak hides in the rounding, but a gradient is zero or it isn't.
    [leak] = torch.autograd.grad(
        (states * torch.arange(states.shape[1]).to(states).cos()).sum(), neighbour
    )
    if (leak.nan_to_num() != 0).any():
        raise UnsupportedModel(
            "it mixes tokens outside attention, so rows of a batch would affect each other"
        )

    with torch.no_grad():
        expected = _plain(runner, row)
        chosen = torch.tensor(ids, device=states.device)
        errors = [
            runner.head(states) - expected,
            runner.head(states, chosen) - expected[:, chosen],
        ]
        error = max(e.square().mean().sqrt().item() for e in errors) / expected.std(1).mean().item()
    exact = states.dtype == torch.float32 and not getattr(runner.model, "is_quantized", False)
    if not error <= (2e-3 if exact and states.is_cpu else 0.02 if exact else 0.25):
        raise UnsupportedModel(
            f"its logits for a packed batch differ from its own by {error:.1%} of their spread"
        )


def _plain(runner: ModelRunner, row: Example) -> Tensor:
    # Only eager attention is complete: transformers' SDPA path ignores Gemma's cap on scores.
    model = with_attention(runner.model, "eager")

    def batch(*ids: int) -> Tensor:
        return torch.tensor([ids], device=runner.device)

    tokens, given = row.tokens, row.answers[0][0]
    if runner.kind == "masked":
        doubled = batch(*tokens[: row.mask_index + 1], *tokens[row.mask_index :])
        return model(input_ids=doubled).logits[0, row.mask_index : row.mask_index + 2].float()
    if runner.kind == "decoder":
        inputs = {"input_ids": batch(*tokens, given)}
    else:
        inputs = {
            "input_ids": batch(*tokens),
            "decoder_input_ids": batch(*row.decoder_start_ids, given),
        }
    return model(**inputs, use_cache=False).logits[0, -2:].float()
