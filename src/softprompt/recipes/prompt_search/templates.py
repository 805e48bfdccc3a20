"""Have T5 write templates around the label words (Gao, Fisch and Chen, 2021)."""

import inspect
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import labelled_sample
from softprompt.tasks import Task, TokenIds
from softprompt.tasks.template import escape

GENERATOR = "google-t5/t5-base"
MOST_ROWS = 32
"""Every beam is run on every row, so more rows cost time and memory in proportion."""
LONGEST_INPUT = 128
STEPS = 18


def generate_templates(
    task: Task,
    data: Any,
    generator: PromptModel | str = GENERATOR,
    *,
    beams: int = 20,
    mask_last: bool = False,
) -> list[Task]:
    """The task with each template that one beam, shared by all the rows, finds. Likeliest first.

    Args:
        generator: A T5 that fills in spans; Flan-T5 has unlearned that.
        mask_last: End each template at its mask, as a decoder needs.
    """
    require_count("beams", beams, most=200)
    rows, _ = labelled_sample(task, data, MOST_ROWS)
    if not isinstance(generator, PromptModel):
        generator = PromptModel.from_pretrained(generator)
    if not generator.vocabulary.sentinels:
        raise SoftpromptError(
            f"Templates are written by a T5, but found {generator.runner.identity}."
        )
    # The label's word goes after the fields or before the last: before a text, or between two.
    columns = task.columns
    found: list[list[str]] = []
    for at in [len(columns)] if mask_last else [len(columns) - 1] if columns[1:] else [1, 0]:
        inputs = [
            _input(generator, [*task.fields(r).values()], task.answers.answer_text(r), at)
            for r in rows
        ]
        fields = ["{" + column + "}" for column in columns]
        found.append([])
        for _, ids in _shared_beam(generator, inputs, beams):
            gap = ids.index(generator.vocabulary.sentinels[1])
            before, after = (
                escape(generator.vocabulary.decode(own).strip()) for own in (ids[:gap], ids[gap:])
            )
            lead = _join(" ".join(fields[:at]), before)
            rest = "" if mask_last else _join(_join(" {mask}", after), " ".join(fields[at:]))
            found[-1].append((lead + rest).strip())
    in_turn = (template for turn in zip_longest(*found) for template in turn if template)
    return [task.replace(template=template) for template in dict.fromkeys(in_turn)]


def _join(left: str, right: str) -> str:
    return left + (right if right[:1] in ".,:;!?'" else " " + right)


def _input(generator: PromptModel, fields: list[str], word: str, at: int) -> TokenIds:
    vocabulary, room = generator.vocabulary, LONGEST_INPUT // len(fields)
    *texts, answer = (
        ids[:room] for ids in vocabulary.encode([t[: 64 * room] for t in [*fields, word]])
    )
    first, second = vocabulary.sentinels
    # With nothing before the first gap, T5 would fill it with a whole opening.
    before = texts[:at] or vocabulary.encode(["."])
    parts = [*before, (first, *answer, second), *texts[at:], vocabulary.trailing_ids]
    return tuple(token for part in parts for token in part)


@torch.no_grad()
def _shared_beam(
    generator: PromptModel, inputs: list[TokenIds], width: int
) -> list[tuple[float, TokenIds]]:
    """Fillings of the two gaps, with the highest mean of all inputs' log-probabilities."""
    model, tokenizer = generator.backbone, generator.tokenizer
    (first, second), special = generator.vocabulary.sentinels, generator.vocabulary.special
    batch = tokenizer.pad({"input_ids": [*map(list, inputs)]}, return_tensors="pt").to(model.device)
    memory, mask = model.get_encoder()(**batch).last_hidden_state, batch.attention_mask
    decoder_start_ids, count = (*generator.runner.spec.decoder_start_ids, first), len(inputs)
    # The search starts from one beam, so that the inputs' keys are computed once and then copied.
    beams: list[TokenIds] = [()]
    finished: list[tuple[float, TokenIds]] = []
    tokens, totals = torch.tensor([decoder_start_ids]), torch.zeros(1)
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    # transformers renamed this keyword in 5.24.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    for _ in range(STEPS):
        output = model(
            encoder_outputs=(memory,),
            attention_mask=mask,
            decoder_input_ids=tokens.repeat_interleave(count, 0).to(model.device),
            use_cache=True,
            **{keyword: cache},
        )
        probs = output.logits[:, -1, : len(tokenizer)].float().log_softmax(1)
        scores = probs.unflatten(0, (-1, count)).mean(1).cpu() + totals[:, None]
        # A third sentinel, or the end token, closes the second gap.
        closing = scores[:, sorted(special - {first, second})].amax(1).tolist()
        finished += [
            (score, own) for score, own in zip(closing, beams, strict=True) if second in own
        ]
        totals, best = _forbid(scores, beams, generator).flatten().topk(min(width, scores.numel()))
        parents, tokens = best // scores.shape[1], best[:, None] % scores.shape[1]
        beams = [(*beams[p], t) for p, [t] in zip(parents.tolist(), tokens.tolist(), strict=True)]
        finished = sorted((f for f in finished if f[0] > -torch.inf), reverse=True)[:width]
        if len(finished) == width and totals[0] < finished[-1][0]:
            break
        order = (parents[:, None] * count + torch.arange(count)).flatten().to(model.device)
        cache.self_attention_cache.reorder_cache(order)
        if len(order) > len(memory):
            cache.cross_attention_cache.reorder_cache(order)
            memory, mask = memory[order], mask[order]
    return finished


def _forbid(scores: Tensor, beams: list[TokenIds], generator: PromptModel) -> Tensor:
    """No special token but one second sentinel, no bare space, and no token twice running."""
    vocabulary = generator.vocabulary
    second, space = vocabulary.sentinels[1], generator.tokenizer.convert_tokens_to_ids("▁")
    scores[:, [*vocabulary.special - {second}, space]] = -torch.inf
    for row, own in zip(scores, beams, strict=True):
        row[[*own[-1:], *[second] * (second in own)]] = -torch.inf
    return scores
