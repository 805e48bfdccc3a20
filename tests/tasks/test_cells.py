import io
import json

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from softprompt.tasks.cells import parse_nested


def through_pandas(value):
    text = pandas.DataFrame({"cell": [value]}).to_csv(index=False)
    return pandas.read_csv(io.StringIO(text), dtype=str)["cell"][0]


@given(st.lists(st.text(), max_size=30))
def test_words_come_back_from_json_and_from_pandas(words):
    assert parse_nested(json.dumps(words)) == words
    assert parse_nested(through_pandas(words)) == words
    assert parse_nested(through_pandas(np.array(words, dtype=object))) == words


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([0, 1, -1]), [0, 1, -1]),
        (np.array([0.0, 1.0]), [0.0, 1.0]),
        ([np.str_("a"), np.int64(3)], ["a", 3]),
        (np.array([{"start": 0}, {"start": 2}]), [{"start": 0}, {"start": 2}]),
        (
            {"text": np.array(["a", "b"]), "at": np.array([8], dtype="int32")},
            {"text": ["a", "b"], "at": [8]},
        ),
    ],
)
def test_arrays_come_back_as_lists(value, expected):
    assert parse_nested(through_pandas(value)) == expected


@pytest.mark.parametrize(
    "cell",
    ["card;fee", "[urgent] call [me]", "[0 1 ... 1 0]", "{'a'}", "[print(1)]", "[" * 999 + "']", 3],
    ids=range(7),
)
def test_anything_else_stays_as_it_is(cell):
    assert parse_nested(cell) == cell
