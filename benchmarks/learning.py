"""Score the default settings on held-out data, beside PEFT, and draw accuracy against seconds.

Each finished run is appended to the results file and never repeated, so the table can be
filled over several sittings, or by several processes that take different cells.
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
from common import load, read, task_for
from matplotlib.figure import Figure
from peer import Peer

import softprompt as sp

OURS = {
    "prefix": sp.PrefixTuning,
    "prompt": sp.PromptTuning,
    "p-tuning": sp.PTuning,
    "read-once": partial(sp.PrefixTuning, read_once=True),
}
_LORA = partial(peft.LoraConfig, r=8, lora_alpha=16)
_PREFIX = partial(peft.PrefixTuningConfig, num_virtual_tokens=32)
# method: {setting: (configuration, learning rate)}. Validation accuracy picks among the settings.
PEERS = {
    "peft-lora": {"rate 0.002": (_LORA, 2e-3), "rate 0.0007": (_LORA, 7e-4)},
    "peft-prefix": {
        "rate 0.03": (_PREFIX, 3e-2),
        "MLP, rate 0.001": (
            partial(_PREFIX, prefix_projection=True, encoder_hidden_size=256),
            1e-3,
        ),
    },
}
START = "Say whether the question asks for a description, entity, human, location or number. " * 2
LENGTH_PENALTIES = (0.4, 0.7, 1.0)
# On one thread, the processor's time is a clock that other programs don't disturb.
clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


class Cell(NamedTuple):
    data: str
    backbone: str
    method: str
    steps: int = 0
    minutes: int = 0
    dtype: str = "float32"

    def __str__(self):
        budget = f"{self.steps}steps" if self.steps else f"{self.minutes}min"
        return f"{self.data}/{self.backbone}/{self.method}/{budget}/{self.dtype}"


THREE = ("roberta-base", "gpt2", "flan-t5-small")
DTYPES = ("float32", "int8")
CELLS = [
    *(Cell("trec", name, "prefix", 100, dtype=dtype) for name in THREE for dtype in DTYPES),
    *(Cell("trec", name, method, 150) for name in THREE for method in PEERS),
    *(Cell("trec", name, method, minutes=3) for name in THREE for method in ("prompt", "p-tuning")),
    *(
        Cell(data, "roberta-base", method, minutes=3)
        for data in ("trec", "sst2", "banking77")
        for method in ("prefix", "read-once")
    ),
    Cell("sst2", "roberta-base", "prefix", minutes=5),
    *(Cell("banking77", "roberta-base", "prefix", minutes=minutes) for minutes in (5, 10, 15)),
    Cell("e2e", "gpt2", "prefix", minutes=30),
]


def ours(cell, parts, task, splits, seed):
    """No validation data: the last step is scored."""
    model = sp.PromptModel(*parts)

    def fit(steps):
        model.add_task("task", task, OURS[cell.method](seed=seed), replace=True)
        began = clock()
        sp.Trainer(model, "task", steps, seed=seed, progress=False).fit(splits["train"])
        return clock() - began

    steps = cell.steps
    if not steps:
        fit(1)  # The first run also prepacks the weights.
        setup_seconds = fit(2)
        step_seconds = (fit(18) - setup_seconds) / 16
        steps = int((0.95 * 60 * cell.minutes - setup_seconds) / step_seconds)
    result = {"steps": steps, "seconds": fit(steps)}
    if task.labels:
        return result | {"score": 100 * model.evaluate(splits["test"])["accuracy"]}
    return result | beam_search_bleu(model, splits)


def beam_search_bleu(model, splits):
    """The test score, with the length penalty that is best on some validation rows."""

    def bleu(rows, penalty):
        return model.evaluate(rows, metrics="bleu", num_beams=5, length_penalty=penalty)["bleu"]

    rows = random.Random(0).sample(splits["validation"], 120)
    scores = {penalty: bleu(rows, penalty) for penalty in LENGTH_PENALTIES}
    best = max(scores, key=scores.get)
    return {"length_penalties": scores, "score": bleu(splits["test"], best)}


def theirs(cell, parts, task, splits, seed, setting):
    torch.manual_seed(seed)
    configure, rate = PEERS[cell.method][setting]
    peer = Peer(*parts, task, configure)
    peer.best = True
    if configure is _PREFIX and peer.kind == "CAUSAL_LM":  # PEFT can do this only for a decoder.
        peft.initialize_kv_prefix_from_text(
            peer.model, parts[1], text=START, use_chat_template=False
        )
    parameters = [p for p in peer.model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, cell.steps)
    rows = random.Random(seed).sample(splits["train"], 16 * cell.steps)
    began = clock()
    for start in range(0, len(rows), 16):
        peer.backward(*peer.encode(rows[start : start + 16]))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    result = {"steps": cell.steps, "seconds": clock() - began}
    for name, held_out in (("validation", splits["validation"]), ("score", splits["test"])):
        pairs = zip(peer.classify(held_out), held_out, strict=True)
        result[name] = 100 * statistics.fmean(answer == row["label"] for answer, row in pairs)
    return result


def run(cell, folder, seed, setting):
    # SST-2 is reported on its validation split, as in GLUE.
    names = {"train": "train", "validation": "validation"}
    names["test"] = "validation" if cell.data == "sst2" else "test"
    splits = {role: read(folder, cell.data, name) for role, name in names.items()}
    parts = load.__wrapped__(cell.backbone, folder, cell.dtype)  # Uncached, as LoRA changes it.
    work = ours if cell.method in OURS else partial(theirs, setting=setting)
    return work(cell, parts, task_for(cell.data, splits["train"]), splits, seed)


def results_of(cell, path):
    """A cell's runs; for PEFT, those of the setting that was best on validation with seed 0."""
    runs = [r for r in map(json.loads, path.read_text().splitlines()) if r["cell"] == str(cell)]
    best = max(
        (r for r in runs if not r["seed"]), key=lambda r: r.get("validation", 0), default=None
    )
    return runs, best and best["setting"]


