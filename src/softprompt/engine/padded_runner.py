"""Run a batch through transformers' own padded forward pass."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.attention import stack_layers
from softprompt.engine.cpu import kernels
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.forest import Array
from softprompt.engine.head import Head, SentenceHead
from softprompt.engine.padded_head import FullVocabularyHead
from softprompt.engine.padded_stack import Encoded, PaddedDecoder, PaddedEncoder
from softprompt.engine.patching import with_attention
from softprompt.engine.placement import place
from softprompt.engine.pooling import pooling_of
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, input_stack
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind

CPU_CALL_TOKENS = 128
GPU_CALL_TOKENS = 2048
"""What one more call of the model costs, in tokens. Rows are split to save more than this."""


class PaddedRow(NamedTuple):
    """One row of a padded batch. `prefixed` is its prompt, if that has prefixes."""

    prefixed: Prompt | None
    encoder_ids: TokenIds
    decoder_ids: TokenIds
    token_type_ids: TokenIds

    @property
    def length(self) -> int:
        return len(self.encoder_ids) + len(self.decoder_ids)


_Read = tuple[PaddedRow, int]
"""A state that is needed: its row, and its token's index."""


class PaddedRunner(ModelRunner):
    """Runs the model's own code on right-padded batches, with a row for each distinct input.

    Args:
        model: A transformers model.
        kind: `"decoder"`, `"encoder-decoder"`, `"masked"` or `"sentence-encoder"`.
        frozen: Whether only prompts are trained. A patched copy of the model then runs, with our
            kernels, on rows of like length. Otherwise the model runs as it is, in one call:
            gradients reach its weights, and dropout follows its own settings. Under
            `DistributedDataParallel`, call `scores` inside the wrapped module's `forward`.
        head_class: What gives a language model's logits. The default lets its weights be trained.

    Attributes:
        pads: Whether rows of different lengths may share a call. The probe turns this off for a
            model whose tokens see the padding.
        batches: Whether rows may share a call at all. They can't where experts have a capacity.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        kind: Kind,
        frozen: bool = False,
        head_class: type[Head] = FullVocabularyHead,
    ) -> None:
        super().__init__(model, kind)
        self.pads = True
        self.batches = True
        self.sites = {}
        self._frozen = frozen
        self._checkpointable = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
        running_model = _patch(model, frozen)
        stacks = [input_stack(running_model, kind)]
        if kind == "encoder-decoder":
            stacks.append(running_model.get_decoder())
        self.encoder = None if kind == "decoder" else PaddedEncoder(stacks[0])
        self.decoder = PaddedDecoder(stacks[-1]) if kind.endswith("decoder") else None

        self.input_size = getattr(stacks[0].config.get_text_config(), "hidden_size", self.width)
        if frozen:
            self._trace()
        if kind == "sentence-encoder":
            vocabulary_size = len(self.embedding.weight)
            self.head = SentenceHead(pooling_of(model), self.input_size, vocabulary_size)
        else:
            self.head = head_class(running_model, stacks)

    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        if self._frozen:  # The user may also turn checkpointing on in transformers' way.
            checkpoint |= any(module.gradient_checkpointing for module in self._checkpointable)
        soft_tokens = SoftTokens()
        answer_reads: list[_Read] = []
        input_reads: list[_Read] = []
        for row in rows:
            of_answers, of_input = self.reads(row, soft_tokens)
            answer_reads += of_answers
            input_reads += of_input

        answer_states = _States()
        input_states = _States()
        padded_rows = list(dict.fromkeys(row for row, _ in answer_reads + input_reads))
        for indices in self.split(padded_rows):
            batch = [padded_rows[index] for index in indices]
            encoded = self.encode(batch, soft_tokens, checkpoint)
            states = None if encoded is None else encoded.states
            if self.decoder is not None and batch[0].decoder_ids:
                decoder_ids = [row.decoder_ids for row in batch]
                prefixes = stack_prefixes(batch, "decoder")
                states = self.decoder(decoder_ids, soft_tokens, encoded, prefixes, checkpoint)
            assert states is not None
            answer_states.add(batch, states)
            input_states.add(batch, states if encoded is None else encoded.states)
        return HiddenStates(*answer_states.read(answer_reads), *input_states.read(input_reads))

    def reads(self, row: ModelInput, soft_tokens: SoftTokens) -> tuple[list[_Read], list[_Read]]:
        """The states that predict a row's answer tokens, and those of its input that it needs."""
        prompt, example = row
        if prompt.prefixes:
            self._require_sites(prompt)
        prefixed = prompt if prompt.prefixes else None
        example = replace(example, tokens=soft_tokens.renumber(prompt, example.tokens))
        by_answer: dict[int, list[_Read]] = {}
        input_reads: list[_Read] = []
        for placement in place(self.kind, example):
            padded_row = PaddedRow(
                prefixed, placement.encoder_ids, placement.decoder_ids, placement.token_type_ids
            )
            input_reads += [(padded_row, index) for index in placement.input_indices]
            answers = {index: example.answers[index] for index in placement.answers}
            if placement.decoder_ids:
                by_answer |= _continue_with_answers(padded_row, answers)
                continue
            for index, answer in answers.items():
                masks = range(placement.mask_index, placement.mask_index + len(answer))
                by_answer[index] = [(padded_row, mask) for mask in masks]
        return [read for index in sorted(by_answer) for read in by_answer[index]], input_reads

    def split(self, rows: Sequence[PaddedRow], pads: bool = True) -> Iterator[list[int]]:
        """The indices of the rows of each call of the model."""
        if self.runs_rows_alone:
            yield from ([index] for index in range(len(rows)))
            return
        alike: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            prefixes = row.prefixed.prefixes if row.prefixed else {}
            key: list[Hashable] = [(site, prefix.shape[2]) for site, prefix in prefixes.items()]
            key.append(bool(row.decoder_ids))
            if not self.pads:
                key.append(len(row.encoder_ids))
            if not (self.pads and pads):
                key.append(len(row.decoder_ids))
            alike.setdefault(tuple(key), []).append(index)
        call_tokens = CPU_CALL_TOKENS if self.device.type == "cpu" else GPU_CALL_TOKENS
        for indices in alike.values():
            if self._frozen:
                yield from _split_by_length(rows, indices, call_tokens)
            else:
                yield indices  # Under FSDP, every process must call the model equally often.

    def encode(
        self, batch: Sequence[PaddedRow], soft_tokens: SoftTokens, checkpoint: bool = False
    ) -> Encoded | None:
        """The encoder's output for each row, if there is an encoder. Equal inputs are read once."""
        if self.encoder is None:
            return None
        inputs: dict[PaddedRow, int] = {}
        index = [inputs.setdefault(row._replace(decoder_ids=()), len(inputs)) for row in batch]
        encoded = self.encoder(
            [row.encoder_ids for row in inputs],
            soft_tokens,
            [row.token_type_ids for row in inputs],
            stack_prefixes(list(inputs), "encoder"),
            checkpoint,
        )
        if len(inputs) == len(batch):
            return encoded
        return encoded.select(to_device(index, encoded.states.device))

    @property
    def runs_rows_alone(self) -> bool:
        """Whether each row needs a call of its own."""
        # Rounding to 8 bits magnifies the tiny differences between batches of other shapes.
        return not self.batches or (is_int8(self.model) and not torch.is_grad_enabled())

    def num_tokens(self, example: Example) -> int:
        # `split` keeps a pass's padding to a few times the cost of one call.
        answer_reads, input_reads = self.reads(ModelInput(Prompt(), example), SoftTokens())
        return sum(row.length for row in {row for row, _ in answer_reads + input_reads})

    def num_keys(self, row: ModelInput) -> int:
        state_bytes = self.decoder.state_bytes if self.decoder else 0
        return super().num_keys(row) + state_bytes // self.cache_bytes_per_token()

    def cache_bytes_per_token(self) -> int:
        if self.decoder is None or not self.decoder.token_bytes:
            return super().cache_bytes_per_token()
        return 2 * self.decoder.token_bytes  # Up to half of a cache may be padding.

    def offset(self, prompt: Prompt) -> int:
        prefix = prompt.prefixes.get("decoder")
        return 0 if prefix is None else prefix.shape[2]

    @torch.no_grad()
    def activations(
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, Tensor]:
        if not self.sites:
            raise self._no_prefix()
        prefixes = {}
        for site, layers in self._keys_and_values(embeddings, before, after).items():
            if site in self.sites:
                start = len(before) if site == "encoder" else 0
                stacked = _as_prefix(layers)
                prefixes[site] = stacked[:, :, start : start + len(embeddings)].contiguous()
        if self.kind == "encoder-decoder" and "decoder" in prefixes:
            # Words would put the decoder in mid-sentence, so stay near its start token.
            prefixes["decoder"] = prefixes["decoder"].lerp(prefixes["decoder"][:, :, :1], 0.9)
        return prefixes

    def _keys_and_values(
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, list[tuple[Tensor, Tensor]]]:
        """At each site, each layer's `[tokens, heads, size]` for embeddings between these ids."""
        soft_tokens = SoftTokens()
        soft_ids = soft_tokens.renumber(
            Prompt(embeddings), tuple(range(-1, -1 - len(embeddings), -1))
        )
        found = {}
        encoded = None
        if self.encoder is not None:
            token_ids = (*before, *soft_ids, *after)
            found["encoder"] = self.encoder.keys_and_values(token_ids, soft_tokens)
            encoded = self.encoder([token_ids], soft_tokens)
        if self.decoder is not None:
            # A causal stack keeps its first token, on which its attention has learned to rest.
            token_ids = (*(self.spec.decoder_start_ids or before), *soft_ids)[: len(embeddings)]
            found["decoder"] = self.decoder.keys_and_values(token_ids, soft_tokens, encoded)
        return found

    @torch.no_grad()
    def _trace(self) -> None:
        """Run a few tokens to learn the sizes and the cache; configs don't always tell."""
        token_ids = [(0, 0, 0)]
        encoded = None
        if self.encoder is not None:
            encoded = self.encoder(token_ids, SoftTokens())
            self.input_size = encoded.states.shape[-1]
        elif self.decoder is not None:
            self.input_size = self.decoder(token_ids, SoftTokens()).shape[-1]

    @torch.no_grad()
    def find_sites(self) -> None:
        """Set `sites` to those where keys and values can be reached."""
        filler_id = len(self.embedding.weight) // 3
        for site, layers in self._keys_and_values(self.embed([filler_id] * 3), (), ()).items():
            if layers:
                num_layers, _, _, heads, head_size = _as_prefix(layers).shape
                self.sites[site] = (num_layers, heads, head_size)

    def _require_sites(self, prompt: Prompt) -> None:
        if not set(prompt.prefixes) <= set(self.sites):
            raise self._no_prefix()
        if prompt.read_once:
            raise SoftpromptError(
                f"{type(self.model).__name__} runs in padded batches, where all of a row's tokens "
                "see its prefix. Leave read_once out."
            )

    def _no_prefix(self) -> SoftpromptError:
        return SoftpromptError(
            f"{type(self.model).__name__} can't take a prefix: it has no attention layers whose "
            "keys and values can be added to. Use PromptTuning or PTuning."
        )


