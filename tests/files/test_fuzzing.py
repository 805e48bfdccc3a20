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
from softprompt.files.quantization import round_to_bits

many = settings(max_examples=3 * settings().max_examples)
ODD = st.sampled_from(
    [10**30, -1, 0, 2, "", "{soft:9}{text}", "{mask}{text}", "\ud800", "\0", "up"]
)
VALUES = st.recursive(
    ODD | st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda item: (
        st.lists(item, max_size=3) | st.dictionaries(st.text(max_size=3), item, max_size=2)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module", params=[32, 4], ids="{} bits".format)
def saved(request, tmp_path_factory):
    model, path = tiny.model("gpt2"), tmp_path_factory.mktemp("fuzz") / "good"
    task = tiny.MOOD.replace(demonstrations=tiny.moods(2), generation={"num_beams": 2})
    model.add_task("mood", task, sp.PromptTuning(2))
    file = model.prompt_file("mood")
    if request.param < 32:
        embeddings = round_to_bits(file.tensors["embeddings"], request.param)
        file = file.with_members([{"embeddings": embeddings}])
    file.write(path)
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


def key_paths(value, parent=()):
    """The keys and indices that lead to each value inside nested JSON."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*parent, key)
        yield from key_paths(value[key], (*parent, key))


@many
@given(data=st.data())
def test_any_value_anywhere_in_a_header(saved, data):
    model, good, changed = saved
    header = header_of(good)
    options = [("task", name) for name in vars(tiny.MOOD)]
    *above, key = data.draw(st.sampled_from([*key_paths(header), ("members",), *options]))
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
