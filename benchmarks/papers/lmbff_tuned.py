"""LM-BFF on SST-2's five 16-shot splits, with its manual prompt and the backbone tuned."""

from shared import REVIEW, command, few_shot_protocol

import softprompt as sp


def main(folder, backbone="FacebookAI/roberta-large", steps=40, rows=872, splits=5):
    model = sp.PromptModel.from_pretrained(backbone)
    model.add_task("review", REVIEW)

    def learn(train, validation):
        return sp.recipes.tune_backbone(
            model, "review", train, validation, steps=steps, batch_size=8, progress=False
        )

    few_shot_protocol(folder, learn, rows, splits)


if __name__ == "__main__":
    command(main)
