"""Accuracy of an untrained default prefix, beside that of the hard prompt that it starts near."""

import statistics

from common import read
from data import command

import softprompt as sp

BACKBONES = [
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
]
REVIEWS = {"negative": "terrible", "positive": "great"}


def main(folder, rows=400, dtype="float32", backbones=""):
    test = read(folder, "sst2", "validation", rows)
    print("| Backbone | Hard prompt | Untrained prefix | Same answer |\n|---|--:|--:|--:|")
    names = backbones.split(",") if backbones else BACKBONES
    for backbone in names:
        model = sp.PromptModel.from_pretrained(backbone, dtype)
        task = sp.Task("{text} It was", REVIEWS)
        model.add_task("hard", task)
        model.add_task("untrained", task, sp.PrefixTuning())
        hard = model.predict(test, "hard")
        untrained = model.predict(test, "untrained")
        labels = [row["label"] for row in test]
        scores = [matches(hard, labels), matches(untrained, labels), matches(untrained, hard)]
        print(f"| {backbone} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


def matches(answers, references):
    """The percentage of rows on which two lists agree."""
    pairs = zip(answers, references, strict=True)
    return 100 * statistics.fmean(answer == reference for answer, reference in pairs)


if __name__ == "__main__":
    command(main)
