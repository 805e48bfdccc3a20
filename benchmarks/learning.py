"""Score the default settings on held-out data, beside PEFT, and draw accuracy against seconds.

Each finished run is appended to the results file and never repeated, so the table can be
filled over several sittings.
"""

import argparse
import fnmatch
import json
import random
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from common import BACKBONES, Peer, read, task_for
from matplotlib.figure import Figure

import softprompt as sp

OURS = {"prefix": sp.PrefixTuning, "prompt": sp.PromptTuning, "p-tuning": sp.PTuning}
# method: (configuration, learning rate)
PEERS = {
    "peft-lora": (partial(peft.LoraConfig, r=8, lora_alpha=16), 2e-3),
    "peft-prefix": (partial(peft.PrefixTuningConfig, num_virtual_tokens=10), 3e-2),
}


class Cell(NamedTuple):
    data: str
    backbone: str
    method: str
    steps: int = 0
    minutes: int = 0

    def __str__(self):
        budget = f"{self.steps}steps" if self.steps else f"{self.minutes}min"
        return f"{self.data}/{self.backbone}/{self.method}/{budget}"


THREE = ("roberta-base", "gpt2", "flan-t5-small")
CELLS = [
    *(Cell("trec", name, "prefix", steps) for name in THREE for steps in (50, 150)),
    *(Cell("trec", name, method, 150) for name in THREE for method in PEERS),
    *(Cell("trec", name, method, minutes=5) for name in THREE for method in ("prompt", "p-tuning")),
    Cell("sst2", "roberta-base", "prefix", minutes=5),
    Cell("banking77", "roberta-base", "prefix", minutes=15),
    Cell("e2e", "gpt2", "prefix", minutes=30),
]


def ours(cell, task, train, test, seed):
    """No validation data: the last step is scored."""
    model = sp.PromptModel.from_pretrained(BACKBONES[cell.backbone][0], "float32")

    def fit(steps):
        model.add_task("task", task, OURS[cell.method](seed=seed), replace=True)
        return sp.Trainer(model, "task", steps, seed=seed, progress=False).fit(train)

    steps = cell.steps
    if not steps:
        ends = [record["seconds"] for record in fit(12).steps]
        steps = int(0.95 * 60 * cell.minutes * 10 / (ends[-1] - ends[1]))
    began = time.perf_counter()
    fit(steps)
    seconds = time.perf_counter() - began
    if task.labels:
        return steps, seconds, 100 * model.evaluate(test, metrics="accuracy")["accuracy"]
    task.generation["num_beams"] = 5
    return steps, seconds, model.evaluate(test, metrics="bleu")["bleu"]


def theirs(cell, task, train, test, seed):
    torch.manual_seed(seed)
    configure, rate = PEERS[cell.method]
    peer = Peer(cell.backbone, task, configure)
    parameters = [p for p in peer.model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, cell.steps)
    rows = random.Random(seed).sample(train, 16 * cell.steps)
    began = time.perf_counter()
    for start in range(0, len(rows), 16):
        peer.loss(rows[start : start + 16]).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began
    answers = [
        a for start in range(0, len(test), 32) for a in peer.classify(test[start : start + 32])
    ]
    right = [answer == row["label"] for answer, row in zip(answers, test, strict=True)]
    return cell.steps, seconds, 100 * statistics.fmean(right)


def run(cell, folder, seed):
    train = read(folder, cell.data, "train")
    # SST-2 is reported on its validation split, as in GLUE.
    test = read(folder, cell.data, "validation" if cell.data == "sst2" else "test")
    work = ours if cell.method in OURS else theirs
    steps, seconds, score = work(cell, task_for(cell.data, train), train, test, seed)
    return {"cell": str(cell), "seed": seed, "steps": steps, "seconds": seconds, "score": score}


def report(results, chart):
    print("| Run | Steps | Seconds | Score | Each seed |\n|---|--:|--:|--:|---|")
    curves = {}
    for cell in CELLS:
        if own := [result for result in results if result["cell"] == str(cell)]:
            steps, seconds, score = (
                statistics.fmean(r[k] for r in own) for k in ("steps", "seconds", "score")
            )
            each = ", ".join(f"{result['score']:.1f}" for result in own)
            print(f"| {cell} | {steps:.0f} | {seconds:.0f} | {score:.1f} | {each} |")
            if cell.data == "trec":
                curves.setdefault((cell.backbone, cell.method), []).append((seconds, score))
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = dict(zip(THREE, figure.subplots(1, 3, sharey=True), strict=True))
    for (backbone, method), points in curves.items():
        style = f"{'o-' if method in OURS else 's'}C{[*OURS, *PEERS].index(method)}"
        panels[backbone].plot(*zip(*points, strict=True), style, label=method)
    for backbone, axes in panels.items():
        axes.set(title=backbone, xlabel="seconds of training", xlim=(0, None))
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("TREC test accuracy")
    figure.savefig(chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", required=True, help="a folder with trec/, sst2/, banking77/, e2e/"
    )
    parser.add_argument("--cells", nargs="+", default=["*"], help="patterns, such as 'trec/gpt2/*'")
    parser.add_argument("--seeds", type=int, default=3, help="E2E always takes one")
    parser.add_argument("--results", type=Path, default=Path("build/learning.jsonl"))
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    for seed in range(arguments.seeds):
        for cell in CELLS:
            wanted = any(fnmatch.fnmatch(str(cell), pattern) for pattern in arguments.cells)
            done = any((r["cell"], r["seed"]) == (str(cell), seed) for r in results)
            if wanted and not done and not (seed and cell.data == "e2e"):
                results.append(run(cell, arguments.data, seed))
                with arguments.results.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    report(results, arguments.results.with_suffix(".png"))
