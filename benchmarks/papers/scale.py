"""Prompt tuning against tuning every weight, on TREC, as T5 grows."""

from pathlib import Path

from matplotlib.figure import Figure
from shared import command, read, task_for

import softprompt as sp


def main(
    folder,
    backbones="google-t5/t5-small,google-t5/t5-base",
    steps=150,
    rows=500,
    plot="build/scale.png",
):
    train, test = read(folder, "trec", "train"), read(folder, "trec", "test")[:rows]
    task, sizes, scores = task_for("trec", train), [], {"prompt tuning": [], "full tuning": []}
    for backbone in backbones.split(","):
        model = sp.PromptModel.from_pretrained(backbone)
        model.add_task("hard", task)
        model.add_task("prompt", task, sp.PromptTuning())
        sp.Trainer(model, "prompt", steps, progress=False).fit(train)
        tuned = sp.recipes.tune_backbone(model, "hard", train, steps=steps, progress=False)
        sizes.append(model.backbone.num_parameters() / 1e6)
        scores["prompt tuning"].append(100 * model.evaluate(test, "prompt")["accuracy"])
        scores["full tuning"].append(100 * tuned.evaluate(test)["accuracy"])
        print(backbone, *(f"{way} {values[-1]:.1f}" for way, values in scores.items()), flush=True)
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for way, values in scores.items():
        axes.plot(sizes, values, "o-", label=way)
    axes.set(xlabel="millions of parameters", ylabel="TREC test accuracy")
    axes.legend(frameon=False)
    Path(plot).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)


if __name__ == "__main__":
    command(main)
