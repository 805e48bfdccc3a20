"""Train a classifier and a generator together, reload their files, and answer one mixed batch."""

import tempfile
from importlib.resources import files
from pathlib import Path

import softprompt as sp

DATA = files("softprompt") / "demo_data"
BACKBONE = "google/flan-t5-small"


def main(steps=80):
    model = sp.PromptModel.from_pretrained(BACKBONE)
    teams = sp.Task("Ticket: {text}\nTeam:", labels=["billing", "shipping", "account", "software"])
    commands = sp.Task("Request: {text}\nCommand:", generation={"max_new_tokens": 16})
    model.add_task("tickets", teams, sp.PromptTuning())
    model.add_task("commands", commands, sp.PrefixTuning())

    with tempfile.TemporaryDirectory() as folder:
        data = {name: DATA / f"{name}-train.csv" for name in model.tasks}
        sp.Trainer(model, list(data), steps, output=folder).fit(data)

        served = sp.PromptModel.from_pretrained(BACKBONE)
        for path in Path(folder).iterdir():
            served.load_task(path)

    rows = ["My parcel is three days late.", "Switch the hall lamp off."]
    print(served.predict(rows, task=["tickets", "commands"]))


if __name__ == "__main__":
    main()
