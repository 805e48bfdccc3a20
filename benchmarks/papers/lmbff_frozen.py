"""LM-BFF's splits and manual prompt for SST-2, with the backbone frozen and a learned prefix."""

from shared import REVIEW, command, few_shot_protocol

import softprompt as sp


def main(
    folder, backbone="FacebookAI/roberta-large", steps=50, rows=872, splits=5, dtype="float32"
):
    """Fifty steps are the trainer's default for so few rows."""
    model = sp.PromptModel.from_pretrained(backbone, dtype)

    def learn(train, validation):
        model.add_task("review", REVIEW, sp.PrefixTuning(), replace=True)
        sp.Trainer(model, "review", steps, progress=False).fit(train, validation)
        return model

    few_shot_protocol(folder, learn, rows, splits)


if __name__ == "__main__":
    command(main)
