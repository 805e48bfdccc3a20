"""Six kinds of task, each as a hard prompt and then, with one more argument, as a learned one."""

from functools import partial

from data import command, read

import softprompt as sp

TAGS = {
    "NOUN": "noun",
    "PROPN": "name",
    "PRON": "pronoun",
    "VERB": "verb",
    "AUX": "auxiliary",
    "ADJ": "adjective",
    "ADV": "adverb",
    "ADP": "preposition",
    "DET": "determiner",
    "CCONJ": "conjunction",
    "SCONJ": "subordinator",
    "PART": "particle",
    "INTJ": "interjection",
    "NUM": "number",
    "PUNCT": "punctuation",
    "SYM": "symbol",
    "X": "other",
}


def words(sentences):
    """A row for each word, with some of its neighbours."""
    return [
        {"context": " ".join(row["tokens"][max(n - 5, 0) : n + 4]), "word": word, "label": tag}
        for row in sentences
        for n, (word, tag) in enumerate(zip(row["tokens"], row["tags"], strict=True))
    ]


def birthplaces(facts):
    return [fact for fact in facts if fact["relation"] == "P19"]


# data set: (task, metric, what makes its rows)
TASKS = {
    "ud_ewt_pos": (
        sp.Task('{context}\nThe part of speech of "{word}" is', TAGS),
        "accuracy",
        words,
    ),
    "pud_en_fr": (sp.Task("Translate English to French: {source}"), "bleu", list),
    "lama_trex": (
        sp.Task("In which city was {sub_label} born?", target="obj_label"),
        "exact_match",
        birthplaces,
    ),
    "snli": (
        sp.Task(
            "{premise}\nDoes it follow that: {hypothesis}\nAnswer yes, no or maybe.",
            {"entailment": "yes", "contradiction": "no", "neutral": "maybe"},
        ),
        "accuracy",
        list,
    ),
    "copa": (
        sp.Task("{premise} What was the {question}?", choices=["choice1", "choice2"]),
        "accuracy",
        list,
    ),
    "stsb": (
        sp.Task(
            "{sentence1}\n{sentence2}\nDo these mean the same?",
            {0: "no", 5: "yes"},
            "score",
            regression=True,
        ),
        "pearson",
        list,
    ),
}


def main(folder, backbone="google/flan-t5-small", rows=200, steps=100):
    model = sp.PromptModel.from_pretrained(backbone)
    for name, (task, metric, make) in TASKS.items():
        # COPA's test labels are not public.
        test = make(read(folder, name, "validation" if name == "copa" else "test", 10**6))[:rows]
        score = partial(model.evaluate, test, name, metric)
        model.add_task(name, task)
        hard = score()[metric]
        model.add_task(name, task, sp.PrefixTuning(), replace=True)
        sp.Trainer(model, name, steps).fit(make(read(folder, name, "train")))
        print(f"{name:12}{metric:12} hard {hard:.3g}, learned {score()[metric]:.3g}", flush=True)


if __name__ == "__main__":
    command(main)