class _States:
    """The states of a pass's calls, as one table."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []  # Each [rows x tokens, hidden].
        self._row_start: dict[PaddedRow, int] = {}

    def add(self, batch: Sequence[PaddedRow], states: Tensor) -> None:
        start = sum(map(len, self._parts))
        for index, row in enumerate(batch):
            self._row_start[row] = start + index * states.shape[1]
        self._parts.append(states.flatten(0, 1))

    def read(self, reads: Sequence[_Read]) -> tuple[Tensor, Array]:
        """The distinct `[outputs, hidden]` states, and which of them each read is."""
        if not reads:
            return self._parts[0][:0], np.empty(0, np.int64)
        table_index = [self._row_start[row] + index for row, index in reads]
        distinct, read_index = np.unique(table_index, return_inverse=True)
        table = torch.cat(self._parts) if len(self._parts) > 1 else self._parts[0]
        return table.index_select(0, to_device(distinct, table.device)), read_index


def stack_prefixes(batch: Sequence[PaddedRow], site: str) -> Tensor | None:
    """`[rows, layers, 2, length, heads, size]`, or None if the rows have no prefix at this site."""
    prompts = [row.prefixed for row in batch if row.prefixed and site in row.prefixed.prefixes]
    if not prompts:
        return None
    if len(set(prompts)) == 1:
        return prompts[0].prefixes[site].expand(len(batch), *prompts[0].prefixes[site].shape)
    return torch.stack([prompt.prefixes[site] for prompt in prompts])


def _as_prefix(layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """From each layer's keys and values to `[layers, 2, tokens, heads, size]`, on the CPU."""
    return stack_layers([states.float().cpu() for pair in layers for states in pair])


