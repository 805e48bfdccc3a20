"""The reference for a prefix that reads once: one row at a time, in one pass under a mask.

An encoder's row gets a copy of its final token, which ends the text and takes the next position.
"""

import torch
import torch.nn.functional as F
from plain import Plain
from transformers.modeling_outputs import BaseModelOutput


class PlainReadOnce(Plain):
    def attend_after_text(self, key, value, mask, options):
        """Add the prefix, which has the text's last positions, and hide all else from the text."""
        length = key.shape[2]
        positions = self._positions(length)
        is_text = torch.arange(length) < self.end
        is_text[-1] |= self.kind != "decoder"

        prefix = self.prompt.prefixes[self.input_site]
        given = prefix[self.calls[self.input_site] % len(prefix)].transpose(1, 2)[:, None]
        self.calls[self.input_site] += 1
        given_keys, given_values = given.expand(-1, len(key), -1, -1, -1)
        prefix_length = prefix.shape[2]
        assert prefix_length <= self.end

        # The model has worked out its windows and biases for positions in their plain order.
        columns = torch.cat([torch.arange(self.end - prefix_length, self.end), positions])
        if options.get("position_bias") is not None:
            options["position_bias"] = options["position_bias"][:, :, positions][..., columns]
        if mask is None:
            mask = torch.zeros(1, 1, length, length)
        mask = mask[:, :, positions][..., columns]
        hidden = is_text[:, None] & ~F.pad(is_text, (prefix_length, 0))
        mask = mask.masked_fill(hidden, -torch.inf)
        return torch.cat([given_keys, key], 2), torch.cat([given_values, value], 2), mask

    def _positions(self, length):
        positions = torch.arange(length)
        if self.kind != "decoder":
            positions[-1] = self.end
        return positions

    def _begin(self, example):
        self.end = min(example.text_end, len(example.tokens) - 1)

    def _padded(self, rows, site):
        if site != self.input_site:
            return super()._padded(rows, site)
        type(self.model.config).plain, self.site, self.skip = [self], site, 0
        [row] = rows
        ids = torch.tensor([row if self.kind == "decoder" else (*row, row[-1])])
        return ids, torch.ones_like(ids), 0

    def _encode(self, rows):
        ids, real, _ = self._padded(rows, "encoder")
        encoder = self.model.get_encoder()
        hooks = []
        if hasattr(encoder, "embed_positions"):
            positions = self._positions(ids.shape[1])
            hooks.append(
                encoder.embed_positions.register_forward_hook(
                    lambda _, __, table: table[..., positions, :]
                )
            )
        states = encoder(input_ids=ids, attention_mask=real)[0]
        for hook in hooks:
            hook.remove()
        return {"encoder_outputs": BaseModelOutput(states), "attention_mask": real}

    def _run_encoder(self, example, answer):
        """The output for a row with a mask for each of the answer's tokens."""
        mask_index = example.mask_index
        masks = example.tokens[mask_index : mask_index + 1] * (len(answer) - 1)
        row = example.tokens[:mask_index] + masks + example.tokens[mask_index:]
        ids, _, _ = self._padded([row], "encoder")
        positions = self._positions(ids.shape[1]) + 2 * (self.model.config.model_type == "roberta")
        extra = {}
        if example.second_segment_start is not None:
            extra["token_type_ids"] = self._token_types([(example, answer)], ids, 0)
        return self.model(ids, position_ids=positions[None], **extra)[0][0]

    def logits(self, pairs):
        results = []
        for example, answer in pairs:
            self._begin(example)
            if self.kind == "masked":
                logits = self._run_encoder(example, answer)
                results.append(logits[example.mask_index :][: len(answer)])
            else:
                results += super().logits([(example, answer)])
        return results

    def embedding(self, example):
        """The text's own unit embedding, plus that of the closing words."""
        self._begin(example)
        states = self._run_encoder(example, (0,))
        text = torch.cat([states[: self.end], states[-1:]]).mean(0)
        closing = states[self.end : -1].mean(0)
        return text / text.norm() + closing / closing.norm()

    def generate(self, example, eos_ids, **options):
        self._begin(example)
        return super().generate(example, eos_ids, **options)
