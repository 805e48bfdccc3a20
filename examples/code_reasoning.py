"""Answer bAbI's two-fact questions directly, and by writing a program that is then interpreted.

The three styles are one-shot, as in the paper. The last two rows are supervised: a prefix is
trained on the right calls for the training stories, a whole story or one sentence at a time.
"""

from data import command, read
from stories import interpreter
from stories.styles import LIBRARY, STYLES, calls, function, sentences

import softprompt as sp

STORY = "Story: {story}\nQuestion: {question}\n"
TEMPLATE = STORY + "```python\n"
WORLD = "Turn each sentence into code. People have a location; objects, a carrier."
WRITING = {"max_new_tokens": 1024, "stop_strings": ["```", "\n\n"]}


def by_story(model, train, test, steps):
    model.add_task("story", sp.Task(TEMPLATE, generation=WRITING), sp.PrefixTuning())
    examples = [{**row, "target": STYLES["abstract"](row) + "\n```"} for row in train]
    sp.Trainer(model, "story", steps, batch_size=2).fit(examples)
    return model.predict(test, "story")


def by_sentence(model, train, test, steps):
    """A small model loses its place in a long story. Here it has no place to keep."""
    task = sp.Task("Sentence: {text}\nCode:", generation={"max_new_tokens": 16})
    model.add_task("sentence", task, sp.PrefixTuning())
    examples = [{"text": text, "target": call} for row in train for text, call in calls(row)]
    sp.Trainer(model, "sentence", steps, batch_size=8).fit(examples)
    stories = [[*sentences(row), row["question"]] for row in test]
    texts = sorted({text for story in stories for text in story})
    written = dict(zip(texts, model.predict(texts, "sentence"), strict=True))
    return [function("story()", map(written.get, story)) for story in stories]


SUPERVISED = {"by-story": by_story, "by-sentence": by_sentence}


def main(
    folder,
    backbone="HuggingFaceTB/SmolLM2-360M-Instruct",
    rows=200,
    steps=80,
    ways="direct,comment,specific,abstract,by-story,by-sentence",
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

    for way in ways.split(","):
        if way in SUPERVISED:
            answers = SUPERVISED[way](model, train, test, steps)
        else:
            answers = model.predict(test, way)
        if way != "direct":
            answers = [interpreter.run(f"{LIBRARY}\n{program}") for program in answers]
        right = sum(answer == row["answer"] for answer, row in zip(answers, test, strict=True))
        print(f"{way:12}{right / len(test):.1%}", flush=True)


if __name__ == "__main__":
    command(main)
