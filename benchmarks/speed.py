"""Time softprompt and PEFT in turn, on the same rows and weights, with tokenising included."""

import argparse
import copy
import fnmatch
import json
import random
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import gauges
import peft
import torch
from common import load, read, task_for
from matplotlib.figure import Figure
from peer import Peer

import softprompt as sp
from softprompt.engine.cpu import linear as products

METHODS = {
    "prompt": (sp.PromptTuning, peft.PromptTuningConfig),
    "p-tuning": (sp.PTuning, partial(peft.PromptEncoderConfig, encoder_hidden_size=256)),
    "prefix": (sp.PrefixTuning, peft.PrefixTuningConfig),
    # On an encoder-decoder, this is all that PEFT's prefix is.
    "decoder prefix": (partial(sp.PrefixTuning, decoder_only=True), peft.PrefixTuningConfig),
}
# Both sides write exactly as many tokens, whatever their untrained prompts would say.
FIXED = {"min_new_tokens": 20, "max_new_tokens": 20}


class Cell(NamedTuple):
    work: str
    backbone: str
    data: str = "sst2"
    method: str = "prompt"
    length: int = 20
    rows: int = 16
    tasks: int = 1
    beams: int = 1
    dtype: str = "float32"

    def __str__(self):
        """Only what differs from the defaults."""
        units = {"length": " tokens", "rows": " rows", "tasks": " tasks", "beams": " beams"}
        own = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k)}
        text = ", ".join(f"{value}{units.get(name, '')}" for name, value in own.items())
        return text.replace(" 1 rows", " 1 row")


train, classify = partial(Cell, "train"), partial(Cell, "classify")
generate = partial(Cell, "generate", data="e2e")
T5, ROBERTA = "flan-t5-small", "roberta-base"
HEADLINE = [
    train("gpt2"),
    train("gpt2", length=100),
    train("gpt2", "e2e"),
    train("gpt2", method="prefix"),
    classify("gpt2", rows=128, tasks=16),
    classify("gpt2", rows=128, tasks=16, length=100),
    classify("gpt2", "banking77", rows=1),
    generate("gpt2", rows=64, tasks=16),
    generate("gpt2"),
    generate("gpt2", beams=4),
    train("smollm2"),
    train("smollm2", method="prefix"),
    train(T5),
    train(T5, method="prefix"),
    train(T5, method="decoder prefix"),
    classify(T5, rows=128, tasks=16),
    train(ROBERTA),
    train(ROBERTA, method="prefix"),
    classify(ROBERTA, rows=128, tasks=16),
    train("gpt2", dtype="bfloat16"),
    train(T5, dtype="bfloat16"),
]
AROUND = [
    train("gpt2", method="p-tuning", length=10, rows=4),
    train("gpt2", rows=1),
    train("gpt2", method="prefix", rows=1),
    train("gpt2", "rte", rows=4),
    classify("gpt2", rows=1),
    generate("gpt2", rows=1),
    train(T5, rows=1),
    train(T5, method="prefix", rows=1),
    train(T5, method="decoder prefix", rows=1),
    train(T5, method="p-tuning", length=10, rows=64),
    train(T5, "rte", length=100, rows=4),
    classify(T5, rows=1),
    generate(T5, rows=1),
    generate(T5, method="prefix"),
    train(ROBERTA, "rte", method="prefix", length=10, rows=4),
    classify(ROBERTA, rows=1),
    train(T5, rows=1, dtype="bfloat16"),
    train("flan-t5-base", rows=8),
    train("bart-base", rows=8),
    train("bart-base", "e2e", method="prefix", length=10, rows=4),
    train("bart-base", "e2e", method="decoder prefix", length=10, rows=4),
]
QUICK = [
    train("gpt2"),
    generate("gpt2"),
    train(T5),
    classify(T5, rows=128, tasks=16),
    train(ROBERTA),
]
_EVERY = (
    train,
    partial(train, method="prefix"),
    partial(classify, rows=128, tasks=16),
    partial(generate, rows=64, tasks=16),
    generate,
)
GPU = [
    cell(f"{shape}-shape", dtype="bfloat16")
    for shapes, cells in (
        (("gpt2", "llama-1b", "llama-8b"), (*_EVERY, partial(train, length=100))),
        (("t5-small", "t5-xl"), _EVERY),
        (("roberta-large",), _EVERY[:3]),
        (
            ("gpt2",),
            (partial(train, rows=256), partial(classify, rows=1), partial(generate, rows=1)),
        ),
    )
    for shape in shapes
    for cell in cells
]
GRIDS = {"full": HEADLINE + AROUND, "quick": QUICK, "gpu": GPU}


