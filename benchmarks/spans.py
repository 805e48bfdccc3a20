"""Labelled spans and answers in a text: our defaults against PEFT's LoRA with a new head.

    python benchmarks/spans.py DATA lora --rate 3e-3 6e-3 1e-2 --splits validation test
    python benchmarks/spans.py DATA softprompt --splits validation test

LoRA's rate is the one that scores best on validation.
Times are core-seconds of tokenising and training. Neither side sees validation rows in training.
"""

import argparse
import random
import time
from pathlib import Path

import peft
import torch
import transformers
from common import read

import softprompt as sp
from softprompt.tasks.answers import span_metrics, squad_metrics

SETS = ["nlupp_banking", "wnut17", "xquad_en"]
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
IGNORED = -100


def entity_types(rows):
    types = set()
    for row in rows:
        types |= {label for _, _, label in span_metrics.span_set(answer_of(row))}
    return sorted(types)


def answer_of(row):
    return row["tags"] if "tags" in row else row["spans"]


class TokenClassification:
    """As in transformers' guide: a word's first token has its tag. With offsets, every token."""

    task_type = "TOKEN_CLS"
    batch_size = 16

    def __init__(self, backbone, rows):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
        self.tags = [
            "O",
            *(prefix + name for name in entity_types(rows) for prefix in ("B-", "I-")),
        ]
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(
            backbone, num_labels=len(self.tags)
        )

    def encode(self, row):
        if "tokens" in row:
            encoding = self.tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
            labels = [IGNORED] * len(encoding.input_ids)
            for word, tag in enumerate(row["tags"]):
                if tokens := encoding.word_to_tokens(word):
                    labels[tokens.start] = self.tags.index(tag)
            return encoding, labels
        encoding = self.tokenizer(row["text"], truncation=True)
        labels = [IGNORED, *[0] * (len(encoding.input_ids) - 2), IGNORED]
        for span in row["spans"]:
            inside = tokens_between(encoding, span["start"], span["end"], sequence=0)
            for index in inside:
                prefix = "B-" if index == inside[0] else "I-"
                labels[index] = self.tags.index(prefix + span["label"])
        return encoding, labels

    def targets(self, batch):
        labels = [torch.tensor(labels) for _, labels in batch]
        return {"labels": torch.nn.utils.rnn.pad_sequence(labels, True, IGNORED)}

    def predict(self, row, encoding, output):
        tags = [self.tags[index] for index in output.logits[0].argmax(1)]
        if "tokens" in row:
            words = map(encoding.word_to_tokens, range(len(row["tokens"])))
            return [tags[tokens.start] if tokens else "O" for tokens in words]
        offsets = encoding.encodings[0].offsets[1:-1]
        return [
            {"start": offsets[start][0], "end": offsets[end - 1][1], "label": label}
            for start, end, label in span_metrics.spans_from_tags(tags[1:-1])
        ]

    def score(self, predictions, rows):
        return span_metrics.f1(predictions, [answer_of(row) for row in rows])


class QuestionAnswering:
    """A start and an end for each row. The few contexts past 512 tokens are cut."""

    task_type = "QUESTION_ANS"
    batch_size = 8

    def __init__(self, backbone, rows):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(backbone)

    def encode(self, row):
        encoding = self.tokenizer(
            row["question"], row["context"], truncation="only_second", max_length=512
        )
        start = row["answers"]["answer_start"][0]
        end = start + len(row["answers"]["text"][0])
        inside = tokens_between(encoding, start, end, sequence=1) or [0]
        return encoding, (inside[0], inside[-1])

    def targets(self, batch):
        starts, ends = torch.tensor([ends for _, ends in batch]).T
        return {"start_positions": starts, "end_positions": ends}

    def predict(self, row, encoding, output):
        context = tokens_between(encoding, 0, len(row["context"]), sequence=1)
        scores = output.start_logits[0, context, None] + output.end_logits[0, None, context]
        allowed = torch.ones_like(scores).triu().tril(29).bool()  # At most 30 tokens.
        first, last = divmod(int(scores.where(allowed, -torch.inf).argmax()), len(context))
        offsets = encoding.encodings[0].offsets
        return row["context"][offsets[context[first]][0] : offsets[context[last]][1]]

    def score(self, predictions, rows):
        return squad_metrics.f1(predictions, [row["answers"]["text"] for row in rows])


