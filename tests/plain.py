"""The reference: transformers' own padded computation, sharing no code with the engine.

A learned token replaces a placeholder's embedding. A prefix replaces the keys and values of
placeholders before the input, so the model itself works out positions, windows and biases.
"""

import copy
import sys
from collections import Counter
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, GenerationConfig
from transformers.masking_utils import eager_mask
from transformers.modeling_outputs import BaseModelOutput

PLACEHOLDER, PAD = 7, 1


def _attention(module, query, key, value, mask, **kwargs):
    plain = module.config.plain[0]
    site = plain.site
    if plain.seq2seq and site == "decoder":
        plain.calls["either"] += 1
        site = "decoder" if plain.calls["either"] % 2 else "cross"
    if site in plain.prompt.prefixes:
        prefix = plain.prompt.prefixes[site]
        given = prefix[plain.calls[site] % len(prefix)].transpose(1, 2)[:, None]
        given = given.expand(-1, len(key), -1, -1, -1)
        plain.calls[site] += 1
        length = given.shape[3]
        skip = 0 if site == "cross" else length
        key, value = (
            # A layer reads the corner of the prefix that has its own number of heads and size.
            torch.cat([g[:, : x.shape[1], :, : x.shape[3]], x[:, :, skip:]], 2)
            for g, x in zip(given, (key, value), strict=True)
        )
        if site == "cross":
            mask = None if mask is None else F.pad(mask, (length, 0))
            kwargs.pop("position_bias", None)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query, key, value, mask, **kwargs)


AttentionInterface.register("plain", _attention)
AttentionMaskInterface.register("plain", eager_mask)


class Plain:
    def __init__(self, model, name):
        self.model = copy.deepcopy(model.backbone)
        self.kind = model.runner.kind
        self.seq2seq = self.kind == "encoder-decoder"
        self.prompt = model.bound_task(name).prompt()
        self.calls = Counter()
        for name, module in self.model.named_modules():
            if self.seq2seq and name.endswith("embed_positions"):
                module.register_forward_hook(lambda _, __, table: table.roll(self.skip, -2))
            if self.seq2seq and name.endswith("rotary_emb"):
                module.register_forward_pre_hook(lambda _, args: (args[0], args[1] - self.skip))
            if hasattr(module, "config"):
                module.config._attn_implementation = "plain"
                type(module.config).plain = [self]

    def _padded(self, rows, site):
        type(self.model.config).plain, self.site = [self], site
        self.skip = skip = (
            self.prompt.prefixes[site].shape[2] if site in self.prompt.prefixes else 0
        )
        rows = [torch.tensor([PLACEHOLDER] * skip + list(row)) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        real = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return ids, real.long(), skip

    @contextmanager
    def _learned(self, ids, stack):
        """Yield ids with placeholders, whose embeddings are replaced for the time being."""

        def replace(module, inputs, output):
            wanted = F.pad(ids, (0, output.shape[1] - ids.shape[1])).expand(len(output), -1)
            learned = self.prompt.embeddings[(-1 - wanted).clamp(min=0)]
            return torch.where(wanted[..., None] < 0, learned, output)

        hooks = (
            [stack.get_input_embeddings().register_forward_hook(replace)] if (ids < 0).any() else []
        )
        yield torch.where(ids < 0, PLACEHOLDER, ids)
        for hook in hooks:
            hook.remove()

    def _encode(self, rows):
        ids, real, skip = self._padded(rows, "encoder")
        with self._learned(ids, self.model.get_encoder()) as ids:
            states = self.model.get_encoder()(input_ids=ids, attention_mask=real)[0]
        return {
            "encoder_outputs": BaseModelOutput(states[:, skip:]),
            "attention_mask": real[:, skip:],
        }

    def _token_types(self, pairs, ids, skip):
        types = torch.zeros_like(ids)
        for row, (example, answer) in zip(types, pairs, strict=True):
            start = example.second_segment_start
            if start is not None:
                extra_masks = len(answer) - 1 if example.mask_index < start else 0
                row[skip + start + extra_masks :] = 1
        return types

    def logits(self, pairs):
        """For each (example, answer), the logits that predict the answer's tokens."""
        if self.seq2seq:
            encoded = self._encode([e.tokens for e, _ in pairs])
            ids, _, skip = self._padded([e.decoder_start_ids + a for e, a in pairs], "decoder")
            logits = self.model(**encoded, decoder_input_ids=ids, use_cache=False).logits
            starts = [len(e.decoder_start_ids) - 1 for e, _ in pairs]
        else:
            if self.kind == "masked":
                rows = [
                    e.tokens[: e.mask_index]
                    + e.tokens[e.mask_index : e.mask_index + 1] * len(a)
                    + e.tokens[e.mask_index + 1 :]
                    for e, a in pairs
                ]
                starts = [e.mask_index for e, _ in pairs]
            else:
                rows, starts = (
                    [e.tokens + a for e, a in pairs],
                    [len(e.tokens) - 1 for e, _ in pairs],
                )
            ids, real, skip = self._padded(rows, "encoder" if self.kind == "masked" else "decoder")
            # Only a decoder's tokens are moved along by a prefix.
            positions = (torch.arange(ids.shape[1]) - skip).clamp(min=0)[None]
            positions += 2 * (self.model.config.model_type == "roberta")
            extra = {"position_ids": positions} if self.kind == "masked" and skip else {}
            if any(e.second_segment_start is not None for e, _ in pairs):
                extra["token_type_ids"] = self._token_types(pairs, ids, skip)
            with self._learned(ids, self.model) as ids:
                logits = self.model(ids, attention_mask=real, use_cache=False, **extra).logits
        return [
            row[skip + s : skip + s + len(a)]
            for row, s, (_, a) in zip(logits, starts, pairs, strict=True)
        ]

    def scores(self, examples):
        """Per example: each label's score or, for targets, their mean log-probability."""
        logits = iter(self.logits([(e, answer) for e in examples for answer in e.answers]))
        results = []
        for e in examples:
            each = [
                -F.cross_entropy(
                    next(logits), torch.tensor(a), reduction="sum" if e.labels else "mean"
                )
                for a in e.answers
            ]
            each, labels = torch.stack(each), torch.tensor(e.labels or [0] * len(each))
            results.append(torch.stack([each[labels == n].mean() for n in labels.unique()]))
        return results

    def loss(self, examples):
        pairs = zip(examples, self.scores(examples), strict=True)
        return torch.stack(
            [-(s.log_softmax(0) if e.labels else s)[e.gold] for e, s in pairs]
        ).mean()

    @torch.no_grad()
    def generate(self, example, eos_ids, **options):
        self.model.generation_config = GenerationConfig(
            eos_token_id=list(eos_ids),
            pad_token_id=PAD,
            decoder_start_token_id=PLACEHOLDER,
            use_cache=False,
        )
        if self.seq2seq:
            encoded = self._encode([example.tokens])
            ids, _, _ = self._padded([example.decoder_start_ids], "decoder")
            self.model.generation_config.decoder_start_token_id = ids[0, 0].item()
            output = self.model.generate(**encoded, decoder_input_ids=ids, **options)
        else:
            ids, real, _ = self._padded([example.tokens], "decoder")
            with self._learned(ids, self.model) as ids:
                output = self.model.generate(ids, attention_mask=real, **options)
        return tuple(output[0, ids.shape[1] :].tolist())
