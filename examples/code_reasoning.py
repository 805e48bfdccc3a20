"""Answer bAbI's two-fact questions directly, and by writing a program that is then interpreted.

The three styles are one-shot, as in the paper. The last row is supervised: a prefix is trained on
the right programs for the training stories.
"""

from data import command, read
from stories import interpreter
from stories.styles import LIBRARY, STYLES

import softprompt as sp

TEMPLATE = "# Story: {story}\n# Question: {question}\n"
WORLD = "# People have a location and an inventory. Objects have a location."
WRITING = {"max_new_tokens": 1024, "stop_strings": ["\n\n", "\n# Story"]}


def main(folder, backbone="HuggingFaceTB/SmolLM2-360M-Instruct", rows=200, steps=100):
    model = sp.PromptModel.from_pretrained(backbone)
    train, test = read(folder, "babi_qa2", "train"), read(folder, "babi_qa2", "test", rows)
    # The shortest story that shows all three actions.
    shown = min(train, key=lambda row: ("drop(" not in STYLES["abstract"](row), len(row["story"])))

    def report(name, answer):
        right = [
            answer(text) == row["answer"]
            for text, row in zip(model.predict(test, name), test, strict=True)
        ]
        print(f"{name:12}{sum(right) / len(right):.1%}", flush=True)

    def interpret(program):
        return interpreter.run(f"{LIBRARY}\n{program}")

    places = sorted({row["answer"] for row in train})
    model.add_task(
        "direct", sp.Task(TEMPLATE + "# Answer:", places, "answer", demonstrations=[shown])
    )
    report("direct", str)
    for name, style in STYLES.items():
        task = sp.Task(
            TEMPLATE,
            instruction=f"{WORLD}\n{LIBRARY}" if name == "abstract" else WORLD,
            demonstrations=[{**shown, "target": style(shown)}],
            generation=WRITING,
        )
        model.add_task(name, task)
        report(name, interpret)

    model.add_task("supervised", sp.Task(TEMPLATE, generation=WRITING), sp.PrefixTuning())
    lessons = [{**row, "target": STYLES["abstract"](row)} for row in train]
    sp.Trainer(model, "supervised", steps, batch_size=4).fit(lessons)
    report("supervised", interpret)


if __name__ == "__main__":
    command(main)