def report(path):
    print("| Run | Steps | Seconds | Score | Each seed |\n|---|--:|--:|--:|---|")
    curves = {}
    for cell in CELLS:
        results, setting = results_of(cell, path)
        if runs := [result for result in results if result["setting"] == setting]:
            steps, seconds, score = (
                statistics.fmean(r[k] for r in runs) for k in ("steps", "seconds", "score")
            )
            each = ", ".join(f"{result['score']:.1f}" for result in runs)
            name = f"{cell} ({setting})" if setting else cell
            print(f"| {name} | {steps:.0f} | {seconds:.0f} | {score:.1f} | {each} |")
            if cell.data == "trec":
                curves.setdefault((cell.backbone, cell.method), []).append((seconds, score))
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = dict(zip(THREE, figure.subplots(1, 3, sharey=True), strict=True))
    for (backbone, method), points in curves.items():
        style = f"{'o-' if method in OURS else 's'}C{[*OURS, *PEERS].index(method)}"
        panels[backbone].plot(*zip(*points, strict=True), style, label=method)
    for backbone, axes in panels.items():
        axes.set(title=backbone, xlabel="seconds of training", xlim=(0, None))
    figure.axes[0].set_ylabel("TREC test accuracy")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path.with_suffix(".png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--cells", nargs="*", default=["*"], help="patterns, such as 'trec/gpt2/*'")
    parser.add_argument("--seeds", type=int, default=3, help="E2E always takes one")
    parser.add_argument("--results", type=Path, default=Path("build/learning.jsonl"))
    arguments = parser.parse_args()
    path = arguments.results
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    cells = [c for c in CELLS if any(fnmatch.fnmatch(str(c), p) for p in arguments.cells)]
    for seed in range(arguments.seeds):
        for cell in (cell for cell in cells if not (seed and cell.data == "e2e")):
            done, best = results_of(cell, path)
            for setting in [best] if seed else PEERS.get(cell.method, [None]):
                if not any((r["seed"], r["setting"]) == (seed, setting) for r in done):
                    result = {"cell": str(cell), "seed": seed, "setting": setting}
                    result |= run(cell, arguments.data, seed, setting)
                    with path.open("a") as file:
                        print(json.dumps(result), file=file)
    report(path)


if __name__ == "__main__":
    main()
