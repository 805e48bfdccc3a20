"""Prefix tuning on E2E. The paper's five epochs are --steps 21031 --batch_size 10."""

from shared import command, read, task_for

import softprompt as sp


def main(folder, backbone="openai-community/gpt2-medium", steps=300, batch_size=16, rows=630):
    model, train = sp.PromptModel.from_pretrained(backbone), read(folder, "e2e", "train")
    model.add_task("e2e", task_for("e2e", train), sp.PrefixTuning())
    seconds = sp.Trainer(model, "e2e", steps, batch_size).fit(train).steps[-1]["seconds"]
    test = read(folder, "e2e", "test", rows)
    bleu = model.evaluate(test, metrics="bleu", num_beams=5, max_new_tokens=100)["bleu"]
    print(f"BLEU {bleu:.1f} after {steps * batch_size / len(train):.2f} epochs, {seconds:.0f} s")


if __name__ == "__main__":
    command(main)
