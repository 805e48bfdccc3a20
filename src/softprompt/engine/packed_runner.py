"""Run a batch as one packed row per stack, with no padding and with shared tokens computed once."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import attention, quirks
from softprompt.engine.attention import AttentionLayout, AttentionMetadata, ForwardContext
from softprompt.engine.cpu import kernels
from softprompt.engine.forest import ROOT, Array, Forest
from softprompt.engine.head import BaseHead, Head, SentenceHead
from softprompt.engine.packing import (
    EncoderOutput,
    KeyValues,
    PackedBatch,
    PackedOutput,
    takes_positions,
)
from softprompt.engine.patching import with_attention
from softprompt.engine.placement import input_indices, place, read_answers
from softprompt.engine.pooling import pooling_of
from softprompt.engine.read_once import Text, TextStates, split_text
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, TokenCost, input_stack
from softprompt.engine.stack import Stack
from softprompt.engine.transfer import select
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


@dataclass
class Prefill:
    """What decoding needs after the rows' inputs have been read.

    Attributes:
        logits: `[rows, vocabulary]` for each row's first new token.
        key_values: The keys and values of the whole pass, at each of the decoder's sites.
        key_index: For each site and row, which of those keys the row's last token saw.
    """

    logits: Tensor
    key_values: dict[str, KeyValues]
    key_index: dict[str, list[Array]]


@dataclass(kw_only=True)
class _PackedStates(HiddenStates):
    token_index: Array  # [outputs]: each state's token in the packed row
    key_values: dict[str, KeyValues]


class _Row(NamedTuple):
    """A row whose text, if its prompt reads once, has been read. `example` is then the rest."""

    prompt: Prompt
    example: Example
    text: TextStates | None


class PackedRunner(ModelRunner):
    """Runs a patched copy of the model, which shares its weights and calls our attention.

    There is a subclass for each kind of backbone, which turns rows into forests.

    Attributes:
        stacks: The first reads the input, and the last gives the answer.
    """

    KIND: ClassVar[Kind]
    PREFIX_SHIFTS: ClassVar[bool] = False
    """Whether a prefix moves the real tokens' positions. Encoders learn better if it doesn't."""
    NEEDS_TEXT_STATES: ClassVar[bool] = False
    """Whether a text that is read once must keep its last hidden states, and not only its keys."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, self.KIND)
        quirks.keep_gradients_true(model)
        patched_model = with_attention(model, attention.NAME)
        kernels.speed_up(patched_model)
        quirks.adapt(patched_model)
        self.stacks = self._build_stacks(patched_model)
        self.embedding = self.stacks[0].embedding
        self.head = self._build_head(patched_model)
        self.input_size = self.stacks[0].hidden_size
        self.sites = {}
        for stack in self.stacks:
            self.sites |= stack.sites
        self._checkpointable = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]

    @property
    def width(self) -> int:
        return self.stacks[0].width

    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        # The user may also turn checkpointing on in transformers' way.
        enabled = any(module.gradient_checkpointing for module in self._checkpointable)
        return self._forward(self._read_texts(rows), False, checkpoint or enabled)

    def prefill(self, rows: Sequence[ModelInput], keep_keys: bool = True) -> Prefill:
        """Read the inputs of rows to generate for. If one token is enough, keep no keys."""
        self.head.require_vocabulary()
        hidden = self._forward(self._read_texts(rows), keep_keys, checkpoint=False)
        logits = self.head(hidden.states)[hidden.answer_index]
        if not keep_keys:
            return Prefill(logits, {}, {})
        last_tokens = hidden.token_index[hidden.answer_index]  # [rows]
        key_index = {}
        for site, key_values in hidden.key_values.items():
            key_index[site] = [key_values.ranges.seen_by(token) for token in last_tokens]
        return Prefill(logits, hidden.key_values, key_index)

    def decode(
        self, token_ids: Sequence[int], positions: Tensor, layouts: Mapping[str, AttentionLayout]
    ) -> Tensor:
        """From each sequence's newest token and its position to `[tokens, vocabulary]` logits.

        `layouts` holds the KV cache of each of the decoder's attention sites.
        """
        decoder = self.stacks[-1]
        embeddings = decoder.embed(token_ids)
        encoder_states = None
        if "cross" in decoder.sites:
            # The encoder's keys are cached, but the layers still want something to project.
            encoder_states = embeddings.new_zeros(1, self.stacks[0].hidden_size)
        context = ForwardContext({site: AttentionMetadata(layouts[site]) for site in decoder.sites})
        positions = positions.to(decoder.device)
        return self.head(decoder(embeddings, positions, context, encoder_states, None, token_ids))

    def num_tokens(self, example: Example) -> int:
        count = -len(self.shared_tokens(example))
        for placement in place(self.kind, example):
            count += len(placement.encoder_ids) + len(placement.decoder_ids)
            if placement.decoder_ids:
                # An answer's last token is predicted, but never read.
                count += sum(len(example.answers[index]) - 1 for index in placement.answers)
        return count

    def token_cost(self, row: ModelInput) -> TokenCost:
        text, closing = split_text(self.kind, *row)
        if text is None:
            return super().token_cost(ModelInput(row.prompt, closing))
        return TokenCost("read once", (), text, len(text.token_ids), self.num_tokens(closing))

    def cache_bytes_per_token(self) -> int:
        decoder = self.stacks[-1]
        return 2 * math.prod(decoder.sites[decoder.site]) * decoder.embedding.weight.element_size()

    def offset(self, prompt: Prompt) -> int:
        prefix = prompt.prefixes.get("decoder")
        if prefix is None or not takes_positions(prompt, self.PREFIX_SHIFTS):
            return 0
        return prefix.shape[2]

    @torch.no_grad()
    def activations(
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, Tensor]:
        length = len(embeddings)
        prompt = Prompt(embeddings)
        soft_ids = range(-1, -1 - length, -1)
        prefixes: dict[str, Tensor] = {}
        encoder_states: Tensor | None = None
        for stack in self.stacks:
            batch = self._new_batch(stack)
            if batch.forest.causal:
                # A causal stack keeps its first token, on which its attention has learned to rest.
                token_ids = (*(self.spec.decoder_start_ids or before), *soft_ids)[:length]
            else:
                token_ids = (*before, *soft_ids, *after)
            nodes = batch.add_tokens(batch.add_prompt(prompt), prompt, token_ids)
            encoder = None
            if encoder_states is not None:
                encoder = EncoderOutput(encoder_states, np.full(len(encoder_states), nodes[0]))
            output = batch.run(encoder=encoder, keep_keys=True)
            encoder_states = output.states
            for site, key_values in output.key_values.items():
                start = 0 if site == "decoder" else len(before)
                prefixes[site] = key_values.select(start + np.arange(length)).float().cpu()
        return prefixes

    @abstractmethod
    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]: ...

    @abstractmethod
    def _forward(
        self, rows: Sequence[_Row], keep_keys: bool, checkpoint: bool
    ) -> _PackedStates: ...

    def _build_head(self, patched_model: PreTrainedModel) -> BaseHead:
        return Head(patched_model, [stack.patched_model for stack in self.stacks])

    def _read_texts(self, rows: Sequence[ModelInput]) -> list[_Row]:
        """Run the first stage of the rows that read once, for the texts that aren't cached."""
        splits = [split_text(self.kind, *row) for row in rows]
        texts = list(dict.fromkeys(text for text, _ in splits if text is not None))
        version = self.cache_version() if texts and self.text_cache.active else None
        read = {text: self.text_cache.get(text, version) for text in texts}
        unread = [text for text in texts if read[text] is None]
        if unread:
            for entry in self._run_texts(unread):
                read[entry.text] = entry
                self.text_cache.put(entry, version)
        return [
            _Row(row.prompt, example, None if text is None else read[text])
            for row, (text, example) in zip(rows, splits, strict=True)
        ]

    # A tensor that was made in inference mode couldn't be used by a later training step.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_texts(self, texts: Sequence[Text]) -> list[TextStates]:
        batch = self._new_batch(self.stacks[0])
        no_prompt = Prompt()
        text_nodes = [
            batch.add_tokens(ROOT, no_prompt, text.token_ids, text.token_type_ids) for text in texts
        ]
        # With one output wanted, the last layer skips the rest once it has their keys.
        output_nodes = None if self.NEEDS_TEXT_STATES else np.array(text_nodes[0][:1])
        output = batch.run(output_nodes, keep_keys=True)
        key_values = output.key_values[batch.stack.site]
        entries = []
        for text, nodes in zip(texts, text_nodes, strict=True):
            token_index = output.node_start[nodes]
            states = select(output.states, token_index if self.NEEDS_TEXT_STATES else [])
            entries.append(TextStates(text, key_values.select(token_index), states))
        return entries

    def _new_batch(self, stack: Stack) -> PackedBatch:
        return PackedBatch(stack, self.PREFIX_SHIFTS)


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
        if not _is_hard(row.prompt):
            return cost
        # The trie computes a text once for all the hard prompts that open alike.
        text = row.example.tokens[: row.example.text_end]
        text_tokens = max(len(text) - len(cost.opening), 0)
        other_tokens = cost.other_tokens - text_tokens
        return TokenCost(cost.opening, cost.opening, text or None, text_tokens, other_tokens)

    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]:
        return [Stack(quirks.base_model(patched_model), "decoder")]

    def _forward(self, rows: Sequence[_Row], keep_keys: bool, checkpoint: bool) -> _PackedStates:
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
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, Tensor]:
        prefixes = super().activations(embeddings, before, after)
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

    def _forward(self, rows: Sequence[_Row], keep_keys: bool, checkpoint: bool) -> _PackedStates:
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

    def _forward(self, rows: Sequence[_Row], keep_keys: bool, checkpoint: bool) -> _PackedStates:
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

    def _build_head(self, patched_model: PreTrainedModel) -> BaseHead:
        vocabulary_size = len(self.embedding.weight)
        return SentenceHead(pooling_of(self.model), self.stacks[0].hidden_size, vocabulary_size)

    def _forward(self, rows: Sequence[_Row], keep_keys: bool, checkpoint: bool) -> _PackedStates:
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
) -> tuple[_PackedStates, PackedOutput]:
    """Run a stack, and read each distinct node of `answer_nodes` and `input_nodes` once."""
    wanted = np.array(answer_nodes + input_nodes, np.int64)
    output_nodes, state_index = np.unique(wanted, return_inverse=True)
    answer_index, input_index = np.split(state_index, [len(answer_nodes)])
    output = batch.run(output_nodes, encoder, keep_keys, checkpoint)
    hidden = _PackedStates(
        states=output.states,
        answer_index=answer_index,
        input_states=output.states,
        input_index=input_index,
        token_index=output.node_start[output_nodes],
        key_values=output.key_values,
    )
    return hidden, output
