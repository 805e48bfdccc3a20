"""Time prefixes that read a text once, on texts of 100 tokens.

`predict` puts 16 tasks to each text, beside ordinary prefixes, PEFT's prefixes and, on a decoder,
PEFT's activated LoRA. `--onnx FOLDER` adds ONNX Runtime on an encoder. `train` times epochs.
`mixed` has one task classify each text and another generate from it, in one call and in two.
"""

import argparse
import copy
import random
from functools import partial

import gauges
import peft
import torch
from common import BACKBONES, load, read, task_for
from peer import Peer

import softprompt as sp

NAMES = [f"task{number}" for number in range(16)]
PREFIX_LENGTH = 20
CLOSING_WORDS = " It was"
BATCH_SIZE = 16
LATER_EPOCHS = 4
NEW_TOKENS = {"min_new_tokens": 8, "max_new_tokens": 8}


def long_rows(folder, tokenizer, count, num_tokens):
    """Sentences of SST-2, joined and cut to a length."""
    rows = read(folder, "sst2", "train")
    rng = random.Random(0)
    joined_rows = []
    for _ in range(count):
        sample = rng.sample(rows, 20)
        text = " ".join(row["text"] for row in sample)
        token_ids = tokenizer.encode(text, add_special_tokens=False)[:num_tokens]
        joined_rows.append({"text": tokenizer.decode(token_ids), "label": sample[0]["label"]})
    return joined_rows


def prefix(read_once, seed=0):
    return sp.PrefixTuning(PREFIX_LENGTH, read_once=read_once, init=sp.init.vocabulary, seed=seed)


def our_prediction(parts, task, rows, read_once):
    model = sp.PromptModel(*parts)
    for seed, name in enumerate(NAMES):
        model.add_task(name, task, prefix(read_once, seed))
    model.requires_grad_(False)
    return partial(model.predict_all, [row["text"] for row in rows])


def peft_prediction(parts, task, rows, best):
    peer = Peer(*parts, task, partial(peft.PrefixTuningConfig, num_virtual_tokens=PREFIX_LENGTH))
    peer.best = best
    for name in NAMES:
        peer.model.add_adapter(name, copy.copy(peer.config))

    def predict():
        for name in NAMES:
            peer.model.set_adapter(name)
            peer.classify(rows)

    return predict


