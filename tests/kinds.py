"""A task of each kind of answer, with rows that suit the tiny models."""

import tiny

import softprompt as sp

THINGS = ["film", "food", "cat", "dog"]
MOODS = ["good", "bad"]


def _row(number):
    thing, mood = THINGS[number % 4], MOODS[number // 4 % 2]
    words = ["the", thing, "was", *["very"] * (number // 8), mood]
    text = " ".join(words)
    return {
        "text": text,
        "label": mood,
        "score": number % 5,
        "options": ["good", "bad"],
        "topics": [topic for topic in ("cat", "good") if topic in words],
        "spans": [{"start": 4, "end": 4 + len(thing), "label": "thing"}],
        "words": words,
        "tags": ["O", "B-thing", *["O"] * (len(words) - 2)],
        "question": "it was",
        "answer": mood,
        "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": mood}],
    }


ROWS = [_row(number) for number in range(24)]
LONG_ROWS = [
    {**row, "text": row["text"] + " and the cat sat" * (3 * n)} for n, row in enumerate(ROWS[:4])
]
"""With `max_length=32`, the later of these take several windows."""

TASKS = {
    "labels": sp.Task("{text}", MOODS),
    "threshold": sp.Task("{text}", MOODS, threshold=0.9),
    "regression": sp.Task("{text}", {0: "bad", 4: "good"}, "score", regression=True),
    "choices": sp.Task("{text}", choices="options"),
    "multi_label": sp.Task("{text}", ["cat", "good"], "topics", multi_label=True),
    "spans": sp.Task("{text}", ["thing"], extract="text", max_length=32),
    "tags": sp.Task("{words}", ["thing"], "tags", extract="words"),
    "answer": sp.Task("{question} {text}", target="answer", extract="text"),
    "text": sp.Task("{text}", target="answer", generation={"max_new_tokens": 3}),
    "conversation": sp.Task("{messages}", chat=True, generation={"max_new_tokens": 3}),
}


def model_with(*kinds):
    """A tiny chat model that has an untrained task of each kind, named after it."""
    model = tiny.model("llama")
    for kind in kinds:
        model.add_task(kind, TASKS[kind], sp.PrefixTuning(2))
    return model
