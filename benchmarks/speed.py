"""Time softprompt and PEFT in turn, on the same rows and weights.

Each contender is a function from a list of batches to the mean seconds that it took for one.
"""

import argparse
import copy
import fnmatch
import json
import random
import statistics
import time
import traceback
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import gauges
import peft
import torch
from common import load, read, task_for
from grids import GRIDS, OTHER_SHAPES
from peer import Peer

import softprompt as sp

METHODS = {
    "prompt": (sp.PromptTuning, peft.PromptTuningConfig),
    "p-tuning": (sp.PTuning, partial(peft.PromptEncoderConfig, encoder_hidden_size=256)),
    "prefix": (sp.PrefixTuning, peft.PrefixTuningConfig),
    # On an encoder-decoder, this is all that PEFT's prefix is.
    "decoder prefix": (partial(sp.PrefixTuning, decoder_only=True), peft.PrefixTuningConfig),
}
# Both sides write exactly as many tokens, whatever their untrained prompts would say.
FIXED = {"min_new_tokens": 20, "max_new_tokens": 20}


def our_training(model, batches):
    """Steps of `sp.Trainer` with its defaults, by the clock of its history."""
    rows = list(chain.from_iterable(batches))
    trainer = sp.Trainer(model, "task0", len(batches), len(batches[0]), progress=False)
    return trainer.fit(rows).steps[-1]["seconds"] / len(batches)


def peft_training(peer, optimizer, batches):
    """Forward, backward and a step of AdamW. As in ours, the rows are tokenised beforehand."""

    def step(encoded):
        peer.backward(*encoded)
        optimizer.step()
        optimizer.zero_grad()

    return mean_seconds(step, [peer.encode(rows) for rows in batches], peer.device)


def our_inference(model, options, batches):
    """Rows take the tasks in turn."""
    names = list(model.tasks)

    def predict(rows):
        model.predict(rows, [names[index % len(names)] for index in range(len(rows))], **options)

    return mean_seconds(predict, batches, model.backbone.device)


def peft_inference(peer, names, options, batches):
    """PEFT can't mix prompts, so it runs one batch for each task."""

    def predict(rows):
        for index, name in enumerate(names[: len(rows)]):
            peer.model.set_adapter(name)
            task_rows = rows[index :: len(names)]
            if peer.task.labels:
                peer.classify(task_rows)
            else:
                peer.generate(task_rows, **options)

    return mean_seconds(predict, batches, peer.device)


def mean_seconds(work, batches, device):
    def run_all():
        for batch in batches:
            work(batch)

    return gauges.seconds(run_all, device) / len(batches)


def cpu_kernels():
    """Imported late, so that `--ours-only` can time any version."""
    from softprompt.engine.cpu import linear

    return linear


@contextmanager
def stock_matrix_routine():
    with patch.object(cpu_kernels(), "choose_matmul", lambda *_: torch.nn.functional.linear):
        yield


@contextmanager
def without_drafts():
    """An untrained prompt repeats itself, which suits drafts far better than most real text."""
    if find_spec("softprompt.engine.drafts") is None:  # A version that has none.
        yield
        return
    with patch("softprompt.engine.drafts.propose", lambda *_: []):
        yield


