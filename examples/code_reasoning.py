"""Answer bAbI's two-fact questions directly, and by writing a program that is then interpreted.

The three styles are one-shot, as in the paper. The last row is supervised: a prefix is trained on
the right programs for the training stories.
"""

from data import command, read
from stories import interpreter
from stories.styles import LIBRARY, STYLES

import softprompt as sp

STORY = "Story: {story}\nQuestion: {question}\n"
TEMPLATE = STORY + "```python\n"
WORLD = "Turn each sentence into code. People have a location; objects, a carrier."
WRITING = {"max_new_tokens": 1024, "stop_strings": ["```", "\n\n"]}


def main(
    folder,
    backbone="HuggingFaceTB/SmolLM2-360M-Instruct",
    rows=200,
    steps=240,
    ways="direct,comment,specific,abstract,supervised",
    dtype="float32",
):
    model = sp.PromptModel.from_pretrained(backbone, dtype)
    train, test = read(folder, "babi_qa2", "train"), read(folder, "babi_qa2", "test", rows)
    # The shortest story that shows all three actions.
    shown = min(train, key=lambda row: ("drop(" not in STYLES["abstract"](row), len(row["story"])))

    places = sorted({row["answer"] for row in train})
    model.add_task("direct", sp.Task(STORY + "Answer:", places, "answer", demonstrations=[shown]))
    for name, style in STYLES.items():
        task = sp.Task(
            TEMPLATE,
            instruction=f"{WORLD}\n```python\n{LIBRARY}\n```" if name == "abstract" else WORLD,
            demonstrations=[{**shown, "target": style(shown) + "\n```"}],
            generation=WRITING,
        )
        model.add_task(name, task)
    model.add_task("supervised", sp.Task(TEMPLATE, generation=WRITING), sp.PrefixTuning())

    for way in ways.split(","):
        if way == "supervised":
            lessons = [{**row, "target": STYLES["abstract"](row) + "\n```"} for row in train]
            sp.Trainer(model, way, steps, batch_size=2).fit(lessons)
        answers = model.predict(test, way)
        if way != "direct":
            answers = [interpreter.run(f"{LIBRARY}\n{program}") for program in answers]
        right = sum(answer == row["answer"] for answer, row in zip(answers, test, strict=True))
        print(f"{way:12}{right / len(test):.1%}", flush=True)


if __name__ == "__main__":
    command(main)
