"""Time every command and recipe on some rows and on ten times as many.

The model is tiny and imports are left out, so that what shows is the library's own work.
"""

import argparse
import contextlib
import io
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas
from common import read, save_tiny_model, task_for

import softprompt as sp
from softprompt import recipes
from softprompt.cli import main as command

ON = "--model tiny --data rows.csv"
# name: (its usual number of rows, what is run)
COMMANDS = {
    "train": (3000, f"train {ON} --steps 20 --method prompt --length 8 --output p.safetensors"),
    "predict": (1000, "predict --prompt p.safetensors --data rows.csv"),
    "predict, Excel to CSV": (
        1000,
        "predict --prompt p.safetensors --data rows.xlsx --probabilities --output out.csv",
    ),
    "evaluate": (1000, "evaluate --prompt p.safetensors --data rows.csv"),
    "write": (3000, f"write {ON} --shots 4 --order --calibrate --output hard"),
    "compare": (100, f"compare {ON} --pool pool.csv --sets 2"),
    "search": (64, f"search {ON} --templates 0 --words 2 --steps 10 --output found"),
}


def of_prompts(model, task, count):
    """Work that grows with the number of prompts, or with their length."""
    names = [f"prompts/{seed}.safetensors" for seed in range(count)]
    for seed, name in enumerate(names):
        model.add_task("one", task, sp.PromptTuning(20, seed=seed), replace=True)
        model.save_task("one", name)
    model.add_task("long", task, sp.PromptTuning(10 * count), replace=True)
    model.save_task("long", "long.safetensors")
    rows = pandas.read_csv("pool.csv").to_dict("records")

    def vote():
        recipes.ensemble(model, f"votes {count}", names)
        model.predict(rows, f"votes {count}")

    return {
        "inspect": partial(run, f"inspect {' '.join(names)}"),
        "export": partial(run, "export long.safetensors --output peft"),
        "import": partial(run, "import peft --model tiny --template {text} --output back"),
        "most_similar": partial(recipes.most_similar, model, task, rows, "prompts"),
        "ensemble, on 100 rows": vote,
    }


def of_rows(model, task):
    """name: (its usual number of rows, a function of them)"""
    model.add_task("long", recipes.draw(task, "pool.csv", 8))
    model.add_task("echo", sp.Task("{text} So", generation={"max_new_tokens": 16}))
    model.add_task("chain", recipes.chain_of_thought(generation={"max_new_tokens": 16}))
    writer = sp.PromptModel.from_pretrained("google-t5/t5-small")
    fluency = recipes.fluency_scorer(model)

    def shown(rows, **how):
        model.add_task("shown", task.replace(demonstrations=rows, **how), replace=True)
        model.predict([row["text"] + " ." for row in rows], "shown")

    def mix(rows):
        recipes.mixture([recipes.Source("a", "a", [task], rows)], len(rows))

    def distil(rows):
        recipes.distil(model, "long", f"short {len(rows)}", rows, steps=20)

    def tune(rows):
        recipes.tune_backbone(model, "long", rows, steps=len(rows) // 16, batch_size=4)

    return {
        "nearest demonstrations": (100, partial(shown, nearest=4)),
        "drawn demonstrations": (32, partial(shown, draws=4)),
        "order_by_entropy": (24, partial(recipes.order_by_entropy, model, model.tasks["long"])),
        "reason": (20, lambda rows: recipes.reason(model, [r["text"] for r in rows], "chain", 5)),
        "rerank": (20, lambda rows: recipes.rerank(model, rows, "echo", [fluency])),
        "splits": (3000, partial(recipes.splits, task)),
        "search_label_words": (32, partial(recipes.search_label_words, model, task)),
        "generate_templates": (32, partial(recipes.generate_templates, task, generator=writer)),
        "mixture": (3000, mix),
        "distil": (500, distil),
        "tune_backbone": (64, tune),
    }


def run(line):
    if command(line.split()):
        raise SystemExit(f"`softprompt {line}` failed.")


def seconds(work):
    sink = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        began = time.process_time()
        work()
        return time.process_time() - began


def line(name, size, times):
    print(f"| {name} | {size} | {times[-2]:.2f} | {times[-1]:.2f} |", flush=True)


def main(data):
    rows = read(data, "banking77", "train") + read(data, "sst5", "train")
    rows = [
        {"text": f"{rows[n % len(rows)]['text']} {n}", "label": ("negative", "positive")[n % 2]}
        for n in range(30_100)
    ]
    pandas.DataFrame(rows[-100:]).to_csv("pool.csv", index=False)
    model = sp.PromptModel.from_pretrained(save_tiny_model(data, Path()))
    task = task_for("sst2", rows)
    print("| Work | Usual size | Seconds | At ten times the size |\n|---|--:|--:|--:|")
    for name, (size, words) in COMMANDS.items():
        times = []
        for count in (32, size, 10 * size):  # The first warms up.
            frame = pandas.DataFrame(rows[:count])
            frame.to_csv("rows.csv", index=False)
            if "xlsx" in words:
                frame.to_excel("rows.xlsx", index=False)
            times.append(seconds(partial(run, words)))
        line(name, f"{size:,} rows", times)
    for name, (size, work) in of_rows(model, task).items():
        times = [seconds(partial(work, rows[:n])) for n in (min(size - 1, 64), size, 10 * size)]
        line(name, f"{size:,} rows", times)
    few, many = (
        {name: seconds(work) for name, work in of_prompts(model, task, count).items()}
        for count in (5, 50)
    )
    for name in few:
        line(name, "50 tokens" if "port" in name else "5 prompts", [few[name], many[name]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    folder = parser.parse_args().data.resolve()
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(folder)
