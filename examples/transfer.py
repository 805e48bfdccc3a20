"""Start a task of 16 labelled reviews from the most similar prompt in a folder."""

import tempfile

from data import command, read

import softprompt as sp

TOPICS = ["abbreviation", "description", "entity", "human", "location", "number"]
LIBRARY = {
    "sst2": sp.Task("Review: {text}\nSentiment:", ["negative", "positive"]),
    "trec": sp.Task("Question: {text}\nType:", TOPICS),
    "cola": sp.Task("Sentence: {text}\nGrammar:", ["acceptable", "unacceptable"]),
}
NEW = sp.Task("Customer: {text}\nMood:", {"negative": "bad", "positive": "good"})


def main(folder, backbone="distilbert/distilgpt2", rows=600, steps=60):
    model = sp.PromptModel.from_pretrained(backbone)
    few, test = (
        read(folder, "uci_sentiment", "train", 16),
        read(folder, "uci_sentiment", "test", rows),
    )
    for name, task in LIBRARY.items():
        model.add_task(name, task, sp.PrefixTuning())
    with tempfile.TemporaryDirectory() as library:
        data = {name: read(folder, name, "train") for name in LIBRARY}
        sp.Trainer(model, list(LIBRARY), steps, output=library).fit(data)
        ranked = sp.recipes.most_similar(model, NEW, few, library)
        print(*(f"{path.stem} {score:.2f}" for path, score in ranked), sep=", ")
        model.add_task("transferred", NEW, sp.recipes.start_from(model, ranked[0][0]))
    model.add_task("from scratch", NEW, sp.PrefixTuning())
    for name in ("from scratch", "transferred"):
        sp.Trainer(model, name, max(steps // 6, 1)).fit(few)
        print(f"{name:14}{model.evaluate(test, name)['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    command(main)
