"""From one file of support tickets to intents, tags and entities, on one small backbone."""

import json
from importlib.resources import files

import softprompt as sp
from softprompt.training import hold_out

TICKETS = files("softprompt") / "demo_data/tickets.jsonl"  # Model-written and model-labelled.


def main(steps: int = 150) -> None:
    rows = [json.loads(line) for line in TICKETS.read_text(encoding="utf-8").splitlines()]
    intents = sorted({row["intent"] for row in rows})
    tags = sorted({tag for row in rows for tag in row["tags"]})
    entities = sorted({span["label"] for row in rows for span in row["entities"]})
    tasks = {
        "intent": sp.Task("{text}", intents, target="intent"),
        "tags": sp.Task("{text}", tags, target="tags", multi_label=True),
        "entities": sp.Task("{text}", entities, target="entities", extract="text"),
    }

    model = sp.PromptModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for name, task in tasks.items():
        model.add_task(name, task, sp.PrefixTuning())

    train_rows, test_rows = hold_out(rows, tasks["intent"], 0.2)
    sp.Trainer(model, list(tasks), steps).fit(dict.fromkeys(tasks, train_rows))
    for name in tasks:
        print(f"{name}\n{model.report(test_rows, name)}\n")

    # Every task is asked of every row, in one batch.
    [answers] = model.predict_all(["My kettle from order #70214 leaks. I've attached a photo."])
    print(answers)


if __name__ == "__main__":
    main()
