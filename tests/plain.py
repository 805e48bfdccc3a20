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

from softprompt.tasks import Example

PLACEHOLDER, PAD = 7, 1


def _attention(module, query, key, value, mask, **kwargs):
    plain = module.config.plain[0]
    site = plain.site
    if plain.seq2seq and site == "decoder":
        plain.calls["either"] += 1
        site = "decoder" if plain.calls["either"] % 2 else "cross"
    if plain.prompt.read_once and site == plain.input_site:
        key, value, mask = plain.attend_after_text(key, value, mask, kwargs)
    elif site in plain.prompt.prefixes:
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


def _loss(example, scores):
    targets = torch.tensor(example.token_targets)
    if example.objective == "multi_label":
        probs = torch.tensor(example.target_probs, dtype=scores.dtype)
        return F.binary_cross_entropy_with_logits(scores, probs, reduction="sum")
    if example.objective == "tags":
        return F.cross_entropy(scores, targets)
    if example.objective == "span":
        return F.cross_entropy(scores.T, targets)
    if example.objective == "next_tokens":
        return -scores.mean()
    return -(scores.log_softmax(0) if example.labels else scores)[example.gold]


class Plain:
    def __init__(self, model, name=None, prompt=None):
        self.model = copy.deepcopy(model.backbone)
        self.kind = model.runner.kind
        self.seq2seq = self.kind == "encoder-decoder"
        self.input_site = "decoder" if self.kind == "decoder" else "encoder"
        self.prompt = prompt or model.bound_task(name).prompt()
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

    def token_states(self, example):
        """The last hidden state of each of a row's tokens, in the stack that reads them."""
        if self.seq2seq:
            return self._encode([example.tokens])["encoder_outputs"].last_hidden_state[0]
        ids, real, skip = self._padded([example.tokens], self.input_site)
        extra = {}
        if self.kind != "decoder" and skip:
            positions = (torch.arange(ids.shape[1]) - skip).clamp(min=0)[None]
            extra["position_ids"] = positions + 2 * (self.model.config.model_type == "roberta")
        if example.second_segment_start is not None:
            extra["token_type_ids"] = self._token_types([(example, (0,))], ids, skip)
        with self._learned(ids, self.model) as ids:
            return self.model.base_model(ids, attention_mask=real, **extra)[0][0, skip:]

    def embedding(self, example):
        """A bare encoder's: the mean state of the tokens that aren't learned."""
        return self.token_states(example)[torch.tensor(example.tokens) >= 0].mean(0)

    def _answer_features(self, example):
        """What the output layer is given at a row's answer."""
        given = []
        projection = self.model.get_output_embeddings()
        hook = projection.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
        self.logits([(example, (PLACEHOLDER,))])
        hook.remove()
        if self.kind == "masked":
            return given[0][0, self.skip + example.mask_index]
        return given[0][0, -2]

    def _vector_scores(self, example):
        vectors, bias = self.prompt.label_vectors, self.prompt.label_bias
        if example.objective in ("tags", "span"):
            states = self.token_states(example)[list(example.token_indices)]
            size = states.shape[1]
            logits = F.layer_norm(states, [size], eps=0) @ vectors.T / size**0.5
        elif self.kind == "sentence-encoder":
            logits = 20 * F.cosine_similarity(self.embedding(example)[None], vectors)
        else:
            logits = vectors @ self._answer_features(example)
        return logits if bias is None else logits + bias

    def _next_token_scores(self, example):
        opening = Example(example.tokens[: example.token_indices[0]])
        rest = example.tokens[len(opening.tokens) :]
        [logits] = self.logits([(opening, rest)])
        log_probs = -F.cross_entropy(logits, torch.tensor(rest), reduction="none")
        return log_probs[[index - len(opening.tokens) for index in example.token_indices]]

    def scores(self, examples):
        """Each example's scores, for examples of one task."""
        if examples[0].objective == "next_tokens":
            return [self._next_token_scores(example) for example in examples]
        if examples[0].answers[0][0] < 0:
            return [self._vector_scores(example) for example in examples]
        return self._word_scores(examples)

    def _word_scores(self, examples):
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
        return torch.stack([_loss(example, scores) for example, scores in pairs]).mean()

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
