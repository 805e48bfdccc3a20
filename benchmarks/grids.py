"""The cells that speed.py times."""

from functools import partial
from typing import NamedTuple

MODEL_NAMES = {"gpt2": "GPT-2", "flan-t5-small": "Flan-T5", "roberta-base": "RoBERTa"}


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
    decoding: str = "no drafts"

    def __str__(self):
        """Only what differs from the defaults."""
        units = {"length": " tokens", "rows": " rows", "tasks": " tasks", "beams": " beams"}
        parts = [
            f"{value}{units.get(name, '')}"
            for name, value in self._asdict().items()
            if value != self._field_defaults.get(name)
        ]
        text = ", ".join(parts)
        return text.replace(" 1 rows", " 1 row")

    def in_words(self):
        """The cell's label in the chart."""
        if self.work == "train":
            work = f"training a {self.method}"
        else:
            work = "classifying" if self.work == "classify" else "generating"
            work += f" for {self.tasks} tasks" if self.tasks > 1 else ""
        if self.rows == 1:
            work += ", one row"
        return f"{MODEL_NAMES.get(self.backbone, self.backbone)}: {work}"


train, classify = partial(Cell, "train"), partial(Cell, "classify")
generate = partial(Cell, "generate", data="e2e")
T5, ROBERTA = "flan-t5-small", "roberta-base"
HEADLINE = [
    train("gpt2"),
    train("gpt2", method="prefix"),
    classify("gpt2", rows=128, tasks=16),
    generate("gpt2", rows=64, tasks=16),
    generate("gpt2", rows=1),
    train(T5),
    train(T5, method="prefix"),
    generate(T5, rows=1),
    train(ROBERTA, method="prefix"),
    classify(ROBERTA, rows=128, tasks=16),
]
OTHER_SHAPES = [
    train(T5, method="prefix", rows=1),
    train("gpt2", dtype="bfloat16"),
    train(T5, dtype="bfloat16"),
    generate("gpt2", rows=1, dtype="int8"),
    generate(T5, rows=1, dtype="int8"),
    generate("gpt2", rows=1, decoding="drafts"),
    train(T5, method="decoder prefix"),
    classify(T5, rows=128, tasks=16),
    classify(T5, rows=1),
    classify(ROBERTA, rows=1),
    train(ROBERTA),
    train("bart-base", "e2e", method="prefix", length=10, rows=4),
    train("smollm2", method="prefix"),
    classify("gpt2", "banking77", rows=1),
    generate("gpt2"),
]
QUICK = [
    train("gpt2"),
    generate("gpt2"),
    train(T5),
    classify(T5, rows=128, tasks=16),
    train(ROBERTA),
]


def main_cells(backbone, dtype="bfloat16"):
    cells = [
        train(backbone, dtype=dtype),
        train(backbone, method="prefix", dtype=dtype),
        classify(backbone, rows=128, tasks=16, dtype=dtype),
    ]
    if not backbone.startswith("roberta"):
        cells.append(generate(backbone, rows=64, tasks=16, dtype=dtype))
    return cells


# Smallest first, so that a run that is cut short by time or memory loses the least.
MAIN_SHAPES = ["gpt2", "t5-small", "roberta-large", "llama-1b", "llama-8b"]
GPU_MAIN = [cell for shape in MAIN_SHAPES for cell in main_cells(f"{shape}-shape")]
TOY = [cell for shape in MAIN_SHAPES[:-1] for cell in main_cells(f"{shape}-toy", "float32")]
GPU_EXTRA = [
    train("gpt2-shape", rows=256),
    classify("gpt2-shape", rows=1),
    generate("gpt2-shape", rows=1),
    train("gpt2-shape", length=100),
    generate("gpt2-shape"),
    generate("t5-small-shape"),
    train("llama-1b-shape", length=100),
    generate("llama-1b-shape"),
    train("llama-8b-shape", length=100),
    generate("llama-8b-shape"),
    *main_cells("t5-xl-shape"),
    generate("t5-xl-shape"),
]
GRIDS = {
    "full": HEADLINE + OTHER_SHAPES,
    "quick": QUICK,
    "gpu": GPU_MAIN + [cell._replace(dtype="bfloat16") for cell in GPU_EXTRA],
    "gpu-main": GPU_MAIN,
    "toy": TOY,
}
