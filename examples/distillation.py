"""Teach ten learned tokens to answer as a 16-shot prompt does, from reviews with no labels."""

import statistics
from collections import Counter

from data import command, read

import softprompt as sp


def main(folder, backbone="openai-community/gpt2", rows=872, inputs=2400, steps=150):
    model, train = sp.PromptModel.from_pretrained(backbone), read(folder, "sst2", "train", inputs)
    task = sp.Task("Review: {text}\nIt was", {"negative": "terrible", "positive": "great"})
    task, texts = sp.recipes.draw(task, train, min(16, len(train))), [r["text"] for r in train]
    # In many orders GPT-2 gives one answer to everything, which would be too easy to copy.
    model.add_task("long", sp.recipes.order_by_entropy(model, task, texts[:32], orders=6)[0])
    sp.recipes.distil(model, "long", "short", texts, steps=steps)

    held_out = read(folder, "sst2", "validation", rows)
    long, short = (model.predict(held_out, name) for name in ("long", "short"))
    print(f"agreement {statistics.fmean(a == b for a, b in zip(long, short, strict=True)):.1%}")
    print(f"always its commonest answer {max(Counter(long).values()) / len(long):.1%}")


if __name__ == "__main__":
    command(main)
