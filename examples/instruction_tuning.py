"""Teach GPT-2 to follow instructions, and score it on a cluster of tasks that it never saw."""

from data import command, read

import softprompt as sp
from softprompt.recipes import INSTRUCTED, Source, hold_out, mixture, start_from, with_options

MOODS, YES = ["negative", "positive"], {"acceptable": "yes", "unacceptable": "no"}
TOPICS = ["abbreviation", "description", "entity", "human", "location", "number"]
FOLLOWS = {"entailment": "yes", "contradiction": "no", "neutral": "maybe"}
# data set: (cluster, its ways of asking)
SETS = {
    "trec": (
        "questions",
        [
            sp.Task("{text}\nWhat does this question ask for?", TOPICS),
            sp.Task("What kind of answer would this need?\n{text}", TOPICS),
            sp.Task("Write a question that asks for this: {label}\n", target="text"),
        ],
    ),
    "cola": (
        "grammar",
        [sp.Task("{text}\nIs that good English?", YES), sp.Task("Is this correct? {text}", YES)],
    ),
    "snli": (
        "entailment",
        [
            sp.Task("{premise}\nDoes it follow that: {hypothesis}", FOLLOWS),
            sp.Task("If this is true: {premise}\nIs this? {hypothesis}", FOLLOWS),
        ],
    ),
    "copa": (
        "commonsense",
        [sp.Task("{premise} What was the {question}?", choices=["choice1", "choice2"])],
    ),
    "sst2": (
        "sentiment",
        [sp.Task("{text}\nWhat is the tone of this review?", MOODS)],
    ),
}


def main(folder, backbone="openai-community/gpt2", rows=200, steps=100, held_out="sentiment"):
    model = sp.PromptModel.from_pretrained(backbone)
    sources = [Source(name, *rest, read(folder, name, "train")) for name, rest in SETS.items()]
    seen, [unseen] = hold_out(sources, held_out)
    examples, task = mixture(seen, 8 * steps), with_options(unseen.tasks[0])
    test = read(folder, unseen.name, "validation", rows)

    def report(title, owner, encoder=None):
        owner.add_task(title, task, encoder)
        print(f"{title:18}{owner.evaluate(test, title)['accuracy']:.1%}", flush=True)

    report("before", model)
    model.add_task("shared", INSTRUCTED, sp.PrefixTuning())
    sp.Trainer(model, "shared", steps, 8).fit(examples)
    report("one shared prefix", model, start_from(model, "shared"))

    model.add_task("instructed", INSTRUCTED)
    tuned = sp.recipes.tune_backbone(model, "instructed", examples, steps=steps, batch_size=8)
    report("tuned backbone", tuned)

    # Only now does the held-out task get examples of its own.
    tuned.add_task("held-out", task, sp.PrefixTuning())
    sp.Trainer(tuned, "held-out", max(steps // 5, 1), 8).fit(unseen.data[:160])
    print(f"{'and its own prefix':18}{tuned.evaluate(test, 'held-out')['accuracy']:7.1%}")


if __name__ == "__main__":
    command(main)
