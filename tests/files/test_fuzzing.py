"""Whatever a stranger's file holds, it works or is refused by name."""

import json
import warnings
from functools import reduce
from operator import getitem

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from saved import header_of

import softprompt as sp

many = settings(max_examples=5 * settings().max_examples)
ODD = st.sampled_from(
    [10**30, -1, 0, 2, "", "{soft:9}{text}", "{mask}{text}", "\ud800", "\0", "up"]
)
VALUES = st.recursive(
    ODD | st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda own: st.lists(own, max_size=3) | st.dictionaries(st.text(max_size=3), own, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = tiny.model("gpt2"), tmp_path_factory.mktemp("fuzz") / "good"
    task = tiny.MOOD.replace(demonstrations=tiny.moods(2), generation={"num_beams": 2})
    model.add_task("mood", task, sp.PromptTuning(2))
    model.save_task("mood", path)
    return model, path, path.with_name("changed")


def works_or_is_refused(model, path):
    with warnings.catch_warnings(action="ignore"):
        try:
            model.load_task(path, "loaded", replace=True)
        except sp.SoftpromptError as error:
            return path.name in str(error)
        try:
            return len(model.predict(["a cat"], "loaded", max_new_tokens=2)) == 1
        except sp.SoftpromptError:  # The task may now want other columns.
            return True


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [own for key in keys for own in [(*path, key), *places(value[key], (*path, key))]]


@many
@given(data=st.data())
def test_any_value_anywhere_in_a_header(saved, data):
    model, good, changed = saved
    header = header_of(good)
    options = [("task", name) for name in vars(tiny.MOOD)]
    *above, key = data.draw(st.sampled_from([*places(header), ("members",), *options]))
    reduce(getitem, above, header)[key] = data.draw(VALUES)
    save_file(load_file(good), changed, {"softprompt": json.dumps(header)})
    assert works_or_is_refused(model, changed)


@many
@given(data=st.data())
def test_any_damage_to_a_files_bytes(saved, data):
    model, good, changed = saved
    content = bytearray(good.read_bytes())
    at, size = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 4))
    content[at : at + size] = data.draw(st.binary(min_size=size, max_size=size) | st.just(b""))
    changed.write_bytes(content)
    assert works_or_is_refused(model, changed)


FORMS = [
    "{}.location",
    "{}.inventory",
    "{}.carrier",
    "{}({})",
    "{}({}, {})",
    "[{}, {}]",
    "({} == {})",
]
FORMS += ["{}.append({})", "{}.remove({})", "{}(x={})", "{}(*{})", "{}[{}]", "({} is not {})"]
