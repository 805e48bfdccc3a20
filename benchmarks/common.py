"""The data sets, backbones and PEFT's side, shared by the benchmarks."""

import json
import warnings
from pathlib import Path

import peft
import torch
import transformers

import softprompt as sp

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.simplefilter("ignore")

# name: (Hub name, PEFT's task type)
BACKBONES = {
    "gpt2": ("openai-community/gpt2", "CAUSAL_LM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "CAUSAL_LM"),
    "flan-t5-small": ("google/flan-t5-small", "SEQ_2_SEQ_LM"),
    "roberta-base": ("FacebookAI/roberta-base", "SEQ_CLS"),
}
TEMPLATES = {
    "sst2": "{text} It was",
    "trec": "Question: {text}\nType:",
    "banking77": "Message: {text}\nIntent:",
    "e2e": "Facts: {source}\nText:",
}
# LM-BFF's label words, where they differ from the labels' names.
WORDS = {"negative": "terrible", "positive": "great", "abbreviation": "expression"}


def read(folder, name, split):
    with (Path(folder) / name / f"{split}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def task_for(name, rows):
    labels = sorted({row["label"] for row in rows if "label" in row})
    words = {label: WORDS.get(label, label.replace("_", " ").lower()) for label in labels}
    return sp.Task(TEMPLATES[name], words or None)


class Peer:
    """PEFT as its docs use it: padded batches, and the model's own loss and `generate`."""

    def __init__(self, backbone, task, configure):
        name, self.kind = BACKBONES[backbone]
        auto = {
            "CAUSAL_LM": transformers.AutoModelForCausalLM,
            "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
            "SEQ_CLS": transformers.AutoModelForSequenceClassification,
        }[self.kind]
        head = {"num_labels": len(task.labels)} if self.kind == "SEQ_CLS" else {}
        model = auto.from_pretrained(name, dtype=torch.float32, **head)
        self.task = task
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.config = configure(task_type=self.kind)
        if self.config.peft_type == "PREFIX_TUNING" and hasattr(model.config, "d_kv"):
            # Left to itself, PEFT takes Flan-T5's head size to be its width over its heads.
            self.config.token_dim = model.config.d_kv * model.config.num_heads
        self.model = peft.get_peft_model(model, self.config).eval()  # No dropout, as in ours.

    def texts(self, rows):
        return [self.task.template.format(**row) for row in rows]

    def loss(self, rows):
        task, tokenizer, texts = self.task, self.tokenizer, self.texts(rows)
        if self.kind == "SEQ_CLS":
            labels = torch.tensor([task.labels.index(row["label"]) for row in rows])
            return self.model(
                **tokenizer(texts, padding=True, return_tensors="pt"), labels=labels
            ).loss
        end = [] if task.labels else [tokenizer.eos_token_id]
        answers = [
            self._ids(task.verbalizer[row["label"]][0] if task.labels else row["target"]) + end
            for row in rows
        ]
        inputs = tokenizer(texts).input_ids
        if self.kind == "CAUSAL_LM":
            pairs = list(zip(inputs, answers, strict=True))
            inputs = [text + answer for text, answer in pairs]
            answers = [[-100] * len(text) + answer for text, answer in pairs]
        batch = tokenizer.pad({"input_ids": inputs}, return_tensors="pt")
        labels = [torch.tensor(answer) for answer in answers]
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return self.model(**batch, labels=labels).loss

    @torch.no_grad()
    def classify(self, rows):
        """One forward pass, reading the first token of each label's word."""
        batch = self.tokenizer(self.texts(rows), padding=True, return_tensors="pt")
        words = [self._ids(words[0])[0] for words in self.task.verbalizer.values()]
        if self.kind == "SEQ_CLS":
            scores = self.model(**batch).logits
        elif self.kind == "SEQ_2_SEQ_LM":
            start = torch.full((len(rows), 1), self.model.config.decoder_start_token_id)
            scores = self.model(**batch, decoder_input_ids=start).logits[:, -1, words]
        else:
            last = batch.attention_mask.sum(1) - 1 - batch.input_ids.shape[1]
            scores = self.model(**batch).logits[torch.arange(len(rows)), last][:, words]
        return [self.task.labels[index] for index in scores.argmax(1)]

    def generate(self, rows, **options):
        side = "left" if self.kind == "CAUSAL_LM" else "right"
        batch = self.tokenizer(
            self.texts(rows), padding=True, padding_side=side, return_tensors="pt"
        )
        output = self.model.generate(**batch, pad_token_id=self.tokenizer.pad_token_id, **options)
        return self.tokenizer.batch_decode(output, skip_special_tokens=True)

    def _ids(self, words):
        return self.tokenizer.encode(" " + words, add_special_tokens=False)
