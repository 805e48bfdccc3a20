"""Train a classifier and a generator together, reload their files, and answer one mixed batch."""

import json
import tempfile
from importlib.resources import files
from pathlib import Path

import softprompt as sp

TICKETS = files("softprompt") / "demo_data/tickets.jsonl"
BACKBONE = "google/flan-t5-small"


def first_product(ticket):
    for span in ticket["entities"]:
        if span["label"] == "product":
            return ticket["text"][span["start"] : span["end"]]
    return "none"


def main(steps=80):
    tickets = [json.loads(line) for line in TICKETS.read_text(encoding="utf-8").splitlines()]
    tickets = [{**ticket, "product": first_product(ticket)} for ticket in tickets]
    intents = sorted({ticket["intent"] for ticket in tickets})

    model = sp.PromptModel.from_pretrained(BACKBONE)
    intent = sp.Task("Ticket: {text}\nIntent:", intents, target="intent")
    product = sp.Task(
        "Ticket: {text}\nProduct:", target="product", generation={"max_new_tokens": 8}
    )
    model.add_task("intent", intent, sp.PromptTuning())
    model.add_task("product", product, sp.PrefixTuning())

    with tempfile.TemporaryDirectory() as folder:
        data = dict.fromkeys(model.tasks, tickets)
        sp.Trainer(model, list(data), steps, output=folder).fit(data)

        served = sp.PromptModel.from_pretrained(BACKBONE)
        for path in Path(folder).iterdir():
            served.load_task(path)

    rows = ["My parcel is three days late.", "The hall lamp keeps flickering."]
    print(served.predict(rows, task=["intent", "product"]))


if __name__ == "__main__":
    main()
