"""Hard prompts: LM-BFF's zero-shot figures, the spread of few-shot ones, and their speed."""

import argparse
import random
import statistics
from functools import partial

import gauges
import torch
from common import load, read

import softprompt as sp
from softprompt.recipes import compare, comparison, draw, order_by_entropy

REVIEW = sp.Task("Review: {text}\nSentiment:", {"negative": "Negative", "positive": "Positive"})
FIVE = {"very negative": "terrible", "negative": "bad", "neutral": "okay", "positive": "good"}
TYPES = {
    name: name.capitalize() for name in ["description", "entity", "human", "location", "number"]
}
# data set: (split, task, published accuracy)
ZERO_SHOT = {
    "trec": ("test", sp.Task("{mask}: {text}", {**TYPES, "abbreviation": "Expression"}), 32.0),
    "rte": (
        "validation",
        sp.Task("{premise}? {mask}, {hypothesis}", {"entailment": "Yes", "not_entailment": "No"}),
        51.3,
    ),
    "sst2": (
        "validation",
        sp.Task("{text} It was {mask}.", {"negative": "terrible", "positive": "great"}),
        83.6,
    ),
    "sst5": ("test", sp.Task("{text} It was {mask}.", {**FIVE, "very positive": "great"}), 35.0),
}


def zero_shot(data, **_):
    model = sp.PromptModel.from_pretrained("FacebookAI/roberta-large")
    for name, (split, task, published) in ZERO_SHOT.items():
        test = read(data, name, split)
        for row in test if name == "rte" else ():  # As the paper joins its sentences.
            row["premise"] = row["premise"][:-1]
            row["hypothesis"] = row["hypothesis"][:1].lower() + row["hypothesis"][1:]
        model.add_task(name, task)
        accuracy = 100 * model.evaluate(test, name)["accuracy"]
        print(f"{name}: {accuracy:.1f}, published {published}", flush=True)


def few_shot(data, rows, orders):
    model = sp.PromptModel.from_pretrained("openai-community/gpt2-medium")
    train, test = read(data, "sst2", "train"), read(data, "sst2", "validation")
    drawn = [draw(REVIEW, train, 4, seed=seed) for seed in range(10)]
    ordered = [order_by_entropy(model, task, orders=orders)[0] for task in drawn]
    groups = {"as drawn": drawn, "ordered": ordered}
    for title, tasks in list(groups.items()):
        groups[f"{title}, calibrated"] = [task.replace(calibrate=True) for task in tasks]
    print(comparison.table(compare(model, random.Random(0).sample(test, rows), groups, True)))


@torch.no_grad()
def speed(data, **_):
    """Plain transformers takes batches of 8 rows of like length, and only the logits it needs."""
    backbone, tokenizer = load("gpt2", data)
    model, task = sp.PromptModel(backbone, tokenizer), draw(REVIEW, read(data, "sst2", "train"), 16)
    model.add_task("task", task)
    shots = [
        f"{task.template.format(**row)} {task.answers.answer_text(row)}"
        for row in task.demonstrations
    ]
    words = backbone.lm_head.weight[tokenizer.encode(" Negative Positive")]
    probs = {}

    def plain(batch):
        texts, probs["plain"] = (
            ["\n\n".join([*shots, task.template.format(**r)]) for r in batch],
            [],
        )
        for start in range(0, len(texts), 8):
            inputs = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt")
            states = backbone.transformer(**inputs, use_cache=False)[0]
            last = states[range(len(states)), inputs.attention_mask.sum(1) - 1]
            probs["plain"] += (last @ words.T).softmax(1)[:, 1].tolist()

    def ours(batch):
        probs["ours"] = [row["positive"] for row in model.predict_proba(batch)]

    test, gains, errors = read(data, "sst2", "validation"), [], []
    ours(test[-1:])  # This computes the demonstrations, once for every later call.
    for start in (0, 16, 32):
        batch = sorted(test[start : start + 16], key=lambda row: len(row["text"]))
        plain_seconds, our_seconds = (
            gauges.seconds(partial(f, batch), backbone.device) for f in (plain, ours)
        )
        gains.append(plain_seconds / our_seconds)
        errors += [abs(a - b) for a, b in zip(*probs.values(), strict=True)]
    spread = f"{min(gains):.1f} to {max(gains):.1f}"
    print(f"16-shot: {statistics.median(gains):.1f} times as fast ({spread}),")
    print(f"with probabilities that differ by at most {max(errors):.0e}.")


if __name__ == "__main__":
    parts = {"zero-shot": zero_shot, "few-shot": few_shot, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=200, help="of SST-2, for the few-shot part")
    parser.add_argument("--orders", type=int, default=24, help="how many are tried of each set")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.data, rows=arguments.rows, orders=arguments.orders)