def activated_lora_prediction(parts, task, rows):
    """The adapters start at the closing words, so all of them use one cache of the texts."""
    backbone, tokenizer = parts
    backbone = copy.deepcopy(backbone)  # LoRA changes the model.
    backbone.set_output_embeddings(torch.nn.Linear(backbone.config.hidden_size, len(task.labels)))
    closing_ids = tokenizer.encode(CLOSING_WORDS, add_special_tokens=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, alora_invocation_tokens=closing_ids)
    model = peft.get_peft_model(backbone, config)
    for name in NAMES:
        model.add_adapter(name, copy.copy(config))
    model.eval()
    closing = torch.tensor([closing_ids] * len(rows))  # [rows, closing tokens]

    @torch.no_grad()
    def predict():
        texts = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        with model.disable_adapter():
            cache = model(**texts, use_cache=True, logits_to_keep=1).past_key_values
        mask = torch.cat([texts.attention_mask, torch.ones_like(closing)], 1)
        for name in NAMES:
            model.set_adapter(name)
            model(input_ids=closing, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
            cache.crop(-len(closing_ids))

    return predict


def onnx_prediction(backbone, task, rows, folder):
    """Each task would have a model of its own. One model that runs 16 times stands in for them."""
    from onnx_peer import OnnxClassifier

    classifier = OnnxClassifier(BACKBONES[backbone], len(task.labels), folder)
    texts = [row["text"] for row in rows]
    return lambda: [classifier.predict(texts) for _ in NAMES]


def time_prediction(backbone, task, arguments):
    int8_parts = load(backbone, arguments.data, "int8")
    parts = load(backbone, arguments.data)
    rows = long_rows(arguments.data, parts[1], arguments.texts, arguments.tokens)
    contenders = {
        "Read once": our_prediction(parts, task, rows, read_once=True),
        "Read once, int8": our_prediction(int8_parts, task, rows, read_once=True),
        "Our ordinary prefixes": our_prediction(parts, task, rows, read_once=False),
        "PEFT's prefixes": peft_prediction(parts, task, rows, best=False),
        "PEFT's prefixes at their best": peft_prediction(parts, task, rows, best=True),
    }
    if not type(parts[0]).__name__.endswith("MaskedLM"):
        contenders["PEFT's activated LoRA"] = activated_lora_prediction(parts, task, rows)
    elif arguments.onnx:
        contenders["ONNX Runtime, int8"] = onnx_prediction(backbone, task, rows, arguments.onnx)
    seconds = gauges.median_seconds(contenders, arguments.rounds)
    print(f"\n| {backbone} | ms a text | Times read once's | Times its int8's |\n|---|--:|--:|--:|")
    for name, time in seconds.items():
        ratios = f"{time / seconds['Read once']:.1f} | {time / seconds['Read once, int8']:.1f}"
        print(f"| {name} | {1000 * time / len(rows):,.0f} | {ratios} |", flush=True)


def time_training(backbone, task, arguments):
    """A later epoch's time is what further epochs add to a whole call of `fit`."""
    model = sp.PromptModel(*load(backbone, arguments.data))
    rows = long_rows(
        arguments.data, model.tokenizer, arguments.steps * BATCH_SIZE, arguments.tokens
    )

    def fit_seconds(read_once, steps):
        model.add_task("task", task, prefix(read_once), replace=True)
        trainer = sp.Trainer(model, "task", steps, BATCH_SIZE, progress=False)
        return gauges.seconds(partial(trainer.fit, rows), model.device)

    for read_once in (False, True):
        fit_seconds(read_once, 1)  # Warm up.
    ordinary = fit_seconds(False, arguments.steps)
    first = fit_seconds(True, arguments.steps)
    later = (fit_seconds(True, (1 + LATER_EPOCHS) * arguments.steps) - first) / LATER_EPOCHS
    print(f"\n| {backbone} | ms a step | Times as fast |\n|---|--:|--:|")
    epochs = {"Ordinary prefix": ordinary, "Read once, first epoch": first, "Later epochs": later}
    for name, time in epochs.items():
        print(f"| {name} | {1000 * time / arguments.steps:,.0f} | {ordinary / time:.1f} |")


def time_mixed(backbone, task, arguments):
    parts = load(backbone, arguments.data)
    if type(parts[0]).__name__.endswith("MaskedLM"):
        return
    rows = long_rows(arguments.data, parts[1], BATCH_SIZE, arguments.tokens)
    texts = [row["text"] for row in rows]
    title = sp.Task("{text} Title:", generation=NEW_TOKENS)
    print(f"\n| {backbone} | Two calls, ms a text | One call | Times as fast |\n|---|--:|--:|--:|")
    for name, make_prompt in {"Read once": lambda: prefix(True), "Hard": lambda: None}.items():
        model = sp.PromptModel(*parts)
        model.add_task("mood", task, make_prompt())
        model.add_task("title", title, make_prompt())
        model.requires_grad_(False)
        calls = {
            "two": partial(predict_each_task, model, texts),
            "one": partial(model.predict_all, texts),
        }
        seconds = gauges.median_seconds(calls, arguments.rounds)
        two = 1000 * seconds["two"] / len(texts)
        one = 1000 * seconds["one"] / len(texts)
        print(f"| {name} | {two:,.0f} | {one:,.0f} | {two / one:.1f} |", flush=True)


def predict_each_task(model, texts):
    return [model.predict(texts, name) for name in model.tasks]


PARTS = {"predict": time_prediction, "train": time_training, "mixed": time_mixed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a folder of data sets")
    add("--backbones", nargs="+", choices=BACKBONES, default=["gpt2", "roberta-base"])
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--onnx", help="a folder for ONNX Runtime's models")
    add("--tokens", type=int, default=100, help="a text's length (default: 100)")
    add("--texts", type=int, default=4, help="the texts of a call (default: 4)")
    add("--rounds", type=int, default=2, help="the timed calls (default: 2)")
    add("--steps", type=int, default=3, help="the steps of an epoch (default: 3)")
    arguments = parser.parse_args()
    task = task_for("sst2", read(arguments.data, "sst2", "train"))
    for backbone in arguments.backbones:
        for part in arguments.parts:
            PARTS[part](backbone, task, arguments)


if __name__ == "__main__":
    main()
