"""Run a batch as one packed row per stack, with no padding and with shared tokens computed once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.attention import ForwardContext
from softprompt.engine.forest import ROOT, Forest
from softprompt.engine.head import BaseHead, SentenceHead
from softprompt.engine.packed_base import PackedRunner, PackedStates, Prefill, ReadRow
from softprompt.engine.packing import (
    EncoderOutput,
    PackedBatch,
    PackedOutput,
)
from softprompt.engine.placement import input_indices, place, read_answers
from softprompt.engine.pooling import pooling_of
from softprompt.engine.read_once import Text, TextStates
from softprompt.engine.runner import ModelInput, TokenCost, input_stack
from softprompt.engine.stack import Stack
from softprompt.engine.transfer import select
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind

__all__ = [
    "DecoderRunner",
    "EncoderDecoderRunner",
    "MaskedLMRunner",
    "PackedRunner",
    "Prefill",
    "SentenceEncoderRunner",
]

POOLED_STATES_PER_TOKEN = 16
"""Copying this many last hidden states takes about the memory of computing a token."""


class DecoderRunner(PackedRunner):
    """GPT and its kind. Without gradients, each task's shared tokens are kept between passes."""

    KIND = "decoder"
    PREFIX_SHIFTS = True

    def shared_tokens(self, example: Example) -> TokenIds:
        # Only keys are cached, so the shared tokens end before the first whose state is read.
        first_read = min(input_indices(self.kind, example), default=len(example.tokens))
        return example.tokens[: min(example.shared_prefix_length, first_read)]

    def token_cost(self, row: ModelInput) -> TokenCost:
        cost = super().token_cost(row)
        if isinstance(cost.text, Text):
            token_ids = cost.text.token_ids
            start = row.example.shared_prefix_length
            return cost._replace(causal_text=(token_ids[:start], token_ids[start:]))
        if not _is_hard(row.prompt):
            return cost
        # The trie computes a text once for all the hard prompts that open alike.
        opening = cost.opening
        text_ids = row.example.tokens[len(opening) : row.example.text_end]
        text = (opening, text_ids) if text_ids else None
        other_tokens = cost.other_tokens - len(text_ids)
        return TokenCost(opening, opening, text, len(text_ids), other_tokens, (opening, text_ids))

    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]:
        return [Stack(quirks.base_model(patched_model), "decoder")]

    def _forward(self, rows: Sequence[ReadRow], keep_keys: bool, checkpoint: bool) -> PackedStates:
        batch = self._new_batch(self.stacks[0])
        openings = [self.shared_tokens(row.example) for row in rows]
        use_cache = not torch.is_grad_enabled() and any(openings)
        version = self.cache_version() if use_cache else None
        opening_nodes: dict[Hashable, int] = {}
        to_cache: dict[Prompt, tuple[TokenIds, int]] = {}

        def add_opening(prompt: Prompt, token_ids: TokenIds) -> int:
            """The node below which a row goes on from its prompt's prefix and these tokens."""
            key = (None if _is_hard(prompt) else prompt, token_ids)
            if key in opening_nodes:
                return opening_nodes[key]
            cached = self.prefix_cache.get(prompt, token_ids, version) if use_cache else None
            if cached is not None:
                opening_nodes[key] = batch.add_prefix(key, {"decoder": cached}, shifts=True)
            else:
                root = batch.add_prompt(prompt)
                opening_nodes[key] = batch.add_tokens(root, prompt, token_ids)[-1]
                if use_cache:
                    to_cache[prompt] = token_ids, opening_nodes[key]
            return opening_nodes[key]

        answer_nodes: list[int] = []
        input_nodes: list[int] = []
        for (prompt, example, text), opening in zip(rows, openings, strict=True):
            [placement] = place(self.kind, example)
            if opening:
                parent = add_opening(prompt, opening)
            else:
                parent = batch.add_prompt(prompt, batch.add_text(text))
            nodes = batch.add_tokens(parent, prompt, placement.decoder_ids[len(opening) :])
            answers = read_answers(self.kind, example)
            answer_nodes += _add_answers(batch.forest, nodes[-1], answers)
            input_nodes += [nodes[index - len(opening)] for index in placement.input_indices]
        keep_keys = keep_keys or bool(to_cache)
        hidden, output = _run(batch, answer_nodes, input_nodes, None, keep_keys, checkpoint)

        for prompt, (opening, last_node) in to_cache.items():
            key_values = output.key_values["decoder"]
            last_token = output.node_start[last_node]
            prefix = key_values.select(key_values.ranges.seen_by(last_token))
            self.prefix_cache.put(prompt, opening, version, prefix)
        return hidden


