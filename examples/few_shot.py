"""SST-2 with an instruction, then demonstrations, their order, calibration and a learned prefix."""

from data import command, read

import softprompt as sp
from softprompt.recipes import draw, order_by_entropy


def main(folder, backbone="openai-community/gpt2", rows=200, steps=100):
    model = sp.PromptModel.from_pretrained(backbone)
    train, test = read(folder, "sst2", "train", 1000), read(folder, "sst2", "validation", rows)
    zero = sp.Task(
        "Review: {text}\nSentiment:",
        ["negative", "positive"],
        instruction="Say whether each review is positive or negative.",
    )
    four = draw(zero, train, 4)
    model.add_task("zero-shot", zero)
    model.add_task("one-shot", draw(zero, train, 1))
    model.add_task("four-shot", four)
    model.add_task("calibrated", four.replace(calibrate=True))
    model.add_task("ordered", order_by_entropy(model, four, train[:16], orders=8)[0])
    model.add_task("nearest four", zero.replace(demonstrations=train, nearest=4))
    model.add_task("four and a prefix", four, sp.PrefixTuning())
    sp.Trainer(model, "four and a prefix", steps).fit(train)
    for name in model.tasks:
        print(f"{name:20}{model.evaluate(test, name)['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    command(main)
