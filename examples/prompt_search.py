"""From 16 reviews of each label to a template, label words, demonstrations and a prefix."""

from data import command, read

import softprompt as sp

PLAIN = sp.Task("{text} It was {mask}.", {"negative": "bad", "positive": "good"})


def main(folder, backbone="FacebookAI/roberta-base", rows=200, steps=20, shots=16, draws=4):
    model = sp.PromptModel.from_pretrained(backbone)
    train, validation = sp.recipes.split(PLAIN, read(folder, "sst2", "train"), shots)
    found = sp.recipes.search(
        model,
        "best",
        PLAIN,
        train,
        validation,
        encoder=sp.PrefixTuning(),
        templates=2,
        words=2,
        draws=draws,
        steps=steps,
        report=lambda trial: print(trial.task.template, trial.task.verbalizer, trial.scores),
    )
    model.add_task("plain", PLAIN)
    test = read(folder, "sst2", "validation", rows)
    for name in ("plain", "best"):
        print(f"{name:8}{found.model.evaluate(test, name)['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    command(main)
