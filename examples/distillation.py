"""Teach a prefix a tenth as long to answer as a 16-shot prompt does, from unlabelled reviews."""

from collections import Counter

from data import command, read

import softprompt as sp

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(folder, backbone=BACKBONE, dtype="float32", rows=872, inputs=400, steps=20, orders=10):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    train = read(folder, "sst2", "train", 2400)
    texts = [row["text"] for row in train[:inputs]]
    task = sp.Task("Review: {text}\nSentiment:", ["negative", "positive"])
    task = sp.recipes.draw(task, train, min(16, len(train)))
    # In many orders a small model gives one answer to everything, which would be too easy to copy.
    model.add_task("long", sp.recipes.order_by_entropy(model, task, texts[:32], orders=orders)[0])
    sp.recipes.distil(model, "long", "short", texts, steps=steps)

    held_out = read(folder, "sst2", "validation", rows)
    print(sp.recipes.agreement(model, "long", "short", held_out))
    answers = Counter(model.predict(held_out, "long"))
    print(f"The teacher's commonest answer: {max(answers.values()) / len(held_out):.1%}")


if __name__ == "__main__":
    command(main)