def build_contenders(cell, task, arguments):
    """Return our model, and each contender by its name."""
    backbone, tokenizer = load(cell.backbone, arguments.data, cell.dtype, arguments.device)
    method, peft_config = METHODS[cell.method]
    model = sp.PromptModel(backbone, tokenizer)
    for seed in range(cell.tasks):
        model.add_task(f"task{seed}", task, method(cell.length, init=sp.init.vocabulary, seed=seed))
    options = {**FIXED, "num_beams": cell.beams}
    if cell.work == "train":
        ours = partial(our_training, model)
    else:
        model.requires_grad_(False)
        ours = partial(our_inference, model, options)
    if cell.work == "generate" and cell.decoding == "no drafts":
        ours = without_drafts()(ours)
    if arguments.ours_only:
        return model, {"ours": ours}

    if cell.dtype == "int8":  # Those layers are ours, so PEFT stays in fp32.
        backbone, tokenizer = load(cell.backbone, arguments.data, "float32", arguments.device)
    peer = Peer(backbone, tokenizer, task, partial(peft_config, num_virtual_tokens=cell.length))
    if cell.work == "train":
        parameters = [p for p in peer.model.parameters() if p.requires_grad]
        theirs = partial(peft_training, peer, torch.optim.AdamW(parameters))
    else:
        for name in model.tasks:
            peer.model.add_adapter(name, copy.copy(peer.config))
        peer.model.to(peer.device)
        theirs = partial(peft_inference, peer, list(model.tasks), options)
    best_forward = peer.model.forward
    if arguments.compile:
        best_forward = torch.compile(best_forward, dynamic=True)

    def their_best(batches):
        with patch.object(peer, "best", True), patch.object(peer.model, "forward", best_forward):
            return theirs(batches)

    contenders = {"ours": ours, "stock": stock_matrix_routine()(ours), "peft": theirs}
    if cell.work != "generate":  # There it would be the same.
        contenders["best"] = their_best
    return model, contenders


