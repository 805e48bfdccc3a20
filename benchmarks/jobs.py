"""Train everyday classifiers on a sentence encoder with the defaults, and time them.

python benchmarks/jobs.py DATA_FOLDER [JOB ...] [--split validation]

Each job prints its score, that of a hard prompt, and the core-seconds that
`fit` took. The folder holds NAME/SPLIT.jsonl files, as for the other benchmarks.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

from common import read

import softprompt as sp

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


class Job(NamedTuple):
    data: str
    train_split: str
    target: str = "label"
    multi_label: bool = False


JOBS = {
    "nlupp_intents": Job("nlupp_banking", "train", "intents", multi_label=True),
    "banking77": Job("banking77", "train"),
    "banking77_10": Job("banking77", "train_10"),
    "hwu64_10": Job("hwu64", "train_10"),
}


def make_task(job, rows):
    labels = set()
    for row in rows:
        labels.update(row[job.target] if job.multi_label else [row[job.target]])
    return sp.Task("{text}", labels, job.target, multi_label=job.multi_label)


def run(model, folder, name, split):
    job = JOBS[name]
    train = read(folder, job.data, job.train_split)
    held_out = read(folder, job.data, split)
    task = make_task(job, train)
    model.add_task("words", task, replace=True)
    model.add_task("learned", task, sp.PrefixTuning(), replace=True)

    started = time.process_time()
    history = sp.Trainer(model, "learned", progress=False).fit(train)
    seconds = time.process_time() - started

    metric, score = next(iter(model.evaluate(held_out, "learned").items()))
    untrained = model.evaluate(held_out, "words")[metric]
    print(
        f"{name}: {metric} {score:.3f} on {split} ({untrained:.3f} from the labels' words alone), "
        f"{len(history.steps)} steps in {seconds:.0f} core-seconds"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"among {', '.join(JOBS)}")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    model = sp.PromptModel.from_pretrained(BACKBONE, device="cpu")
    for name in arguments.jobs or JOBS:
        run(model, arguments.folder, name, arguments.split)


if __name__ == "__main__":
    main()