def _patch(model: PreTrainedModel, frozen: bool) -> PreTrainedModel:
    """The model, or the copy of it, that runs."""
    config = model.config.get_text_config()
    attention = config._attn_implementation
    if attention == "sdpa" and getattr(config, "attn_logit_softcapping", None):
        model = with_attention(model, "eager")  # SDPA leaves out Gemma's cap on scores.
    elif frozen:
        model = with_attention(model, "sdpa" if attention == "sdpa" else "eager")
    if frozen:
        quirks.keep_gradients_true(model)
        kernels.speed_up(model)
    return model


def _continue_with_answers(row: PaddedRow, answers: dict[int, TokenIds]) -> dict[int, list[_Read]]:
    """Where each answer's tokens are predicted. Answers that begin alike share those states."""
    last_index = len(row.decoder_ids) - 1
    after: dict[TokenIds, _Read] = {}  # By the answer's tokens that have been read.
    reads = {}
    for index, answer in sorted(answers.items(), key=lambda item: -len(item[1])):
        continued = row._replace(decoder_ids=row.decoder_ids + answer[:-1])
        reads[index] = [
            after.setdefault(answer[:count], (continued, last_index + count))
            for count in range(len(answer))
        ]
    return reads


def _split_by_length(
    rows: Sequence[PaddedRow], indices: list[int], call_tokens: int
) -> Iterator[list[int]]:
    """Take rows longest first, and start a new call wherever that saves enough padding."""
    indices = sorted(indices, key=lambda index: -rows[index].length)
    start = 0
    for stop, index in enumerate(indices):
        padding_per_row = rows[indices[start]].length - rows[index].length
        if padding_per_row * (len(indices) - stop) > call_tokens:
            yield indices[start:stop]
            start = stop
    yield indices[start:]
