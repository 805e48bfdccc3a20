"""Run a batch through transformers' own padded forward pass."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.attention import stack_layers
from softprompt.engine.cpu import kernels
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.head import Head, SentenceHead
from softprompt.engine.padded.branches import Branch, StateTable, as_branches, run_branches
from softprompt.engine.padded.cache import CacheAbilities
from softprompt.engine.padded.head import FullVocabularyHead, WholeModelHead
from softprompt.engine.padded.rows import (
    PaddedRow,
    Read,
    find_reads,
    group_alike,
    split_by_length,
    stack_prefixes,
)
from softprompt.engine.padded.stack import Encoded, PaddedDecoder, PaddedEncoder
from softprompt.engine.patching import with_attention
from softprompt.engine.pooling import pooling_of
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, input_stack
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind

CPU_CALL_TOKENS = 128
GPU_CALL_TOKENS = 2048
"""What one more call of the model costs, in tokens. Rows are split to save more than this."""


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
        cache_abilities: Gives what the model's cache gets right, or None if it can't be used.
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
        self.cache_abilities: Callable[[], CacheAbilities | None] = _no_cache
        self.sites = {}
        self._frozen = frozen
        running_model = _patch(model, frozen)
        stacks = [input_stack(running_model, kind)]
        head_owner = running_model
        if kind == "encoder-decoder":
            decoder = running_model.get_decoder()
            if decoder.get_output_embeddings() is not None:  # In BERT2BERT it is a whole LM.
                head_owner, decoder = decoder, decoder.base_model
            stacks.append(decoder)
        self.encoder = None if kind == "decoder" else PaddedEncoder(stacks[0])
        self.decoder = PaddedDecoder(stacks[-1]) if kind.endswith("decoder") else None

        self.input_size = getattr(stacks[0].config.get_text_config(), "hidden_size", self.width)
        if frozen:
            self.input_size = self._measure_input_size()
        if kind == "sentence-encoder":
            vocabulary_size = len(self.embedding.weight)
            self.head = SentenceHead(pooling_of(model), self.input_size, vocabulary_size)
        else:
            self.head = head_class(head_owner, stacks)

    @classmethod
    def for_full_tuning(cls, runner: ModelRunner) -> "PaddedRunner":
        """A runner through which gradients reach the weights of another runner's model."""
        is_whole = isinstance(runner.head, WholeModelHead)
        head_class = WholeModelHead if is_whole else FullVocabularyHead
        return cls(runner.model, runner.kind, head_class=head_class)

    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        if self._frozen:  # Otherwise the model runs as it is, and checkpoints by itself.
            checkpoint = checkpoint or self.checkpointing_enabled
        soft_tokens = SoftTokens()
        reads = [self.reads(row, soft_tokens) for row in rows]
        input_reads = [read for _, of_input in reads for read in of_input]
        answer_reads: list[tuple[PaddedRow | Branch, int]] = []
        uses_cache = not checkpoint and self._cache_pays([of_answers for of_answers, _ in reads])
        for of_answers, _ in reads:
            if uses_cache and _num_rows(of_answers) > 1:
                answer_reads += [(branch, 0) for branch in as_branches(of_answers)]
            else:
                answer_reads += of_answers

        answer_states = StateTable()
        input_states = StateTable()
        needed = dict.fromkeys(row for row, _ in [*answer_reads, *input_reads])
        branches = [branch for branch in needed if isinstance(branch, Branch)]
        if branches:
            self._run_branches(branches, soft_tokens, answer_states)
        padded_rows = [row for row in needed if isinstance(row, PaddedRow)]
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

    def reads(self, row: ModelInput, soft_tokens: SoftTokens) -> tuple[list[Read], list[Read]]:
        """The states that predict a row's answer tokens, and those of its input that it needs."""
        if row.prompt.prefixes:
            self._require_sites(row.prompt)
        return find_reads(self.kind, row, soft_tokens)

    def split(self, rows: Sequence[PaddedRow], pads: bool = True) -> Iterator[list[int]]:
        """The indices of the rows of each call of the model."""
        if self.runs_rows_alone:
            yield from ([index] for index in range(len(rows)))
            return
        for indices in group_alike(rows, pads_encoder=self.pads, pads_decoder=self.pads and pads):
            if self._frozen:
                yield from split_by_length(rows, indices, self._call_tokens)
            else:
                yield indices  # Under FSDP, every process must call the model equally often.

    def split_to_prefill(
        self, rows: Sequence[PaddedRow], num_new_tokens: int, abilities: CacheAbilities
    ) -> Iterator[list[int]]:
        """The same for rows that are read into a cache, and then go on for some tokens."""
        assert self.decoder is not None
        pads = abilities.pads
        prefix_length = max(self.offset(row.prefixed) if row.prefixed else 0 for row in rows)
        width = prefix_length + max(len(row.decoder_ids) for row in rows) + num_new_tokens
        self.decoder.require_positions(width - 1)  # The last token is written, but never read.
        if prefix_length:
            # A window counts columns, so padding would push a prefix out of it early.
            pads = pads and abilities.pads_after_prefix and self.decoder.sees_all_of(width)
        return self.split(rows, pads)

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

    @property
    def _call_tokens(self) -> int:
        return CPU_CALL_TOKENS if self.device.type == "cpu" else GPU_CALL_TOKENS

    def _cache_pays(self, reads_of_rows: Sequence[Sequence[Read]]) -> bool:
        """Whether to read each input once into the cache, and not again for each of its answers."""
        if self.kind != "decoder" or self.decoder is None:
            return False
        if torch.is_grad_enabled() and self.decoder.state_bytes:
            return False  # Recurrent states are updated in place, which a gradient can't follow.
        branching = [reads for reads in reads_of_rows if _num_rows(reads) > 1]
        saved_tokens = sum((_num_rows(reads) - 1) * reads[0][1] for reads in branching)
        # The choice changes the rounding, so for a row that runs alone it can't follow the batch.
        min_tokens = 0 if self.runs_rows_alone else self._call_tokens
        return saved_tokens > min_tokens and self.cache_abilities() is not None

    def _run_branches(
        self, branches: Sequence[Branch], soft_tokens: SoftTokens, table: StateTable
    ) -> None:
        """Fill the cache with the rows, and then read all of their answers a token at a time."""
        abilities = self.cache_abilities()
        assert self.decoder is not None and abilities is not None
        rows = [branch.row for branch in branches if not branch.token_ids]
        depth = max(len(branch.token_ids) for branch in branches)
        for indices in self.split_to_prefill(rows, depth, abilities):
            batch = [rows[index] for index in indices]
            run_branches(self.decoder, batch, branches, soft_tokens, table)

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
    def _measure_input_size(self) -> int:
        """Run a few tokens to learn the size of a hidden state; configs don't always tell."""
        token_ids = [(0, 0, 0)]
        if self.encoder is not None:
            return self.encoder(token_ids, SoftTokens()).states.shape[-1]
        assert self.decoder is not None
        return self.decoder(token_ids, SoftTokens()).shape[-1]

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


def _no_cache() -> None:
    """A cache is not used until it has been probed."""


def _num_rows(reads: Sequence[Read]) -> int:
    return len({row for row, _ in reads})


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