def training(cell, model, peer):
    """Forward, backward and a step of AdamW."""

    def stepper(module, backward):
        optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad])

        def step(rows):
            backward(rows)
            optimizer.step()
            optimizer.zero_grad()

        return step

    ours = stepper(model, lambda rows: model(model.collate(rows)).loss.backward())
    return ours, stepper(peer.model, peer.backward)


def inference(cell, model, peer):
    """Rows take the tasks in turn. PEFT can't mix prompts, so it runs one batch per task."""
    names, options = list(model.requires_grad_(False).tasks), {**FIXED, "num_beams": cell.beams}
    for name in names:
        peer.model.add_adapter(name, copy.copy(peer.config))
    peer.model.to(peer.device)

    def ours(rows):
        model.predict(rows, [names[index % len(names)] for index in range(len(rows))], **options)

    def theirs(rows):
        for index, name in enumerate(names[: len(rows)]):
            peer.model.set_adapter(name)
            own = rows[index :: len(names)]
            peer.classify(own) if peer.task.labels else peer.generate(own, **options)

    return ours, theirs


def contenders(cell, task, arguments):
    parts = load(cell.backbone, arguments.data, cell.dtype, arguments.device)
    encoder, config = METHODS[cell.method]
    model = sp.PromptModel(*parts)
    for seed in range(cell.tasks):
        model.add_task(
            f"task{seed}", task, encoder(cell.length, init=sp.init.vocabulary, seed=seed)
        )
    peer = Peer(*parts, task, partial(config, num_virtual_tokens=cell.length))
    ours, theirs = (training if cell.work == "train" else inference)(cell, model, peer)
    eager = peer.model.forward
    compiled = torch.compile(eager, dynamic=True) if arguments.compile else eager

    def their_best(rows):
        with patch.object(peer, "best", True), patch.object(peer.model, "forward", compiled):
            theirs(rows)

    def stock(rows):
        with patch.object(products, "choose", lambda *_: torch.nn.functional.linear):
            ours(rows)

    sides = {"ours": ours, "stock": stock, "peft": theirs, "best": their_best}
    if cell.work == "generate":
        del sides["best"]  # It would be the same.
    return sides


def measure(cell, arguments, rate):
    rows, device = read(arguments.data, cell.data, "train"), torch.device(arguments.device)
    sides, draw = contenders(cell, task_for(cell.data, rows), arguments), random.Random(0)
    if device.type == "cpu" and products.emulated(getattr(torch, cell.dtype)) and cell.rows > 1:
        return None  # PEFT would take many minutes a step, which would prove nothing.
    result = {"cell": str(cell), "headline": cell not in AROUND}
    # Warming up also fills softprompt's cache of each task's opening.
    warm = draw.sample(rows, cell.tasks)
    for name, side in list(sides.items()) * (3 if arguments.compile else 1):
        side(warm if name == "ours" else warm[:1])
    # On a GPU each side prepares something for each new shape, so each first meets some batches.
    for side in sides.values() if device.type == "cuda" else ():
        until = time.perf_counter() + arguments.seconds / 4
        while time.perf_counter() < until:
            side(draw.sample(rows, cell.rows))
    times, began = {name: [] for name in sides}, time.perf_counter()
    while len(times["ours"]) < 2 or time.perf_counter() - began < arguments.seconds:
        batch = draw.sample(rows, cell.rows)
        for name, side in sides.items():
            times[name].append(gauges.seconds(partial(side, batch), device))
    if cell.work == "train":
        for name in ("ours", "peft", "best"):
            result[f"{name}_bytes"] = gauges.peak_bytes(partial(sides[name], batch), device)
        needed = gauges.operations(partial(sides["stock"], batch))
        result["share"] = needed / times["ours"][-1] / rate
    return with_best(result | times)