def measure(cell, arguments, peak_rate):
    """Return each contender's times and, for a training cell, its memory."""
    device = torch.device(arguments.device)
    rows = read(arguments.data, cell.data, "train")
    model, contenders = build_contenders(cell, task_for(cell.data, rows), arguments)
    rng = random.Random(0)
    # A GPU's step is so short that starting a run would be much of a single one.
    batches_per_round = 8 if cell.work == "train" and device.type != "cpu" else 1

    def draw_batches():
        return [rng.sample(rows, cell.rows) for _ in range(batches_per_round)]

    # Warming up also fills softprompt's cache of each task's leading tokens.
    warm_up_rows = rng.sample(rows, cell.tasks)
    for name, contender in contenders.items():
        for _ in range(3 if arguments.compile else 1):
            contender([warm_up_rows if name == "ours" else warm_up_rows[:1]])
        # On a GPU each side prepares something for each new shape, so it first meets some.
        until = time.perf_counter() + arguments.seconds / 4
        while device.type != "cpu" and time.perf_counter() < until:
            contender(draw_batches())

    times = {name: [] for name in contenders}
    until = time.perf_counter() + arguments.seconds
    while len(times["ours"]) < arguments.rounds or time.perf_counter() < until:
        batches = draw_batches()
        for name, contender in contenders.items():
            times[name].append(contender(batches))
    result = {"cell": str(cell), "label": cell.in_words(), "headline": cell not in OTHER_SHAPES}
    result |= times
    if arguments.ours_only:
        return result

    # Where grouping rows only slows PEFT down, its best is not to.
    result["best"] = min(times["peft"], times.get("best", times["peft"]), key=statistics.median)
    if cell.work == "train":
        for name in ("ours", "peft", "best"):
            one_step = partial(contenders[name], batches[:1])
            result[f"{name}_bytes"] = gauges.peak_bytes(one_step, device)
        with stock_matrix_routine():
            flops = gauges.operations(lambda: model(model.collate(batches[0])).loss.backward())
        result["share"] = flops / times["ours"][-1] / peak_rate
    return result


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
    from matplotlib.figure import Figure  # `make gpu` does without it.

    figure = Figure(figsize=(7, 1.1 + 0.32 * len(results)), layout="constrained")
    axes, positions = figure.subplots(), torch.arange(len(results))
    for shift, side, label, colour in (
        (-0.2, "peft", "against PEFT as its docs use it", "#1f5fa8"),
        (0.2, "best", "against PEFT at its best", "#a9c6e8"),
    ):
        gains = [gain(result, side) for result in results]
        bars = axes.barh(positions + shift, gains, 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, size=8)
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--", label="the same speed")
    axes.set_yticks(positions, [result["label"] for result in results], size=9)
    axes.set(xlabel="How many times as fast softprompt is", ylim=(len(results) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize=9)
    figure.savefig(path)


def compare_with_peft(cells, arguments):
    """Print a line as each cell ends, and return how many failed."""
    device = torch.device(arguments.device)
    peak_rate = gauges.best_rate(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    print(f"Large matrix products run at {peak_rate / 1e9:,.0f} GFLOP/s here.\n\n{HEADER}")
    results = []
    failures = 0
    for cell in cells:
        emulated = device.type == "cpu" and cpu_kernels().emulated(getattr(torch, cell.dtype))
        if emulated and cell.rows > 1:  # PEFT would take minutes a step, which proves nothing.
            print(f"| {cell} | not run: no bf16 here |", flush=True)
            continue
        try:
            results.append(measure(cell, arguments, peak_rate))
        except Exception as error:  # Such as running out of memory. Other cells may still work.
            traceback.print_exc()
            print(f"| {cell} | failed: {type(error).__name__} |", flush=True)
            failures += 1
        else:
            arguments.output.write_text(json.dumps(results))
            print(line(results[-1]), flush=True)

    headline = [result for result in results if result["headline"]]
    if headline:
        mean = statistics.geometric_mean(gain(result, "peft") for result in headline)
        over_best = statistics.geometric_mean(gain(result, "best") for result in headline)
        print(
            f"\nGeometric mean of the headline gains: {mean:.1f}; over its best, {over_best:.1f}."
        )
    if headline and find_spec("matplotlib"):
        chart = arguments.output.with_suffix(".png")
        draw_chart(headline, chart)
        print(f"The chart of those is {chart}.")
    return failures


def compare_with_baseline(cells, arguments):
    """Time softprompt alone, beside an earlier run's results if there are any."""
    baseline = {}
    if arguments.baseline:
        baseline = {result["cell"]: result for result in json.loads(arguments.baseline.read_text())}
    print(f"softprompt is from {Path(sp.__file__).parent}.\n")
    print("| Work | Ours, ms | Baseline, ms | Times as fast |\n|---|--:|--:|--:|")
    results = []
    for cell in cells:
        result = measure(cell, arguments, peak_rate=None)
        results.append(result)
        arguments.output.write_text(json.dumps(results))
        # Every run draws the same rows in the same order, so rounds are compared pair by pair.
        before = baseline.get(str(cell), result)["ours"]
        pairs = list(zip(before, result["ours"], strict=False))
        old_ms, new_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        speed_up = statistics.median(old / new for old, new in pairs)
        comparison = f"{old_ms:,.0f} | {speed_up:.2f}" if str(cell) in baseline else " | "
        print(f"| {cell} | {new_ms:,.0f} | {comparison} |", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", required=True, help="a folder of data sets")
    add("--grid", choices=GRIDS, default="full", help="default: full")
    add("--cells", nargs="+", default=["*"], help="patterns, such as 'train, gpt2*'")
    add("--seconds", type=float, default=4, help="the least time for a cell (default: 4)")
    add("--rounds", type=int, default=2, help="the fewest rounds for a cell (default: 2)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--compile", action="store_true", help="compile PEFT at its best")
    add("--ours-only", action="store_true", help="leave PEFT out, to compare two versions")
    add("--baseline", type=Path, help="with --ours-only, the --output of an earlier run")
    add("--output", type=Path, default=Path("build/speed.json"), help="the chart goes beside it")
    arguments = parser.parse_args(argv)

    grid = GRIDS[arguments.grid]
    cells = [c for c in grid if any(fnmatch.fnmatch(str(c), p) for p in arguments.cells)]
    if not cells:
        parser.error("no cell matches. They are:\n" + "\n".join(map(str, grid)))
    if arguments.baseline and not arguments.ours_only:
        parser.error("--baseline goes with --ours-only")
    device_type = torch.device(arguments.device).type
    if not getattr(torch, device_type).is_available():
        parser.error(f"there is no {device_type} device here")
    for cell in cells:
        path = Path(arguments.data, cell.data, "train.jsonl")
        if not path.is_file():
            parser.error(f"there is no {path}. docs/benchmarks.md describes the data.")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if arguments.ours_only:
        compare_with_baseline(cells, arguments)
    elif failures := compare_with_peft(cells, arguments):
        raise SystemExit(f"{failures} of {len(cells)} cells failed.")


if __name__ == "__main__":
    main()
