"""Time softprompt against itself: many tasks, large batches, and commands from start to exit."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import gauges
import psutil
import torch
from common import load, read, save_tiny_model, task_for

import softprompt as sp

CPU = torch.device("cpu")


def many_tasks(data, rows, scratch):
    model, task = sp.PromptModel(*load("gpt2", data)), task_for("sst2", rows)
    names = [f"task{seed}" for seed in range(1000)]
    for seed, name in enumerate(names):
        model.add_task(name, task, sp.PromptTuning(20, init=sp.init.vocabulary, seed=seed))
    model.requires_grad_(False).predict(["a"] * len(names), names)  # Each caches its opening.
    draw, shares = random.Random(0), []
    for _ in range(3):
        batch = draw.sample(rows, 128)
        one, mixed = (
            gauges.seconds(partial(model.predict, batch, tasks), CPU)
            for tasks in (names[0], draw.choices(names, k=len(batch)))
        )
        shares.append(one / mixed)
    print(f"1,000 tasks at random: {statistics.median(shares):.0%} of one task's throughput.\n")


def large_batches(data, rows, scratch):
    model = sp.PromptModel.from_pretrained(save_tiny_model(data, scratch), device="cpu")
    model.add_task("task", task_for("sst2", rows), sp.PromptTuning(20))

    def step(batch):
        model(model.collate(batch)).loss.backward()

    print("| Rows in one training pass | ms per row | KB per row |\n|--:|--:|--:|")
    for count in (64, 512, 4096):
        work = partial(step, rows[:count])
        size, seconds = gauges.peak_bytes(work, CPU), gauges.seconds(work, CPU)
        print(f"| {count:,} | {1000 * seconds / count:.2f} | {size / 1000 / count:.0f} |")
    print()


def commands(data, rows, scratch):
    model, file, prompt = save_tiny_model(data, scratch), scratch / "rows.jsonl", scratch / "prompt"
    print("| Command | Rows | Seconds | Peak MB |\n|---|--:|--:|--:|")
    for count in (10, 100_000):
        numbered = enumerate(islice(cycle(rows), count))  # So that no two rows are alike.
        lines = (json.dumps({**row, "text": f"{n} {row['text']}"}) for n, row in numbered)
        file.write_text("\n".join(lines))
        for line in (
            ["train", "--model", model, "--steps", "100", "--output", prompt],
            ["predict", "--prompt", prompt],
            ["evaluate", "--prompt", prompt],
        ):
            seconds, peak = watch([sys.executable, "-m", "softprompt", *line, "--data", file])
            print(f"| {line[0]} | {count:,} | {seconds:.1f} | {peak / 1e6:,.0f} |", flush=True)


def watch(command):
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - began, peak


if __name__ == "__main__":
    parts = {"tasks": many_tasks, "batches": large_batches, "commands": commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            parts[part](arguments.data, read(arguments.data, "sst2", "train"), Path(scratch))
