"""Shorten a support assistant's system message to 50 learned tokens, from customers' questions."""

from pathlib import Path

from data import command, read

import softprompt as sp

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_FILE = str(Path(__file__).with_suffix(".txt"))


def main(
    folder,
    backbone=BACKBONE,
    dtype="float32",
    system_file=SYSTEM_FILE,
    rows=60,
    inputs=100,
    steps=10,
):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    system = Path(system_file).read_text(encoding="utf-8").strip()
    task = sp.Task("{text}", chat=True, system=system, generation={"max_new_tokens": 32})
    model.add_task("long", task)
    questions = [row["text"] for row in read(folder, "banking77", "train", inputs)]
    sp.recipes.distil(model, "long", "short", questions, length=50, steps=steps)

    result = sp.recipes.agreement(model, "long", "short", read(folder, "banking77", "test", rows))
    print(result)
    print(f"The student closes {result.gap_closed:.1%} of the gap in KL divergence.")


if __name__ == "__main__":
    command(main)