def tokens_between(encoding, start, end, sequence):
    tokens = zip(encoding.encodings[0].offsets, encoding.sequence_ids(), strict=True)
    return [
        index
        for index, ((first, last), token_sequence) in enumerate(tokens)
        if token_sequence == sequence and first < end and last > start
    ]


def batches_of_like_length(encoded, size):
    """Endless batches, grouped as by transformers' `group_by_length`, so that few tokens pad."""
    while True:
        random.shuffle(encoded)
        batches = []
        for start in range(0, len(encoded), 50 * size):
            group = sorted(encoded[start : start + 50 * size], key=lambda e: len(e[0].input_ids))
            batches += [group[first : first + size] for first in range(0, len(group), size)]
        random.shuffle(batches)
        yield from batches


def run_lora(backbone, train, held_out, rate, seconds):
    """Train rank-8 adapters on queries and values, and the head, until the time is up."""
    transformers.set_seed(0)
    job = (QuestionAnswering if "question" in train[0] else TokenClassification)(backbone, train)
    config = peft.LoraConfig(task_type=job.task_type, r=8, lora_alpha=16)
    model = peft.get_peft_model(job.model, config).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate)

    began = time.process_time()
    for batch in batches_of_like_length([job.encode(row) for row in train], job.batch_size):
        progress = (time.process_time() - began) / seconds
        if progress >= 1:
            break
        optimizer.param_groups[0]["lr"] = rate * min(progress / 0.06, (1 - progress) / 0.94)
        inputs = job.tokenizer.pad([dict(encoding) for encoding, _ in batch], return_tensors="pt")
        model(**inputs, **job.targets(batch)).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    spent = time.process_time() - began

    model.eval()

    @torch.no_grad()
    def predict(row):
        encoding, _ = job.encode(row)
        output = model(**{name: torch.tensor([ids]) for name, ids in encoding.items()})
        return job.predict(row, encoding, output)

    return [job.score(list(map(predict, rows)), rows) for rows in held_out], spent


def task_for(rows):
    if "question" in rows[0]:
        return sp.Task("{question}\n{context}", target="answers", extract="context")
    if "tokens" in rows[0]:
        return sp.Task("{tokens}", entity_types(rows), "tags", extract="tokens")
    return sp.Task("{text}", entity_types(rows), "spans", extract="text")


def run_softprompt(backbone, train, held_out, steps):
    model = sp.PromptModel.from_pretrained(backbone)
    began = time.process_time()
    model.add_task("task", task_for(train), sp.PrefixTuning())
    sp.Trainer(model, "task", steps).fit(train)
    spent = time.process_time() - began
    return [model.evaluate(rows)["f1"] for rows in held_out], spent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with a subfolder for each set")
    parser.add_argument("library", choices=["lora", "softprompt"])
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", nargs="+", default=["validation"])
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--rate", nargs="+", type=float, default=[3e-3], help="LoRA's")
    parser.add_argument("--seconds", type=float, default=60, help="LoRA's time for each run")
    parser.add_argument("--steps", type=int, help="softprompt's, in place of its default")
    options = parser.parse_args()

    def show(run, scores, spent):
        pairs = [f"{split} {f1:.3f}" for split, f1 in zip(options.splits, scores, strict=True)]
        print(f"{run}: F1 {', '.join(pairs)}, in {spent:.0f} core-seconds", flush=True)

    for name in options.sets:
        train = read(options.data, name, "train")
        held_out = [read(options.data, name, split) for split in options.splits]
        if options.library == "softprompt":
            result = run_softprompt(options.backbone, train, held_out, options.steps)
            show(f"{name}, softprompt", *result)
        else:
            for rate in options.rate:
                result = run_lora(options.backbone, train, held_out, rate, options.seconds)
                show(f"{name}, LoRA at {rate}", *result)


if __name__ == "__main__":
    main()
