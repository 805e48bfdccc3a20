"""Teach a base model to follow instructions, and score it on a cluster of tasks that it never saw.

Every data set is asked as a multiple-choice question, in several wordings. One prefix learns from
all the clusters but one, and is then given the tasks of that one with no further training.
`--without` leaves a second cluster out of the training, to show what that cluster taught.
"""

import random
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from data import command, read

import softprompt as sp
from softprompt.recipes import INSTRUCTED, Source, hold_out, mixture, start_from, with_options

BATCH_SIZE = 8
MAX_ROWS = 3000
COLUMNS = ["option1", "option2", "option3", "option4"]


class DataSet(NamedTuple):
    cluster: str
    num_options: int
    templates: list[str]


REVIEWS = [
    "Review: {text}\nWhat is the sentiment of this review?",
    "{text}\nHow does the writer feel?",
    "What is the tone of the following text?\n{text}",
]
REQUESTS = [
    "Request: {text}\nWhat is this request about?",
    "{text}\nWhich topic fits this message best?",
    "What does the following user want?\n{text}",
]
QUESTIONS = [
    "Question: {text}\nWhat kind of answer does this question ask for?",
    "{text}\nWhich type of thing would answer this?",
    "What is the following question looking for?\n{text}",
]
FACTS = ["What is the {kind} of {sub_label}?", "Subject: {sub_label}\nName its {kind}."]
RESTAURANTS = ["{target}\nWhat is the {kind}?", "Find the {kind} in this description.\n{target}"]
CAUSES = ["{premise} What was the {question}?", "Pick the likelier {question}.\n{premise}"]
INFERENCES = [
    "{premise}\nDoes it follow that: {hypothesis}",
    "If this is true: {premise}\nIs this? {hypothesis}",
]
KEYWORDS = [
    "Text: {sentence1}\nWhich keywords describe this text?",
    "{sentence1}\nPick the best title.",
    "Sum up the following in a few words.\n{sentence1}",
]
DATA_SETS = {
    "sst2": DataSet("sentiment", 2, REVIEWS),
    "uci_sentiment": DataSet("sentiment", 2, REVIEWS),
    "banking77": DataSet("intents", 3, REQUESTS),
    "hwu64": DataSet("intents", 4, REQUESTS),
    "trec": DataSet("questions", 3, QUESTIONS),
    "lama_trex": DataSet("facts", 2, FACTS),
    "e2e": DataSet("reading", 2, RESTAURANTS),
    "stsb": DataSet("keywords", 3, KEYWORDS),
    "mrpc": DataSet("keywords", 4, KEYWORDS),
    "copa": DataSet("commonsense", 2, CAUSES),
    "snli": DataSet("entailment", 3, INFERENCES),
}
ATTRIBUTES = {"food": "cuisine", "eatType": "type of venue", "area": "part of town"}
"""What is asked about a restaurant. Its customer rating is not, since that is a sentiment."""
FOLLOWS = {"entailment": "yes", "contradiction": "no", "neutral": "maybe"}


def longest_words(sentence):
    """Return a sentence's two longest words, as keywords for another that means the same."""
    words = dict.fromkeys(re.findall(r"[a-z]+", sentence.lower()))
    return " ".join(sorted(words, key=len, reverse=True)[:2])


def read_answers(folder, name, split):
    """Yield rows with an `answer` in words, and a `kind` that rows with like answers share."""
    if (name, split) == ("hwu64", "train"):
        split = "train_10"
    if name == "lama_trex":
        relations = {row["relation"]: row["label"] for row in read(folder, name, "relations")}
    for row in read(folder, name, split, MAX_ROWS):
        if name == "lama_trex":
            yield {**row, "answer": row["obj_label"], "kind": relations[row["relation"]]}
        elif name == "e2e":
            text = row["target"] if "target" in row else row["references"][0]
            for attribute, value in re.findall(r"(\w+)\[(.*?)\]", row["source"]):
                if attribute in ATTRIBUTES:
                    yield {"target": text, "answer": value, "kind": ATTRIBUTES[attribute]}
        elif name in ("stsb", "mrpc"):
            if row.get("score", 0) >= 3 or row.get("label") == "equivalent":
                yield {**row, "answer": longest_words(row["sentence2"]), "kind": name}
        elif name == "snli":
            yield {**row, "answer": FOLLOWS[row["label"]], "kind": name}
        elif name == "copa":
            choices = [row["choice1"], row["choice2"]]
            yield {**row, "answer": row[row["label"]], "kind": name, "choices": choices}
        else:
            yield {**row, "answer": row["label"].replace("_", " ").lower(), "kind": name}


def read_questions(folder, name, split):
    """Give each row its right answer and some wrong ones as options, in a random order."""
    answers_of_kind = defaultdict(set)
    for row in read_answers(folder, name, "train"):
        answers_of_kind[row["kind"]].add(row["answer"])
    rng = random.Random(0)
    questions = []
    for row in read_answers(folder, name, split):
        possible = row.get("choices", answers_of_kind[row["kind"]])
        wrong = sorted(set(possible) - {row["answer"]})
        options = [row["answer"], *rng.sample(wrong, DATA_SETS[name].num_options - 1)]
        rng.shuffle(options)
        label = COLUMNS[options.index(row["answer"])]
        questions.append({**row, **dict(zip(COLUMNS, options, strict=False)), "label": label})
    return questions


def read_source(folder, name):
    cluster, num_options, templates = DATA_SETS[name]
    tasks = [sp.Task(template, choices=COLUMNS[:num_options]) for template in templates]
    return Source(name, cluster, tasks, read_questions(folder, name, "train"))


def accuracy(model, tasks, rows, prefix=None):
    """Score the rows, asking each in the next of the tasks' wordings."""
    names = [f"wording {index}" for index in range(len(tasks))]
    for name, task in zip(names, tasks, strict=True):
        encoder = None if prefix is None else start_from(model, prefix)
        model.add_task(name, task, encoder, replace=True)
    predictions = model.predict(rows, [names[index % len(names)] for index in range(len(rows))])
    pairs = zip(predictions, rows, strict=True)
    return sum(prediction == row["answer"] for prediction, row in pairs) / len(rows)


def main(
    folder,
    backbone="google-t5/t5-small",
    held_out="intents",
    without="",
    steps=300,
    split="test",
    rows=500,
    seed=0,
    dtype="float32",
):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    seen, unseen = hold_out([read_source(folder, name) for name in DATA_SETS], held_out)
    if without:
        seen, _ = hold_out(seen, without)
    model.add_task("shared", INSTRUCTED, sp.PrefixTuning(seed=seed))
    trainer = sp.Trainer(model, "shared", steps, BATCH_SIZE, seed=seed)
    trainer.fit(mixture(seen, BATCH_SIZE * steps, seed=seed))

    for source in unseen:
        test = read_questions(folder, source.name, split)[:rows]
        tasks = [with_options(task) for task in source.tasks]
        calibrated = [task.replace(calibrate=True) for task in tasks]
        [(_, commonest)] = Counter(row["answer"] for row in test).most_common(1)
        scores = {
            "a guess": max(commonest / len(test), 1 / DATA_SETS[source.name].num_options),
            "untuned": accuracy(model, tasks, test),
            "untuned, calibrated": accuracy(model, calibrated, test),
            "instruction-tuned": accuracy(model, tasks, test, prefix="shared"),
        }
        for title, score in scores.items():
            print(f"{source.name:15}{title:20}{score:7.1%}", flush=True)


if __name__ == "__main__":
    command(main)
