"""A task's loss by transformers' own padded forward pass, which gives the weights a gradient."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from softprompt import engine
from softprompt.encoders import Prompt
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


def copy_of(model: Any) -> Any:
    """An fp32 copy to train, whose forward pass is the one that the engine computes."""
    own = copy.deepcopy(model).float()
    if getattr(own.config, "attn_logit_softcapping", None):  # SDPA may leave out Gemma's cap.
        own.set_attn_implementation("eager")
    return own


def loss(model: Any, head: torch.nn.Module, kind: Kind, examples: Sequence[Example]) -> Tensor:
    """`head` is the model's output layer, which is run only where an answer is read."""
    width = max(max(example.labels, default=0) for example in examples) + 1
    sequences: dict[tuple[TokenIds, TokenIds], int] = {}
    row_locations: dict[tuple[int, int], int] = {}
    reads, weights = [], []
    for index, example in enumerate(examples):
        labels = example.labels or (0,) * len(example.answers)
        synonyms, mean = Counter(labels), example.mean or not example.labels
        for answer, label in zip(example.answers, labels, strict=True):
            inputs, start = _sequence(kind, example, answer)
            row = sequences.setdefault(inputs, len(sequences))
            for at, token in enumerate(answer, start):
                reads.append(
                    (
                        row_locations.setdefault((row, at), len(row_locations)),
                        token,
                        index * width + label,
                    )
                )
                weights.append(1 / synonyms[label] / (len(answer) if mean else 1))

    logits = _logits(model, head, list(sequences), list(row_locations))
    place, token, cell = torch.tensor(reads, device=logits.device).T
    terms = logits.log_softmax(1)[place, token] * logits.new_tensor(weights)
    table = logits.new_full([len(examples) * width], -torch.inf).index_fill(0, cell, 0)
    rows = [engine.ModelInput(Prompt(), example) for example in examples]
    return engine.losses(rows, table.index_add(0, cell, terms).view(-1, width)).mean()


def _sequence(
    kind: Kind, example: Example, answer: TokenIds
) -> tuple[tuple[TokenIds, TokenIds], int]:
    """The input and the decoder's input that score an answer, and where its first token is read."""
    tokens, at = example.tokens, example.mask_index
    if kind == "masked":
        return ((*tokens[:at], *[tokens[at]] * len(answer), *tokens[at + 1 :]), ()), at
    if kind == "decoder":
        return ((*tokens, *answer[:-1]), ()), len(tokens) - 1
    return (tokens, (*example.decoder_start_ids, *answer[:-1])), len(example.decoder_start_ids) - 1


def _logits(
    model: Any,
    head: Any,
    sequences: list[tuple[TokenIds, TokenIds]],
    row_locations: list[tuple[int, int]],
) -> Tensor:
    def padded(rows: Sequence[Sequence[int]]) -> Tensor:
        return pad_sequence([*map(torch.tensor, rows)], True).to(head.weight.device)

    firsts, seconds = zip(*sequences, strict=True)
    inputs = {"input_ids": padded(firsts), "attention_mask": padded([[1] * len(s) for s in firsts])}
    if seconds[0]:
        inputs["decoder_input_ids"] = padded(seconds)
    rows, columns = map(list, zip(*row_locations, strict=True))
    with head.register_forward_pre_hook(lambda _, states: states[0][None, rows, columns]):
        return model(**inputs).logits[0].float()
