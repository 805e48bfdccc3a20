"""Make negative reviews positive: draw rewrites, and rank them by style, meaning and fluency."""

from data import command, read

import softprompt as sp
from softprompt.recipes import fluency_scorer, label_scorer, rerank, similarity_scorer

SHOWN = [
    {
        "text": "the jokes fall flat and the cast looks bored .",
        "target": "the jokes land and the cast looks delighted .",
    },
    {"text": "a long , muddled story .", "target": "a brisk , clear story ."},
]


def main(folder, backbone="HuggingFaceTB/SmolLM2-360M-Instruct", rows=10, samples=6):
    model = sp.PromptModel.from_pretrained(backbone)
    reviews = [row for row in read(folder, "sst2", "validation") if row["label"] == "negative"][
        :rows
    ]
    line = {"max_new_tokens": 48, "stop_strings": "\n"}
    model.add_task(
        "rewrite", sp.Task("Negative: {text}\nPositive:", demonstrations=SHOWN, generation=line)
    )
    model.add_task(
        "style", sp.Task("{text} It was", {"up": "great", "down": "terrible"}, calibrate=True)
    )
    scorers = [label_scorer(model, "style", "up"), similarity_scorer("text"), fluency_scorer(model)]
    rankings = rerank(model, reviews, "rewrite", scorers, samples, seed=0)
    for review, ranked in zip(reviews, rankings, strict=True):
        print(f"{review['text']}\n  best:  {ranked[0][0]}\n  worst: {ranked[-1][0]}")


if __name__ == "__main__":
    command(main)
