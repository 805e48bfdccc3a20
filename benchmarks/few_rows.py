"""Accuracy from a few rows of each label, beside SetFit and logistic regression on embeddings.

The peers need `pip install setfit`. Each result is printed as a JSON line.
"""

import json
import random
import statistics
import tempfile
import time

from common import read
from data import command

import softprompt as sp

ROWS_PER_LABEL = 8
NUM_SPLITS = 5


def training_splits(folder, name):
    """The published split of 10 rows a label if there is one, and otherwise five random ones."""
    if name in ("banking77", "hwu64"):
        return [read(folder, name, "train_10")]
    rows = read(folder, name, "train")
    labels = sorted({row["label"] for row in rows})
    splits = []
    for seed in range(NUM_SPLITS):
        rng = random.Random(seed)
        split = []
        for label in labels:
            split += rng.sample([row for row in rows if row["label"] == label], ROWS_PER_LABEL)
        splits.append(split)
    return splits


def columns(rows):
    return [row["text"] for row in rows], [row["label"] for row in rows]


def train_softprompt(backbone, rows):
    model = sp.PromptModel.from_pretrained(backbone)
    labels = sorted({row["label"] for row in rows})
    task = sp.Task("{text}", {label: label.replace("_", " ") for label in labels})
    model.add_task("task", task, sp.PrefixTuning())
    sp.Trainer(model, "task", progress=False).fit(rows)
    return model.predict


def train_logistic(backbone, rows):
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(backbone)
    texts, labels = columns(rows)
    # The embeddings have unit length, for which the default penalty is far too strong.
    head = LogisticRegression(alpha=0.01, max_iter=1000).fit(encoder.encode(texts), labels)
    return lambda texts: head.predict(encoder.encode(texts))


def train_setfit(backbone, rows):
    import setfit
    from datasets import Dataset

    model = setfit.SetFitModel.from_pretrained(backbone)
    with tempfile.TemporaryDirectory() as scratch:
        # With 20 iterations, as in its paper. Its default is to train on every pair of rows.
        arguments = setfit.TrainingArguments(
            scratch, num_iterations=20, save_strategy="no", report_to="none"
        )
        setfit.Trainer(model, arguments, train_dataset=Dataset.from_list(rows)).train()
    return model.predict


METHODS = {"softprompt": train_softprompt, "logistic": train_logistic, "setfit": train_setfit}


def main(
    folder,
    sets="trec,sst5,banking77,hwu64",
    methods="softprompt,logistic,setfit",
    backbone="sentence-transformers/all-MiniLM-L6-v2",
    split="test",
):
    for name in sets.split(","):
        texts, references = columns(read(folder, name, split))
        for method in methods.split(","):
            accuracies = []
            seconds = []
            for rows in training_splits(folder, name):
                start = time.process_time()
                predict = METHODS[method](backbone, rows)
                seconds.append(time.process_time() - start)
                pairs = zip(predict(texts), references, strict=True)
                accuracies.append(100 * statistics.fmean(found == right for found, right in pairs))
            result = {
                "data": name,
                "method": method,
                "accuracy": round(statistics.fmean(accuracies), 1),
                "each_split": [round(accuracy, 1) for accuracy in accuracies],
                "core_seconds": round(statistics.fmean(seconds), 1),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    command(main)
