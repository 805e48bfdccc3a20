"""LM-BFF's first SST-2 split, with searched label words and then with a generated template."""

from functools import partial

from shared import REVIEW, command, few_shot_protocol

import softprompt as sp
from softprompt.recipes import generate_templates, search_label_words


def main(
    folder,
    backbone="FacebookAI/roberta-large",
    steps=30,
    rows=872,
    candidates=4,
    learned="prefix",
    dtype="float32",
):
    """`learned` is prefix or backbone."""
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    how = {"tune": True} if learned == "backbone" else {"encoder": sp.PrefixTuning()}
    for propose in (partial(search_label_words, model), generate_templates):

        def learn(train, validation, propose=propose):
            tasks = propose(REVIEW, train)
            # The manual prompt takes no part, so that it can't be the one that is scored.
            found = sp.recipes.choose(
                model, "review", tasks[:candidates], train, validation, steps=steps, **how
            )
            for task, scores in found.trials:
                print(repr(task.template), task.verbalizer, scores, flush=True)
            return found.model

        few_shot_protocol(folder, learn, rows, 1)
        if model.tasks:
            model.remove_task("review")


if __name__ == "__main__":
    command(main)
