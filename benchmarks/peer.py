"""PEFT's side of the benchmarks."""

import copy
import math
from contextlib import contextmanager

import peft
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

CALL_TOKENS = 40
"""Reading the weights once more costs about as much as this many tokens."""


class Peer:
    """As its docs use it: batches padded to their longest row, the model's own loss, `generate`.

    With `best` set, a batch is split into groups of like length where that saves work, and a
    decoder computes only the logits that are needed.
    """

    def __init__(self, backbone, tokenizer, task, configure):
        self.kind = "SEQ_2_SEQ_LM" if backbone.config.is_encoder_decoder else "CAUSAL_LM"
        if type(backbone).__name__.endswith("MaskedLM"):
            self.kind = "SEQ_CLS"  # PEFT gives a masked LM a new head.
            config, weights = copy.deepcopy(backbone.config), backbone.state_dict()
            config.num_labels = len(task.labels)
            with backbone.device:
                auto = transformers.AutoModelForSequenceClassification
                backbone = auto.from_config(config, dtype=backbone.dtype)
            backbone.load_state_dict(weights, strict=False)
        self.task, self.tokenizer, self.device, self.best = task, tokenizer, backbone.device, False
        self.head = backbone.get_output_embeddings()
        self.config = configure(task_type=self.kind)
        if self.config.peft_type == "PREFIX_TUNING" and hasattr(backbone.config, "d_kv"):
            # Left to itself, PEFT takes Flan-T5's head size to be its width over its heads.
            self.config.token_dim = backbone.config.d_kv * backbone.config.num_heads
        self.model = peft.get_peft_model(backbone, self.config).eval()  # No dropout, as in ours.
        self.words = [self._ids(words[0]) for words in task.verbalizer.values()]

    def encode(self, rows):
        """Return the token ids of training rows' inputs, and of their answers."""
        if self.task.labels:
            golds = [self.task.labels.index(row["label"]) for row in rows]
            answers = [[gold] if self.kind == "SEQ_CLS" else self.words[gold] for gold in golds]
        else:
            answers = [[*self._ids(row["target"]), self.tokenizer.eos_token_id] for row in rows]
        return self._inputs(rows), answers

    def backward(self, inputs, answers):
        for group in self._groups(inputs, answers):
            loss = self._loss([inputs[n] for n in group], [answers[n] for n in group])
            (loss * len(group) / len(inputs)).backward()

    @torch.no_grad()
    def classify(self, rows):
        """One pass, reading each label's first token, or a row per label where that can't tell."""
        inputs, answers = self._inputs(rows), {}
        if len({word[0] for word in self.words}) < len(self.words):
            return [self.task.labels[self._score_labels(ids).argmax()] for ids in inputs]
        for group in self._groups(inputs):
            chosen = self._first_token_scores([inputs[n] for n in group]).argmax(1).tolist()
            answers.update(zip(group, chosen, strict=True))
        return [self.task.labels[answers[n]] for n in range(len(rows))]

    def generate(self, rows, **options):
        # Splitting a batch would repeat every step of decoding, so `best` changes nothing here.
        batch = self._pad(self._inputs(rows), "left" if self.kind == "CAUSAL_LM" else "right")
        options = {"num_beams": 1, "no_repeat_ngram_size": 0, **options}
        output = self.model.generate(**batch, pad_token_id=self.tokenizer.pad_token_id, **options)
        return self.tokenizer.batch_decode(output, skip_special_tokens=True)

    def _loss(self, inputs, answers):
        if self.kind != "CAUSAL_LM":
            return self.model(**self._pad(inputs), labels=self._labels(answers)).loss
        if not self.best:
            batch, labels = self._joined(inputs, answers)
            return self.model(**batch, labels=labels).loss
        if self.task.labels and all(len(word) == 1 for word in self.words):
            golds = torch.tensor([*map(self.words.index, answers)], device=self.device)
            return F.cross_entropy(self._first_token_scores(inputs).float(), golds)
        return self._token_losses(inputs, answers).mean()

    def _score_labels(self, ids):
        scores, inputs = torch.zeros(len(self.words)), [ids] * len(self.words)
        for group in self._groups(inputs, self.words):
            words = [self.words[n] for n in group]
            losses = self._token_losses(inputs[: len(group)], words).split([*map(len, words)])
            scores[group] = -torch.stack([loss.sum() for loss in losses]).cpu()
        return scores

    def _token_losses(self, inputs, answers):
        batch, labels = self._joined(inputs, answers)
        with self._head_deferred() as head:
            states = self.model(**batch).logits[:, -labels.shape[1] : -1]
        wanted = labels[:, 1:] != -100
        return F.cross_entropy(
            head(states[wanted]).float(), labels[:, 1:][wanted], reduction="none"
        )

    def _first_token_scores(self, inputs):
        batch, words = self._pad(inputs), [word[0] for word in self.words]
        if self.kind == "SEQ_CLS":
            return self.model(**batch).logits
        if self.kind == "SEQ_2_SEQ_LM":
            start = torch.full_like(
                batch.input_ids[:, :1], self.model.config.decoder_start_token_id
            )
            return self.model(**batch, decoder_input_ids=start).logits[:, -1, words]
        last = batch.attention_mask.sum(1) - 1 - batch.input_ids.shape[1]
        with self._head_deferred():
            read = self.model(**batch).logits[range(len(inputs)), last]
        return read @ self.head.weight[words].T if self.best else read[:, words]

    @contextmanager
    def _head_deferred(self):
        """With `best`, the model gives its states as logits. Yields what is left to apply."""
        if not self.best:
            yield torch.nn.Identity()
            return
        head = self.head.forward
        self.head.forward = lambda states: states
        yield head
        del self.head.forward

    def _groups(self, inputs, answers=None):
        """Of the even splits of the rows by length, the one with the fewest padded tokens."""
        lengths = [len(ids) for ids in inputs]
        if answers and self.kind == "CAUSAL_LM":
            lengths = [length + len(ids) for length, ids in zip(lengths, answers, strict=True)]
        order = sorted(range(len(inputs)), key=lengths.__getitem__)
        max_groups = 8 if self.best and self.device.type == "cpu" else 1
        sizes = (math.ceil(len(order) / count) for count in range(1, max_groups + 1))
        splits = ([order[n : n + size] for n in range(0, len(order), size)] for size in sizes)
        return min(splits, key=lambda s: sum(len(g) * lengths[g[-1]] + CALL_TOKENS for g in s))

    def _joined(self, inputs, answers):
        pairs = list(zip(inputs, answers, strict=True))
        labels = self._labels([[-100] * len(ids) + answer for ids, answer in pairs])
        return self._pad([ids + answer for ids, answer in pairs]), labels

    def _labels(self, answers):
        return pad_sequence([*map(torch.tensor, answers)], True, -100).to(self.device)

    def _pad(self, inputs, side="right"):
        batch = self.tokenizer.pad({"input_ids": inputs}, padding_side=side, return_tensors="pt")
        return batch.to(self.device)

    def _inputs(self, rows):
        return self.tokenizer([self.task.template.format(**row) for row in rows]).input_ids

    def _ids(self, words):
        return self.tokenizer.encode(" " + words, add_special_tokens=False)
