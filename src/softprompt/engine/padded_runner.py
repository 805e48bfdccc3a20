"""Run a batch through transformers' own padded forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from softprompt.engine.embedding import SoftTokens
from softprompt.engine.forest import Array
from softprompt.engine.head import Head
from softprompt.engine.patching import with_attention
from softprompt.engine.placement import place
from softprompt.engine.runner import HiddenStates, ModelInput, ModelRunner, input_stack
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind


class _Sequence(NamedTuple):
    """One row of the padded batch."""

    encoder_ids: TokenIds
    decoder_ids: TokenIds
    token_type_ids: TokenIds


class PaddedRunner(ModelRunner):
    """Runs the user's model as it is, on one right-padded sequence for each distinct input.

    It takes hard prompts and learned embeddings, but no prefixes. Gradients reach every weight
    that requires one. Dropout and the layers' checkpointing follow the model's own settings, and
    not `forward`'s `checkpoint`. Under `DistributedDataParallel`, call `scores` inside the wrapped
    module's `forward`, so that the head is seen to be used.

    Args:
        model: A transformers model with a language-modelling head.
        kind: `"decoder"`, `"encoder-decoder"` or `"masked"`.
    """

    def __init__(self, model: PreTrainedModel, kind: Kind) -> None:
        super().__init__(model, kind)
        config = model.config.get_text_config()
        if (
            getattr(config, "attn_logit_softcapping", None)
            and config._attn_implementation == "sdpa"
        ):
            model = with_attention(model, "eager")  # SDPA leaves out Gemma's cap on scores.
        self._stacks = [input_stack(model, kind)]
        if kind == "encoder-decoder":
            self._stacks.append(model.get_decoder())
        self.head = _TrainableHead(model, self._stacks)
        self.sites = {}

    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        soft_tokens = SoftTokens()
        sequences: dict[_Sequence, int] = {}
        outputs: dict[tuple[int, int], int] = {}  # From a sequence and a position to a state.
        answer_index = []
        for prompt, example in rows:
            if prompt.prefixes:
                raise SoftpromptError(
                    "A prefix can't run in a padded batch. Use PromptTuning or PTuning."
                )
            example = replace(example, tokens=soft_tokens.renumber(prompt, example.tokens))
            for sequence, positions in self._sequences(example):
                index = sequences.setdefault(sequence, len(sequences))
                for position in positions:
                    answer_index.append(outputs.setdefault((index, position), len(outputs)))

        states = self._run(list(sequences), soft_tokens)  # [sequences, longest, hidden]
        sequence_index, position_index = to_device(np.array(list(outputs)).T, states.device)
        return HiddenStates(states[sequence_index, position_index], np.array(answer_index))

    def num_tokens(self, example: Example) -> int:
        sequences = {sequence for sequence, _ in self._sequences(example)}
        return sum(len(sequence.encoder_ids) + len(sequence.decoder_ids) for sequence in sequences)

    def _sequences(self, example: Example) -> list[tuple[_Sequence, range]]:
        """For each answer, the sequence that scores it and the positions that predict it."""
        by_answer = {}
        for placement in place(self.kind, example):
            for index in placement.answers:
                answer = example.answers[index]
                if placement.decoder_ids:
                    decoder_ids = placement.decoder_ids + answer[:-1]
                    start = len(placement.decoder_ids) - 1
                else:
                    decoder_ids = ()
                    start = placement.mask_index
                sequence = _Sequence(placement.encoder_ids, decoder_ids, placement.token_type_ids)
                by_answer[index] = (sequence, range(start, start + len(answer)))
        return [by_answer[index] for index in range(len(by_answer))]

    def _run(self, sequences: list[_Sequence], soft_tokens: SoftTokens) -> Tensor:
        """The last stack's `[sequences, longest, hidden]` states."""
        encoder_ids, decoder_ids, token_type_ids = zip(*sequences, strict=True)
        device = self.device
        decoder_keywords: dict[str, object] = {"use_cache": False}
        if encoder_ids[0]:
            encoder = self._stacks[0]
            inputs = self._inputs(encoder, encoder_ids, soft_tokens)
            if any(token_type_ids):
                longest = inputs["attention_mask"].shape[1]
                inputs["token_type_ids"] = to_device(_pad(token_type_ids, longest), device)
            states = encoder(**inputs)[0]
            decoder_keywords["encoder_hidden_states"] = states
            decoder_keywords["encoder_attention_mask"] = inputs["attention_mask"]
        if decoder_ids[0]:
            decoder = self._stacks[-1]
            states = decoder(**self._inputs(decoder, decoder_ids, soft_tokens), **decoder_keywords)[
                0
            ]
        return states

    def _inputs(
        self, stack: PreTrainedModel, rows: Sequence[TokenIds], soft_tokens: SoftTokens
    ) -> dict[str, Tensor]:
        lengths = np.array([len(row) for row in rows])
        token_ids = _pad(rows, lengths.max())  # [sequences, longest]
        attention_mask = np.arange(lengths.max()) < lengths[:, None]  # [sequences, longest]
        embedding = stack.get_input_embeddings()
        return {
            "inputs_embeds": soft_tokens.embed(embedding, token_ids, self.device, frozen=False),
            "attention_mask": to_device(attention_mask.astype(np.int64), self.device),
        }


class _TrainableHead(Head):
    """`Head` computes chosen tokens' logits from detached rows of the output layer."""

    def __call__(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        logits = super().__call__(states)
        return logits if tokens is None else logits.index_select(1, tokens)


def _pad(rows: Sequence[TokenIds], length: int) -> Array:
    """`[rows, length]`, with zeros on the right, where they move no real token's position."""
    padded = np.zeros((len(rows), length), np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded
