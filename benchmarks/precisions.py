"""Time softprompt in int8 beside its other precisions, and beside ONNX Runtime's int8.

`classify` needs `pip install onnxruntime onnx onnxscript`. `train` times whole runs on TREC.
"""

import argparse
from functools import partial

import gauges
from common import BACKBONES, load, read, task_for

import softprompt as sp

CLASSIFIER = "roberta-base"
TRAINED = ["gpt2", "roberta-base", "flan-t5-small"]


def our_classifier(folder, dtype, num_tasks):
    """A function from texts to labels, with the default prefix. Texts take the tasks in turn."""
    model = sp.PromptModel(*load(CLASSIFIER, folder, dtype))
    task = task_for("sst2", read(folder, "sst2", "train"))
    for seed in range(num_tasks):
        model.add_task(f"task{seed}", task, sp.PrefixTuning(init=sp.init.vocabulary, seed=seed))
    model.requires_grad_(False)
    return lambda texts: model.predict(texts, [f"task{n % num_tasks}" for n in range(len(texts))])


def one_at_a_time(predict, texts):
    for text in texts:
        predict([text])


def time_classifying(arguments):
    from onnx_peer import OnnxClassifier

    peer = "ONNX Runtime, int8"
    classifiers = {peer: OnnxClassifier(BACKBONES[CLASSIFIER], 2, arguments.onnx).predict}
    for dtype in ("float32", "bfloat16", "int8"):
        classifiers[f"Ours, {dtype}"] = our_classifier(arguments.data, dtype, 1)
    mixed = our_classifier(arguments.data, "int8", arguments.tasks)
    classifiers[f"Ours, int8, {arguments.tasks} tasks mixed"] = mixed

    texts = [row["text"] for row in read(arguments.data, "sst2", "train", arguments.rows)]
    few_texts = texts[:20]
    together = {name: partial(predict, texts) for name, predict in classifiers.items()}
    singly = {name: partial(one_at_a_time, f, few_texts) for name, f in classifiers.items()}
    together = gauges.median_seconds(together, arguments.rounds)
    singly = gauges.median_seconds(singly, arguments.rounds)
    share = "Speed over ONNX Runtime's"
    print(f"\n| {CLASSIFIER} | {len(texts)} rows, ms | {share} | One row, ms | {share} |")
    print("|---|--:|--:|--:|--:|")
    for name in classifiers:
        print(
            f"| {name} | {1000 * together[name]:,.0f} | {together[peer] / together[name]:.2f} "
            f"| {1000 * singly[name] / len(few_texts):.1f} | {singly[peer] / singly[name]:.2f} |",
            flush=True,
        )


def training_seconds(backbone, dtype, arguments):
    """The time of a whole call of `fit`, after one step to warm up."""
    rows = read(arguments.data, "trec", "train")
    model = sp.PromptModel(*load(backbone, arguments.data, dtype))
    model.add_task("task", task_for("trec", rows), sp.PrefixTuning())
    sp.Trainer(model, "task", 1, progress=False).fit(rows[:16])
    trainer = sp.Trainer(model, "task", arguments.steps, progress=False)
    return gauges.seconds(partial(trainer.fit, rows), model.device)


def time_training(arguments):
    print(f"\n| {arguments.steps} steps | fp32, s | int8, s | Times as fast |\n|---|--:|--:|--:|")
    for backbone in TRAINED:
        full = training_seconds(backbone, "float32", arguments)
        rounded = training_seconds(backbone, "int8", arguments)
        print(f"| {backbone} | {full:.1f} | {rounded:.1f} | {full / rounded:.2f} |", flush=True)


PARTS = {"classify": time_classifying, "train": time_training}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a folder of data sets")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--onnx", default="build/onnx", help="a folder for ONNX Runtime's models")
    add("--rows", type=int, default=128, help="the rows of a call (default: 128)")
    add("--tasks", type=int, default=100, help="how many tasks are mixed (default: 100)")
    add("--rounds", type=int, default=3, help="the timed calls (default: 3)")
    add("--steps", type=int, default=30, help="the steps of a run (default: 30)")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