class EncoderDecoderRunner(PackedRunner):
    """T5, BART and their kind: one forest for the encoder, and one for the decoder."""

    KIND = "encoder-decoder"
    NEEDS_TEXT_STATES = True

    def activations(
        self,
        embeddings: Tensor,
        before: TokenIds,
        after: TokenIds,
        make_context: Callable[..., ForwardContext] = ForwardContext,
    ) -> dict[str, Tensor]:
        prefixes = super().activations(embeddings, before, after, make_context)
        # Words would put the decoder in mid-sentence. Copies of its start token change nothing,
        # and a trace of the words keeps the copies from all learning the same.
        start_token = prefixes["decoder"][:, :, :1]
        prefixes["decoder"] = prefixes["decoder"].lerp(start_token, 0.9)
        return prefixes

    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]:
        encoder = Stack(patched_model.get_encoder(), "encoder", add_positions=True)
        decoder = Stack(
            patched_model.get_decoder(),
            "decoder",
            add_positions=True,
            encoder_size=encoder.hidden_size,
        )
        return [encoder, decoder]

    def _forward(self, rows: Sequence[ReadRow], keep_keys: bool, checkpoint: bool) -> PackedStates:
        encoder = self._new_batch(self.stacks[0])
        decoder = self._new_batch(self.stacks[1])
        seen_from: dict[int, int] = {}  # For an encoder's node, the branch that attends to it.
        answer_nodes: list[int] = []
        input_nodes: list[int] = []
        text_branches: dict[TextStates, int] = {}  # The same for a text that was read once.
        for prompt, example, text in rows:
            [placement] = place(self.kind, example)
            encoder_root = encoder.add_prompt(prompt, encoder.add_text(text))
            if not placement.answers:
                nodes = encoder.add_tokens(encoder_root, prompt, placement.encoder_ids)
                input_nodes += [nodes[index] for index in placement.input_indices]
                continue
            decoder_root = ROOT
            if text is not None:
                decoder_root = text_branches[text] = decoder.forest.add_branch(ROOT, text)
            decoder_root = decoder.add_prompt(prompt, decoder_root)
            # Only one subtree of the decoder can see an encoder's state, so rows under different
            # roots of the decoder must not share their encoding.
            encoder_root = encoder.forest.add_branch(encoder_root, decoder_root)
            nodes = encoder.add_tokens(encoder_root, prompt, placement.encoder_ids)
            branch = decoder.forest.add_branch(decoder_root, nodes[0])
            seen_from |= dict.fromkeys(nodes, branch)
            last_node = decoder.forest.add_tokens(branch, placement.decoder_ids)[-1]
            answers = read_answers(self.kind, example)
            answer_nodes += _add_answers(decoder.forest, last_node, answers)

        if not answer_nodes:
            hidden, _ = _run(encoder, [], input_nodes, None, keep_keys, checkpoint)
            return hidden
        encoded = encoder.run(checkpoint=checkpoint)
        encoder_output = _encoder_output(encoded, seen_from, text_branches)
        hidden, _ = _run(decoder, answer_nodes, [], encoder_output, keep_keys, checkpoint)
        hidden.input_states = encoded.states
        hidden.input_index = encoded.node_start[input_nodes]
        return hidden


class MaskedLMRunner(PackedRunner):
    """BERT and its kind, whose answers are read at masks."""

    KIND: ClassVar[Kind] = "masked"

    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]:
        return [Stack(input_stack(patched_model, self.kind), "encoder")]

    def _forward(self, rows: Sequence[ReadRow], keep_keys: bool, checkpoint: bool) -> PackedStates:
        batch = self._new_batch(self.stacks[0])
        answer_nodes: list[int] = []
        input_nodes: list[int] = []
        for prompt, example, text in rows:
            root = batch.add_prompt(prompt, batch.add_text(text))
            nodes_from_mask: dict[int, list[int]] = {}  # By the answer's index.
            for placement in place(self.kind, example):
                nodes = batch.add_tokens(
                    root, prompt, placement.encoder_ids, placement.token_type_ids
                )
                nodes_from_mask |= dict.fromkeys(placement.answers, nodes[placement.mask_index :])
                input_nodes += [nodes[index] for index in placement.input_indices]
            for index, answer in enumerate(read_answers(self.kind, example)):
                answer_nodes += nodes_from_mask[index][: len(answer)]
        hidden, _ = _run(batch, answer_nodes, input_nodes, None, keep_keys, checkpoint)
        return hidden


