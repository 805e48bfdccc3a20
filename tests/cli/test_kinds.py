"""Several labels, spans, tags, answers in a text and conversations, from file to prediction."""

import json
import re
import shlex
from pathlib import Path

import pandas
import pytest

from softprompt.cli import main
from softprompt.data.sources import read_rows
from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")

TEXTS = [f"{pet} sat on mat {number}" for number in range(6) for pet in ("cat", "dog")]
SETS = [["fee"], ["card", "fee"], [], ["card"]] * 3
BITS = [[int("card" in labels), int("fee" in labels)] for labels in SETS]
SPANS = [[{"start": 0, "end": 3, "label": "pet"}], []] * 6
WORDS = [text.split() for text in TEXTS]
TURNS = [[("user", text), ("assistant", "good")] for text in TEXTS]
SHAREGPT_ROLES = {"user": "human", "assistant": "gpt"}

SEVERAL = {"labels": ["card", "fee"], "multi_label": True, "columns": ["text"]}
# name: (the file's columns, whether it is in doubt, the task's attributes, its main metric)
FORMS = {
    "list": ({"text": TEXTS, "tags": SETS}, False, SEVERAL, "micro_f1"),
    "separated": ({"text": TEXTS, "tags": list(map(";".join, SETS))}, True, SEVERAL, "micro_f1"),
    "vector": (
        {"text": TEXTS, "labels": BITS},
        True,
        {**SEVERAL, "labels": ["label1", "label2"]},
        "micro_f1",
    ),
    "columns": (
        {"text": TEXTS, "card": [bits[0] for bits in BITS], "fee": [bits[1] for bits in BITS]},
        True,
        SEVERAL,
        "micro_f1",
    ),
    "spans": (
        {"id": range(12), "text": TEXTS, "entities": SPANS},
        False,
        {"labels": ["pet"], "extract": "text", "template": "{text}"},
        "f1",
    ),
    "bio": (
        {"tokens": WORDS, "ner_tags": [["B-pet", "O", "O", "B-place", "I-place"]] * 12},
        False,
        {"labels": ["pet", "place"], "extract": "tokens", "tag_scheme": "bio"},
        "f1",
    ),
    "parts of speech": (
        {"tokens": WORDS, "tags": [["N", "V", "P", "N", "N"]] * 12},
        False,
        {"labels": ["N", "P", "V"], "extract": "tokens", "tag_scheme": "plain"},
        "f1",
    ),
    "squad": (
        {
            "title": ["Pets"] * 12,
            "context": TEXTS,
            "question": ["who sat"] * 12,
            "answers": [{"text": [text[:3]], "answer_start": [0]} for text in TEXTS],
        },
        False,
        {"labels": [], "extract": "context", "template": "{question}\n{context}"},
        "exact_match",
    ),
    "openai": (
        {
            "messages": [
                [{"role": role, "content": text} for role, text in turns] for turns in TURNS
            ]
        },
        False,
        {"chat": True, "template": "{messages}"},
        "exact_match",
    ),
    "sharegpt": (
        {
            "conversations": [
                [{"from": SHAREGPT_ROLES[role], "value": text} for role, text in turns]
                for turns in TURNS
            ]
        },
        False,
        {"chat": True, "template": "{conversations}"},
        "exact_match",
    ),
}


def save(columns, name):
    frame = pandas.DataFrame(columns)
    if name.endswith(".csv"):
        frame.to_csv(name, index=False)
    else:
        frame.to_json(name, orient="records", lines=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_learned_scored_and_answered_alike_from_json_and_csv(form, run, capsys):
    columns, is_doubtful, attributes, metric = FORMS[form]
    results = []
    for name in ("rows.jsonl", "rows.csv"):
        save(columns, name)
        argv = f"train --model gpt2 --data {name} --steps 1 --length 2 --output p".split()
        if is_doubtful:
            assert main(argv) == 1
            argv += shlex.split(capsys.readouterr().err.splitlines()[1], comments=True)
        assert main(argv) == 0, capsys.readouterr().err
        capsys.readouterr()
        task = PromptFile.read(Path("p")).task
        assert {key: getattr(task, key) for key in attributes} == attributes

        options = f"--prompt p --data {name} --max-new-tokens 2"
        scores = json.loads(run(f"evaluate {options}").out)
        lines = run(f"predict {options}").out.splitlines()
        results.append((scores[metric], [json.loads(line)["prediction"] for line in lines]))
    assert results[0] == results[1] and len(lines) == 12


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": TEXTS, "spans": [*SPANS[1:], [{**SPANS[0][0], "end": 99}]]}, "", "line 12"),
        ({"tokens": WORDS, "tags": [["O", "B-pet"]] * 12}, "", "line 1: "),
        ({"tokens": WORDS, "tags": [[0, 1, 0, 0, 2]] * 12}, "", "the tags' names"),
        ({"text": TEXTS, "tags": [["O", "B-pet"]] * 12}, "", "list of their words"),
        ({"word": TEXTS, "tag": ["O", "B-pet"] * 6}, "", "one word of a sentence"),
        ({"a": TEXTS, "b": TEXTS, "spans": SPANS}, "", "--extract a .*\n.*--extract b"),
        ({"context": TEXTS, "answer": ["cat"] * 12}, "--extract context", "line 2"),
        ({"messages": [[{"role": "pirate", "content": "arr"}]]}, "", "line 1.*pirate"),
        ({**FORMS["openai"][0], "system": TEXTS}, "", "what to do with 'system'"),
        (FORMS["openai"][0], "--classify", "holds conversations"),
        (FORMS["list"][0], "--multi-label --generate", "two kinds of answer"),
    ],
)
def test_bad_input_is_named_before_a_model_is_loaded(columns, options, message, run):
    save(columns, "rows.jsonl")
    error = run(f"train --model ./absent --data rows.jsonl --output p {options}", 1).err
    assert re.search(message, error), error


def test_every_task_is_asked_of_a_row_that_names_none(run):
    save({"text": TEXTS, "mood": ["up", "down"] * 6, "tags": SETS, "entities": SPANS}, "rows.jsonl")
    alone = {}
    for name, threshold in [("mood", "--threshold 1"), ("tags", ""), ("entities", "")]:
        train = f"train --model gpt2 --data rows.jsonl --template {{text}} --steps 1 {threshold}"
        run(f"{train} --target {name} --output {name}")
        lines = run(f"predict --prompt {name} --data rows.jsonl").out.splitlines()
        alone[name] = [json.loads(line)["prediction"] for line in lines]
    assert alone["mood"] == [None] * 12

    predict = "predict --prompt mood --prompt tags --prompt entities --data rows.jsonl"
    rows = [json.loads(line) for line in run(f"{predict} --probabilities").out.splitlines()]
    assert {name: [row["prediction"][name] for row in rows] for name in alone} == alone
    assert rows[0]["probabilities"]["tags"].keys() == {"card", "fee"}

    run(f"{predict} --probabilities --output out.csv")
    table = read_rows("out.csv")
    assert [row["prediction of entities"] for row in table] == alone["entities"]
    assert [row["prediction of tags"] for row in table] == alone["tags"]
    assert table[0]["prediction of mood"] == ""
    assert float(table[0]["probability of mood: up"]) == rows[0]["probabilities"]["mood"]["up"]

    lowered = run(f"{predict} --threshold 0.01").out.splitlines()
    assert json.loads(lowered[0])["prediction"]["mood"] in ("up", "down")
