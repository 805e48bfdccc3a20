"""Have T5 write templates around the label words.

T5 is given each row as `text <extra_id_0> label word <extra_id_1>`. What it writes into the two
gaps, the same for all rows, becomes the template's words before and after `{mask}`.
"""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from softprompt.data.sources import Data
from softprompt.errors import SoftpromptError, require_count
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import balanced_sample, interleave
from softprompt.tasks import Task, TokenIds
from softprompt.tasks.template import escape

GENERATOR = "google-t5/t5-base"
MAX_ROWS = 32
"""Every beam is run on every row, so more rows cost time and memory in proportion."""
MAX_INPUT_TOKENS = 128
MAX_CHARACTERS_PER_TOKEN = 64
MAX_NEW_TOKENS = 18


class _Filling(NamedTuple):
    """What T5 wrote for the first gap, the second sentinel, and what it wrote for the second."""

    log_prob: float
    token_ids: TokenIds


def generate_templates(
    task: Task,
    data: Data,
    generator: PromptModel | str = GENERATOR,
    *,
    beams: int = 20,
    mask_last: bool = False,
) -> list[Task]:
    """Propose templates for a classifier, by letting T5 fill in the words around its label words.

    Args:
        task: A task with labels. Its fields and label words are kept.
        data: Labelled rows, with some of every label. About 32 are used.
        generator: A T5 that fills in spans, or its name. Flan-T5 has unlearned that.
        beams: The width of the beam search, which all the rows share.
        mask_last: End each template where the label word goes, as a decoder needs.

    Returns:
        A copy of the task for each template, with the likeliest first.
    """
    require_count("beams", beams, 1, 200)
    rows, _ = balanced_sample(task, data, MAX_ROWS)
    if not isinstance(generator, PromptModel):
        generator = PromptModel.from_pretrained(generator)
    if len(generator.sentinel_ids) < 2:
        raise SoftpromptError(f"Templates are written by a T5, but found {generator.identity}.")

    templates_by_position = []
    for position in _label_positions(len(task.columns), mask_last):
        inputs = []
        for row in rows:
            texts = list(task.fields(row).values())
            inputs.append(_encode_row(generator, texts, task.answers.answer_text(row), position))
        templates = [
            _as_template(generator, token_ids, task.columns, position, mask_last)
            for _, token_ids in _shared_beam_search(generator, inputs, beams)
        ]
        templates_by_position.append(templates)
    distinct = dict.fromkeys(interleave(templates_by_position))
    return [task.replace(template=template) for template in distinct]


def _label_positions(num_fields: int, mask_last: bool) -> list[int]:
    """Return how many fields may stand before the label word."""
    if mask_last:
        return [num_fields]
    if num_fields == 1:
        return [1, 0]
    return [num_fields - 1]


def _encode_row(generator: PromptModel, texts: list[str], word: str, position: int) -> TokenIds:
    """Put the label word, between two gaps, after the first `position` of a row's texts."""
    max_tokens = MAX_INPUT_TOKENS // len(texts)
    shortened = [text[: MAX_CHARACTERS_PER_TOKEN * max_tokens] for text in [*texts, word]]
    *text_ids, word_ids = [ids[:max_tokens] for ids in generator.tokenize(shortened)]
    first_sentinel, second_sentinel = generator.sentinel_ids

    # With nothing before the first gap, T5 would fill it with a whole opening.
    ids_before = text_ids[:position] if position else generator.tokenize(["."])
    input_ids: list[int] = []
    for ids in ids_before:
        input_ids += ids
    input_ids += [first_sentinel, *word_ids, second_sentinel]
    for ids in text_ids[position:]:
        input_ids += ids
    return (*input_ids, generator.tokenizer.eos_token_id)


def _as_template(
    generator: PromptModel, token_ids: TokenIds, columns: list[str], position: int, mask_last: bool
) -> str:
    def decode(ids: TokenIds) -> str:
        return escape(generator.tokenizer.decode(list(ids), skip_special_tokens=True).strip())

    boundary = token_ids.index(generator.sentinel_ids[1])
    fields = ["{" + column + "}" for column in columns]
    parts = [*fields[:position], decode(token_ids[:boundary])]
    if not mask_last:
        parts += ["{mask}", decode(token_ids[boundary + 1 :]), *fields[position:]]
    template = ""
    for part in parts:
        if part and part[0] not in ".,:;!?'":
            template += " "
        template += part
    return template.strip()