def with_best(result):
    """Where grouping rows only slows PEFT down, its best is not to."""
    ways = [result[name] for name in ("peft", "best") if name in result]
    return result | {"best": min(ways, key=statistics.median)}


def ratios(result, slower, faster="ours"):
    return [a / b for a, b in zip(result[slower], result[faster], strict=True)]


def gain(result, slower):
    return statistics.median(ratios(result, slower))


HEADER = (
    "| Work | PEFT, ms | Its best, ms | Ours, ms | Gain (range) | Over its best "
    "| From the matrix routine | PEFT, MB | Its best, MB | Ours, MB | Rate |\n"
    f"|---{'|--:' * 10}|"
)


def line(result):
    gains = ratios(result, "peft")
    cells = [f"{1000 * statistics.median(result[name]):,.0f}" for name in ("peft", "best", "ours")]
    cells.append(f"**{gain(result, 'peft'):.1f}** ({min(gains):.1f} to {max(gains):.1f})")
    cells += [f"{gain(result, 'best'):.1f}", f"{gain(result, 'stock'):.2f}"]
    if "share" in result:
        cells += [f"{result[f'{name}_bytes'] / 1e6:,.0f}" for name in ("peft", "best", "ours")]
        cells.append(f"{result['share']:.0%}")
    return f"| {result['cell']} | {' | '.join(cells + [''] * (10 - len(cells)))} |"


def draw_chart(results, path):
    figure = Figure(figsize=(8, 1.3 + 0.27 * len(results)), layout="constrained")
    axes, places = figure.subplots(), torch.arange(len(results))
    for shift, side, label, colour in (
        (-0.2, "peft", "PEFT as its docs use it", "#1f5fa8"),
        (0.2, "best", "PEFT at its best", "#a9c6e8"),
    ):
        gains = [gain(result, side) for result in results]
        bars = axes.barh(places + shift, gains, 0.4, color=colour, label=f"against {label}")
        axes.bar_label(bars, fmt="%.1f", padding=2, size=7)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(places, [result["cell"] for result in results], size=8)
    axes.set(xlabel="times as fast", ylim=(len(results) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--grid", choices=GRIDS, default="full", help="default: full")
    parser.add_argument(
        "--cells", nargs="+", default=["*"], help="patterns, such as 'train, gpt2*'"
    )
    parser.add_argument("--seconds", type=float, default=4, help="per cell, in two rounds or more")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--compile", action="store_true", help="compile PEFT at its best")
    parser.add_argument(
        "--output", type=Path, default=Path("build/speed.json"), help="the chart goes beside it"
    )
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    device, grid = torch.device(arguments.device), GRIDS[arguments.grid]
    cells = [c for c in grid if any(fnmatch.fnmatch(str(c), p) for p in arguments.cells)]
    if not cells:
        parser.error("no cell matches. They are:\n" + "\n".join(map(str, grid)))
    if not getattr(torch, device.type).is_available():
        parser.error(f"there is no {device.type} device here")
    for cell in cells:
        if not (path := Path(arguments.data, cell.data, "train.jsonl")).is_file():
            parser.error(f"there is no {path}. docs/benchmarks.md describes the data.")
    rate = gauges.best_rate(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    print(f"Large matrix products run at {rate / 1e9:,.0f} GFLOP/s here.\n\n{HEADER}")
    results = []
    for cell in cells:
        if result := measure(cell, arguments, rate):
            results.append(result)
            arguments.output.write_text(json.dumps(results))
        print(line(result) if result else f"| {cell} | not run: no bf16 here |", flush=True)
    if headline := [result for result in results if result["headline"]]:
        means = [statistics.geometric_mean(gain(r, s) for r in headline) for s in ("peft", "best")]
        print(
            "\nGeometric mean of the headline gains: {:.1f}; over its best, {:.1f}.".format(*means)
        )
        draw_chart(headline, arguments.output.with_suffix(".png"))
        print(f"The chart of those is {arguments.output.with_suffix('.png')}.")


if __name__ == "__main__":
    main()
