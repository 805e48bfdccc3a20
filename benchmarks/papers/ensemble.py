"""Five prompts for TREC, each alone and all voting."""

import statistics

from shared import command, read, task_for

import softprompt as sp


def main(folder, backbone="google/flan-t5-small", steps=100, rows=500):
    model = sp.PromptModel.from_pretrained(backbone)
    train, test = read(folder, "trec", "train"), read(folder, "trec", "test")[:rows]
    names = [f"seed {seed}" for seed in range(5)]
    for seed, name in enumerate(names):
        model.add_task(name, task_for("trec", train), sp.PromptTuning(seed=seed))
        sp.Trainer(model, name, steps, seed=seed, progress=False).fit(train)
    sp.recipes.ensemble(model, "all", names)
    *alone, together = (100 * model.evaluate(test, name)["accuracy"] for name in model.tasks)
    print(f"mean {statistics.fmean(alone):.1f}, best {max(alone):.1f}, ensemble {together:.1f}")


if __name__ == "__main__":
    command(main)