class SentenceEncoderRunner(MaskedLMRunner):
    """MiniLM and its kind: an encoder with no head, whose states are pooled."""

    KIND = "sentence-encoder"
    NEEDS_TEXT_STATES = True

    def token_cost(self, row: ModelInput) -> TokenCost:
        cost = super().token_cost(row)
        if not _is_hard(row.prompt):
            return cost
        # Hard prompts with one template read the same input. Each pools a copy of its states.
        pooling_cost = 1 + cost.other_tokens // POOLED_STATES_PER_TOKEN
        return TokenCost("hard", (), row.example.tokens, cost.other_tokens, pooling_cost)

    def _build_head(self, patched_model: PreTrainedModel) -> BaseHead:
        vocabulary_size = len(self.embedding.weight)
        return SentenceHead(pooling_of(self.model), self.stacks[0].hidden_size, vocabulary_size)

    def _forward(self, rows: Sequence[ReadRow], keep_keys: bool, checkpoint: bool) -> PackedStates:
        hidden = super()._forward(rows, keep_keys, checkpoint)
        texts = list(dict.fromkeys(row.text for row in rows if row.text is not None))
        if texts:
            lengths = np.array([len(text.states) for text in texts])
            pooled = pooling_of(self.model)(torch.cat([text.states for text in texts]), lengths)
            embeddings = F.pad(F.normalize(pooled), (0, 0, 1, 0))  # The first is for other rows.
            index_of = {text: index for index, text in enumerate([None, *texts])}
            hidden.text_embeddings = select(embeddings, [index_of[row.text] for row in rows])
        return hidden


def _is_hard(prompt: Prompt) -> bool:
    """Whether a prompt leaves the backbone's states as they are. It may have label vectors."""
    return prompt.embeddings is None and not prompt.prefixes


def _encoder_output(
    encoded: PackedOutput, seen_from: Mapping[int, int], texts: Mapping[TextStates, int]
) -> EncoderOutput:
    """The states of the encoder's nodes, and of texts, each with the branch that attends to it."""
    token_index = encoded.node_start[list(seen_from)]  # [encoder tokens]
    packed_order = np.argsort(token_index)
    states = select(encoded.states, token_index[packed_order])
    decoder_nodes = np.array(list(seen_from.values()))[packed_order]
    if not texts:
        return EncoderOutput(states, decoder_nodes)
    text_nodes = np.repeat(list(texts.values()), [len(text.states) for text in texts])
    states = torch.cat([*(text.states for text in texts), states])
    return EncoderOutput(states, np.concatenate([text_nodes, decoder_nodes]))


def _add_answers(forest: Forest, last_node: int, answers: Sequence[TokenIds]) -> list[int]:
    """Continue a row with each answer, and return the node that predicts each of their tokens."""
    nodes = []
    for answer in answers:
        nodes.append(last_node)
        nodes += forest.add_tokens(last_node, answer[:-1])
    return nodes


def _run(
    batch: PackedBatch,
    answer_nodes: list[int],
    input_nodes: list[int],
    encoder: EncoderOutput | None,
    keep_keys: bool,
    checkpoint: bool,
) -> tuple[PackedStates, PackedOutput]:
    """Run a stack, and read each distinct node of `answer_nodes` and `input_nodes` once."""
    wanted = np.array(answer_nodes + input_nodes, np.int64)
    output_nodes, state_index = np.unique(wanted, return_inverse=True)
    answer_index, input_index = np.split(state_index, [len(answer_nodes)])
    output = batch.run(output_nodes, encoder, keep_keys, checkpoint)
    hidden = PackedStates(
        states=output.states,
        answer_index=answer_index,
        input_states=output.states,
        input_index=input_index,
        token_index=output.node_start[output_nodes],
        key_values=output.key_values,
    )
    return hidden, output
