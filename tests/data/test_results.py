"""Predictions written as a table."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from softprompt.data.results import decode_cell, encode_cell

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


def test_no_text_in_a_written_table_is_a_formula(run):
    texts = ["=1+1", "+a", " @a", "-a", "\ta", "-1.5", "a=b"]
    rows = [{"text": text, "=name": "", "prediction": "mine"} for text in texts]
    Path("a.json").write_text(json.dumps(rows))
    run("write --model gpt2 --template {text} --labels @up=good down=bad --output p")
    run("predict --prompt p --data a.json --probabilities --output out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["text"] for row in written] == ["'" + text for text in texts[:5]] + texts[5:]
    for row in written:
        assert (row["'=name"], row["earlier prediction"]) == ("", "mine")
        assert row["prediction"] == ("'@up" if float(row["probability of @up"]) > 0.5 else "down")


PIECES = st.sampled_from(["'", "=", "-", "1", " ", "\t", "a", '[ "a" ]', '["a"]', "{  }"])
TEXTS = st.lists(PIECES, max_size=3).map("".join)


@given(st.lists(TEXTS | st.lists(TEXTS, max_size=2) | st.dictionaries(TEXTS, st.integers())))
def test_a_cell_gives_back_its_text_list_or_dict(values):
    assert [decode_cell(encode_cell(value)) for value in values] == values


def test_a_list_is_valid_json_and_a_text_that_holds_json_is_left_alone():
    assert json.loads(encode_cell(["a", "b"])) == ["a", "b"]
    assert encode_cell('["a", "b"]') == '["a", "b"]'
    assert encode_cell('[ "a", "b" ]') == """'[ "a", "b" ]"""


@pytest.mark.parametrize("table", ["out.csv", "out.tsv"])
def test_a_written_table_is_read_back_as_its_input(run, table):
    rows = [
        {"text": "    return x", "options": ["+", "-"], "label": "+"},
        {"text": "'=1+1", "options": ["-", "@a", "b"], "label": "@a"},
    ]
    Path("in.json").write_text(json.dumps(rows))
    run("write --model gpt2 --template {text} --choices options --output p")
    run(f"predict --prompt p --data in.json --output {table}")

    again = run(f"predict --prompt p --data {table}").out.splitlines()
    for row, answered in zip(rows, map(json.loads, again), strict=True):
        assert answered.items() >= row.items()
        assert answered["earlier prediction"] == answered["prediction"]
    evaluate = "evaluate --prompt p --data"
    assert run(f"{evaluate} {table}").out == run(f"{evaluate} in.json").out