@torch.no_grad()
def _shared_beam_search(
    generator: PromptModel, inputs: list[TokenIds], num_beams: int
) -> list[_Filling]:
    """Find the fillings of the two gaps with the highest mean log-probability over all inputs."""
    t5 = generator.backbone
    tokenizer = generator.tokenizer
    device = generator.device
    num_rows = len(inputs)
    first_sentinel, second_sentinel = generator.sentinel_ids
    special_ids = {
        index for index, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    # A third sentinel, or the end token, closes the second gap.
    closing_ids = sorted(special_ids - {first_sentinel, second_sentinel})
    banned_ids = [*closing_ids, first_sentinel, tokenizer.convert_tokens_to_ids("▁")]

    batch = tokenizer.pad({"input_ids": [list(ids) for ids in inputs]}, return_tensors="pt")
    attention_mask = batch.attention_mask.to(device)  # [rows, tokens]
    encoded = t5.get_encoder()(input_ids=batch.input_ids.to(device), attention_mask=attention_mask)
    encoder_states = encoded.last_hidden_state  # [rows, tokens, hidden]
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    # transformers renamed this keyword in 5.24.
    has_new_name = "cache" in inspect.signature(t5.forward).parameters
    cache_argument = {"cache" if has_new_name else "past_key_values": cache}

    # The search starts from one beam, so that the inputs' keys are computed once and then copied.
    beams: list[TokenIds] = [()]
    beam_scores = torch.zeros(1)  # [beams]
    next_ids = torch.tensor([[t5.config.decoder_start_token_id, first_sentinel]])  # [beams, new]
    finished: list[_Filling] = []
    for _ in range(MAX_NEW_TOKENS):
        logits = t5(
            encoder_outputs=(encoder_states,),
            attention_mask=attention_mask,
            decoder_input_ids=next_ids.repeat_interleave(num_rows, 0).to(device),
            use_cache=True,
            **cache_argument,
        ).logits  # [beams * rows, new, vocab]
        log_probs = logits[:, -1, : len(tokenizer)].float().log_softmax(1)
        mean_log_probs = log_probs.unflatten(0, (len(beams), num_rows)).mean(1)  # [beams, vocab]
        scores = mean_log_probs.cpu() + beam_scores[:, None]  # [beams, vocab]

        closing_scores = scores[:, closing_ids].amax(1).tolist()
        for beam, score in zip(beams, closing_scores, strict=True):
            if second_sentinel in beam and score > -torch.inf:
                finished.append(_Filling(score, beam))
        finished = sorted(finished, reverse=True)[:num_beams]

        _ban_tokens(scores, beams, banned_ids, second_sentinel)
        beam_scores, flat_indices = scores.flatten().topk(min(num_beams, scores.numel()))
        if len(finished) == num_beams and beam_scores[0] < finished[-1].log_prob:
            break
        parents = flat_indices // scores.shape[1]  # [beams]
        token_ids = flat_indices % scores.shape[1]  # [beams]
        extensions = zip(parents.tolist(), token_ids.tolist(), strict=True)
        beams = [(*beams[parent], token_id) for parent, token_id in extensions]
        next_ids = token_ids[:, None]

        cache_rows = parents[:, None] * num_rows + torch.arange(num_rows)  # [beams, rows]
        cache_rows = cache_rows.flatten().to(device)
        cache.self_attention_cache.reorder_cache(cache_rows)
        # The encoder's side is the same for every beam, so it changes only when they multiply.
        if len(cache_rows) > len(encoder_states):
            cache.cross_attention_cache.reorder_cache(cache_rows)
            encoder_states = encoder_states[cache_rows]
            attention_mask = attention_mask[cache_rows]
    return finished


def _ban_tokens(
    scores: Tensor, beams: list[TokenIds], banned_ids: list[int], second_sentinel: int
) -> None:
    """In `[beams, vocab]` scores, also rule out a token twice running, and a third gap."""
    scores[:, banned_ids] = -torch.inf
    for index, beam in enumerate(beams):
        if beam:
            scores[index, beam[-1]] = -torch.inf
        if second_sentinel in beam:
            scores[index, second_sentinel] = -torch.inf
