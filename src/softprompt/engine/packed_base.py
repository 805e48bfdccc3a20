"""What the packed runners of all kinds of backbone have in common."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import attention, quirks
from softprompt.engine.attention import AttentionLayout, AttentionMetadata, ForwardContext
from softprompt.engine.cpu import kernels
from softprompt.engine.forest import ROOT, Array
from softprompt.engine.head import BaseHead, Head
from softprompt.engine.packing import (
    EncoderOutput,
    KeyValues,
    PackedBatch,
    takes_positions,
)
from softprompt.engine.patching import trim_calls, with_attention
from softprompt.engine.placement import place
from softprompt.engine.read_once import Text, TextStates, split_text
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, TokenCost
from softprompt.engine.stack import Stack, no_encoder_states
from softprompt.engine.transfer import select
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


@dataclass
class Prefill:
    """What decoding needs after the rows' inputs have been read.

    Attributes:
        logits: `[rows, vocabulary]` for each row's first new token.
        key_values: The pass's keys and values, at each of the decoder's sites.
        key_index: For each site and row, which of those keys the row's last token saw.
        scored_states: The hidden states of the rows to score that shared the pass, if any did.
    """

    logits: Tensor
    key_values: dict[str, KeyValues]
    key_index: dict[str, list[Array]]
    scored_states: HiddenStates | None = None

    def drop_unseen_keys(self) -> None:
        """Free the keys that no generating row saw, since the rest wait to join the KV cache."""
        for site, by_row in self.key_index.items():
            seen = np.unique(np.concatenate(by_row))
            self.key_values[site] = self.key_values[site].subset(seen)
            self.key_index[site] = [np.searchsorted(seen, keys) for keys in by_row]


@dataclass(kw_only=True)
class PackedStates(HiddenStates):
    """Hidden states, with what `prefill` needs to find each row's keys."""

    token_index: Array  # [outputs]: each state's token in the packed row
    key_values: dict[str, KeyValues]


class ReadRow(NamedTuple):
    """A row whose text, if its prompt reads once, has been read. `example` is then the rest."""

    prompt: Prompt
    example: Example
    text: TextStates | None


class PackedRunner(ModelRunner):
    """Runs a patched copy of the model, which shares its weights and calls our attention.

    `packed_runner.py` has a subclass for each kind of backbone, which turns rows into forests.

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
        trim_calls(patched_model)
        self.input_size = self.stacks[0].hidden_size
        self.sites = {}
        for stack in self.stacks:
            self.sites |= stack.sites

    @property
    def width(self) -> int:
        return self.stacks[0].width

    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        checkpoint = checkpoint or self.checkpointing_enabled
        return self._forward(self._read_texts(rows), False, checkpoint)

    def prefill(
        self,
        rows: Sequence[ModelInput],
        keep_keys: bool = True,
        rows_to_score: Sequence[ModelInput] = (),
    ) -> Prefill:
        """Read the inputs of rows to generate for.

        Args:
            rows: The rows to generate for.
            keep_keys: False if one new token is enough.
            rows_to_score: Rows that join the pass because they share those rows' texts.
        """
        self.head.require_vocabulary()
        all_rows = [*rows, *rows_to_score]
        hidden = self._forward(self._read_texts(all_rows), keep_keys, checkpoint=False)
        state_index = hidden.answer_index[: len(rows)]  # [rows]: each generates from one state
        # Repeated rows, as further samples are, share a state and so its logits.
        distinct, row_index = np.unique(state_index, return_inverse=True)
        states = select(hidden.states, distinct)  # [distinct states, hidden]
        logits = self.head.generation_logits(states)[row_index]  # [rows, vocabulary]

        prefill = Prefill(logits, {}, {})
        if keep_keys:
            last_tokens = hidden.token_index[state_index]  # [rows]
            for site, key_values in hidden.key_values.items():
                prefill.key_values[site] = key_values
                prefill.key_index[site] = [key_values.ranges.seen_by(last) for last in last_tokens]
        if rows_to_score:
            scored_index = range(len(rows), len(all_rows))
            prefill.scored_states = hidden.of_rows(self.kind, all_rows, scored_index)
            prefill.drop_unseen_keys()
        return prefill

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
            encoder_states = no_encoder_states(embeddings, self.stacks[0].hidden_size)
        context = ForwardContext({site: AttentionMetadata(layouts[site]) for site in decoder.sites})
        positions = positions.to(decoder.device)
        states = decoder(embeddings, positions, context, encoder_states, None, token_ids)
        return self.head.generation_logits(states)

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
        self,
        embeddings: Tensor,
        before: TokenIds,
        after: TokenIds,
        make_context: Callable[..., ForwardContext] = ForwardContext,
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
            output = batch.run(encoder=encoder, keep_keys=True, make_context=make_context)
            encoder_states = output.states
            for site, key_values in output.key_values.items():
                start = 0 if site == "decoder" else len(before)
                prefixes[site] = key_values.select(start + np.arange(length)).float().cpu()
        return prefixes

    @abstractmethod
    def _build_stacks(self, patched_model: PreTrainedModel) -> list[Stack]: ...

    @abstractmethod
    def _forward(
        self, rows: Sequence[ReadRow], keep_keys: bool, checkpoint: bool
    ) -> PackedStates: ...

    def _build_head(self, patched_model: PreTrainedModel) -> BaseHead:
        return Head(patched_model, [stack.patched_model for stack in self.stacks])

    def _read_texts(self, rows: Sequence[ModelInput]) -> list[ReadRow]:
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
            ReadRow(row.prompt, example, None if text is None else read[text])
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
