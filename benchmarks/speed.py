"""Time softprompt and PEFT in turn, on the same rows, in fp32, with tokenising included."""

import argparse
import copy
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
from common import BACKBONES, Peer, read, task_for

import softprompt as sp

METHODS = {
    "prompt": (sp.PromptTuning, peft.PromptTuningConfig),
    "prefix": (sp.PrefixTuning, peft.PrefixTuningConfig),
}


def both(backbone, task, method, length):
    model = sp.PromptModel.from_pretrained(BACKBONES[backbone][0], "float32", "cpu")
    return model, Peer(backbone, task, partial(METHODS[method][1], num_virtual_tokens=length))


def training(backbone, task, method, length):
    """Forward, backward and an optimiser's step."""
    model, peer = both(backbone, task, method, length)
    model.add_task("task", task, METHODS[method][0](length))

    def stepper(module, loss):
        optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad])

        def step(rows):
            loss(rows).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return stepper(model, lambda rows: model(model.collate(rows)).loss), stepper(
        peer.model, peer.loss
    )


def answering(backbone, task, method, length, tasks, **options):
    """Rows take the tasks in turn. PEFT can't mix prompts, so it runs one batch per task."""
    model, peer = both(backbone, task, method, length)
    names = [f"task{number}" for number in range(tasks)]
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            model.add_task(
                name, task, METHODS[method][0](length, init=sp.init.vocabulary, seed=seed)
            )
            model.save_task(name, Path(folder) / name)
            model.load_task(Path(folder) / name, replace=True)
            peer.model.add_adapter(name, copy.copy(peer.config))

    def ours(rows):
        own = [names[index % tasks] for index in range(len(rows))]
        return model.predict(rows, own) if task.labels else model.generate(rows, own, **options)

    def theirs(rows):
        for index, name in enumerate(names):
            peer.model.set_adapter(name)
            own = rows[index::tasks]
            peer.classify(own) if task.labels else peer.generate(own, **options)

    return ours, theirs


# Both sides write exactly as many tokens, whatever their untrained prompts would say.
FIXED = {"min_new_tokens": 20, "max_new_tokens": 20}
mixed = partial(answering, tasks=16)
# name: (work, backbone, data, method, prompt length, rows)
CELLS = {
    "train-gpt2": (training, "gpt2", "sst2", "prompt", 20, 16),
    "train-gpt2-100": (training, "gpt2", "sst2", "prompt", 100, 16),
    "train-gpt2-e2e": (training, "gpt2", "e2e", "prompt", 20, 16),
    "train-gpt2-prefix": (training, "gpt2", "sst2", "prefix", 20, 16),
    "train-gpt2-one-row": (training, "gpt2", "sst2", "prompt", 20, 1),
    "train-smollm2": (training, "smollm2", "sst2", "prompt", 20, 16),
    "train-t5": (training, "flan-t5-small", "sst2", "prompt", 20, 16),
    "train-roberta": (training, "roberta-base", "sst2", "prompt", 20, 16),
    "classify-gpt2-mixed": (mixed, "gpt2", "sst2", "prompt", 20, 128),
    "classify-t5-mixed": (mixed, "flan-t5-small", "sst2", "prompt", 20, 128),
    "classify-t5-one-row": (partial(answering, tasks=1), "flan-t5-small", "sst2", "prompt", 20, 1),
    "generate-gpt2-mixed": (partial(mixed, **FIXED), "gpt2", "e2e", "prompt", 20, 64),
    "generate-gpt2-beams": (
        partial(answering, tasks=1, num_beams=4, **FIXED),
        "gpt2",
        "e2e",
        "prompt",
        20,
        16,
    ),
    "generate-gpt2-one-row": (partial(answering, tasks=1, **FIXED), "gpt2", "e2e", "prompt", 20, 1),
}


def measure(cell, folder, repeats):
    work, backbone, data, method, length, size = CELLS[cell]
    rows = read(folder, data, "train")
    sides = work(backbone, task_for(data, rows), method, length)
    draw, times = random.Random(0), ([], [])
    for _ in range(repeats + 1):
        batch = draw.sample(rows, size)
        for side, seconds in zip(sides, times, strict=True):
            began = time.perf_counter()
            side(batch)
            seconds.append(time.perf_counter() - began)
    ours, theirs = (seconds[1:] for seconds in times)  # The first round only warms up.
    gains = [b / a for a, b in zip(ours, theirs, strict=True)]
    milliseconds = (f"{1000 * statistics.median(seconds):,.0f}" for seconds in (theirs, ours))
    spread = f"{min(gains):.1f} to {max(gains):.1f}"
    return f"| {cell} | {' | '.join(milliseconds)} | {statistics.median(gains):.1f} | {spread} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder with sst2/ and e2e/")
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS), metavar="CELL")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    print("| Cell | PEFT, ms | softprompt, ms | Gain | Range |\n|---|--:|--:|--:|--:|")
    for cell in arguments.cells:
        print(measure(cell, arguments.data, arguments.repeats), flush=True)
