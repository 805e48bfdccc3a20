"""One job from start to end: Banking77's 77 intents, from 10 rows of each, on all-MiniLM-L6-v2.

The peers need `pip install setfit onnxruntime onnx onnxscript`. SetFit and ONNX Runtime are only
timed as they classify, which their training doesn't change.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gauges
import peft
import torch
import transformers
from common import read
from few_rows import columns

import softprompt as sp

BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
CPU = torch.device("cpu")
BATCH_SIZE = 16
PREDICTION_BATCH_SIZE = 32
LORA_LEARNING_RATE = 5e-3


class Classifier(NamedTuple):
    """`predict` takes texts. A classifier that wasn't trained has no seconds and no file."""

    predict: Callable
    training_seconds: float | None = None
    file: Path | None = None


def ours(rows, dtype, arguments, scratch):
    model = sp.PromptModel.from_pretrained(BACKBONE, dtype, "cpu")
    words = {row["label"]: row["label"].replace("_", " ") for row in rows}
    model.add_task("intent", sp.Task("{text}", dict(sorted(words.items()))), sp.PrefixTuning())
    file = scratch / f"{dtype}.safetensors"
    trainer = sp.Trainer(model, "intent", arguments.steps, output=file, progress=False)
    seconds = gauges.seconds(partial(trainer.fit, rows), CPU)
    return Classifier(model.predict, seconds, file)


def peft_lora(rows, arguments, scratch):
    """Rank 8 and a new head, with no dropout. Rows of like length are classified together."""
    torch.manual_seed(0)
    labels = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(BACKBONE)
    auto = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)
    model = peft.get_peft_model(auto.from_pretrained(BACKBONE, num_labels=len(labels)), config)
    model.eval()
    rng = random.Random(0)
    batches = []
    for _ in range(arguments.lora_epochs):
        order = rng.sample(rows, len(rows))
        batches += [order[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, arguments.lora_rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, len(batches))

    def fit():
        for batch in batches:
            texts, references = columns(batch)
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            targets = torch.tensor([labels.index(label) for label in references])
            model(**inputs, labels=targets).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    seconds = gauges.seconds(fit, CPU)
    model.save_pretrained(scratch / "lora")
    merged = model.merge_and_unload()

    @torch.no_grad()
    def predict(texts):
        token_ids = tokenizer(texts).input_ids
        order = sorted(range(len(texts)), key=lambda index: len(token_ids[index]))
        found = {}
        for start in range(0, len(texts), PREDICTION_BATCH_SIZE):
            group = order[start : start + PREDICTION_BATCH_SIZE]
            inputs = tokenizer.pad(
                {"input_ids": [token_ids[n] for n in group]}, return_tensors="pt"
            )
            found.update(zip(group, merged(**inputs).logits.argmax(1).tolist(), strict=True))
        return [labels[found[index]] for index in range(len(texts))]

    return Classifier(predict, seconds, scratch / "lora" / "adapter_model.safetensors")


def setfit_untrained(rows):
    """Only the head is fitted, to one row of each label."""
    import setfit

    model = setfit.SetFitModel.from_pretrained(BACKBONE, device="cpu")
    texts, labels = columns(list({row["label"]: row for row in rows}.values()))
    model.model_head.fit(model.encode(texts), labels)
    return Classifier(model.predict)


def onnx_untrained(rows, folder):
    from onnx_peer import OnnxClassifier

    num_labels = len({row["label"] for row in rows})
    return Classifier(OnnxClassifier(BACKBONE, num_labels, folder).predict)


def table_line(name, classifier, test_rows):
    texts, references = columns(test_rows)
    classifier.predict(texts[:64])  # Warm up.
    found = []
    seconds = gauges.seconds(lambda: found.extend(classifier.predict(texts)), CPU)
    rate = f"{len(texts) / seconds:,.0f}"
    if classifier.file is None:
        return f"| {name} | | | {rate} | |"
    pairs = zip(found, references, strict=True)
    accuracy = 100 * statistics.fmean(label == reference for label, reference in pairs)
    size = f"{classifier.file.stat().st_size / 1000:,.0f}"
    return f"| {name} | {accuracy:.1f} | {classifier.training_seconds:.0f} | {rate} | {size} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a folder of data sets")
    add("--only", nargs="+", help="some of the table's names")
    add("--split", default="test", choices=["validation", "test"])
    add("--rows", type=int, help="score only so many rows")
    add("--steps", type=int, help="our steps, in place of the default")
    add("--lora-epochs", type=int, default=10)
    add("--lora-rate", type=float, default=LORA_LEARNING_RATE)
    add("--onnx", default="build/onnx", help="a folder for ONNX Runtime's models")
    arguments = parser.parse_args()
    rows = read(arguments.data, "banking77", "train_10")
    test_rows = read(arguments.data, "banking77", arguments.split, arguments.rows)
    print("| | Accuracy | Training, s | Rows a second | File, kB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        builders = {
            "softprompt": partial(ours, rows, "float32", arguments, Path(scratch)),
            "softprompt, int8": partial(ours, rows, "int8", arguments, Path(scratch)),
            "PEFT's LoRA": partial(peft_lora, rows, arguments, Path(scratch)),
            "SetFit": partial(setfit_untrained, rows),
            "ONNX Runtime, int8": partial(onnx_untrained, rows, arguments.onnx),
        }
        for name in arguments.only or builders:
            print(table_line(name, builders[name](), test_rows), flush=True)


if __name__ == "__main__":
    main()
