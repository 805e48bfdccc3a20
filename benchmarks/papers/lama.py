"""P-tuning against LAMA's manual templates, and against each relation's commonest answer."""

import statistics
from collections import Counter

from shared import command, read

import softprompt as sp

LEARNED = sp.Task("{soft:3} {sub_label} {soft:3} {mask} {soft:3}", target="obj_label")


def main(
    folder, backbone="google-bert/bert-base-cased", steps=150, rows=10_000, only="", validate=1
):
    """`only` is one relation's label. With `validate` 0, the last step is scored."""
    model, table = sp.PromptModel.from_pretrained(backbone), []
    print("| Relation | Test rows | Commonest answer | Manual | P-tuning |\n|---|--:|--:|--:|--:|")
    for relation in read(folder, "lama_trex", "relations"):
        if only and relation["label"] != only:
            continue
        train, validation, test = (
            [
                row
                for row in read(folder, "lama_trex", split)
                if row["relation"] == relation["relation"]
                # LAMA asks only for answers of one token.
                and len(model.tokenizer.tokenize(" " + row["obj_label"])) == 1
            ][:rows]
            for split in ("train", "validation", "test")
        )
        manual = relation["template"].replace("[X]", "{sub_label}").replace("[Y]", "{mask}")
        model.add_task("manual", LEARNED.replace(template=manual), replace=True)
        model.add_task("learned", LEARNED, sp.PTuning(), replace=True)
        metrics = "exact_match" if validate else None
        trainer = sp.Trainer(model, "learned", steps, metrics=metrics, progress=False)
        trainer.fit(train, validation if validate else None)
        [(commonest, _)] = Counter(row["obj_label"] for row in train).most_common(1)
        guesses = [
            [commonest] * len(test),
            *(model.predict(test, n) for n in ("manual", "learned")),
        ]
        right = [[a == row["obj_label"] for a, row in zip(g, test, strict=True)] for g in guesses]
        table.append([100 * statistics.fmean(hits) for hits in right])
        print(f"| {relation['label']} | {len(test)} | {line(table[-1])} |", flush=True)
    print(f"| mean | | {line(map(statistics.fmean, zip(*table, strict=True)))} |")


def line(scores):
    return " | ".join(f"{score:.1f}" for score in scores)


if __name__ == "__main__":
    command(main)
