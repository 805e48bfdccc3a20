"""Check on a tiny batch that the engine computes what the model itself does."""

import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.backbones import Backbone, Row
from softprompt.engine.stack import Unfit
from softprompt.engine.twin import with_attention
from softprompt.tasks import Example


@torch.inference_mode(False)
@torch.enable_grad()
def probe(backbone: Backbone) -> None:
    stack = backbone.stacks[0]
    size = len(stack.embedding.weight)
    ids = tuple((size // 3 + index) % size for index in range(12))
    neighbour = stack.embed(ids[:3]).float().requires_grad_()
    row = Example(ids[3:9], mask=2, opening=ids[9:10], answers=(ids[10:12],))
    before = Example((-1, -2, -3), mask=1, opening=ids[:1])
    reading = backbone.read([Row(Prompt(neighbour), before), Row(Prompt(), row)])
    states = reading.states[reading.places[1:]]

    # In half precision a small leak hides in the rounding, but a gradient is zero or it isn't.
    [leak] = torch.autograd.grad(
        (states * torch.arange(states.shape[1]).to(states).cos()).sum(), neighbour
    )
    if (leak.nan_to_num() != 0).any():
        raise Unfit("it mixes tokens outside attention, so rows of a batch would affect each other")

    with torch.no_grad():
        expected = _plain(backbone, row)
        chosen = torch.tensor(ids, device=states.device)
        errors = [
            backbone.head(states) - expected,
            backbone.head(states, chosen) - expected[:, chosen],
        ]
        error = max(e.square().mean().sqrt().item() for e in errors) / expected.std(1).mean().item()
    exact = states.dtype == torch.float32 and not getattr(backbone.model, "is_quantized", False)
    if not error <= (2e-3 if exact and states.is_cpu else 0.02 if exact else 0.25):
        raise Unfit(
            f"its logits for a packed batch differ from its own by {error:.1%} of their spread"
        )


def _plain(backbone: Backbone, row: Example) -> Tensor:
    # Only eager attention is complete: transformers' SDPA path ignores Gemma's cap on scores.
    model = with_attention(backbone.model, "eager")

    def batch(*ids: int) -> Tensor:
        return torch.tensor([ids], device=backbone.device)

    tokens, given = row.tokens, row.answers[0][0]
    if backbone.kind == "masked":
        doubled = batch(*tokens[: row.mask + 1], *tokens[row.mask :])
        return model(input_ids=doubled).logits[0, row.mask : row.mask + 2].float()
    if backbone.kind == "decoder":
        inputs = {"input_ids": batch(*tokens, given)}
    else:
        inputs = {"input_ids": batch(*tokens), "decoder_input_ids": batch(*row.opening, given)}
    return model(**inputs, use_cache=False).logits[0, -2:].float()
