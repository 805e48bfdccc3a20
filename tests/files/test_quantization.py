"""Rounding is idempotent, and a file stores every tensor exactly, in the fewest bits that do."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file, save_file
from saved import header_of

import softprompt as sp
from softprompt.files import tensors
from softprompt.files.prompt_file import PromptFile
from softprompt.files.quantization import round_to_bits

FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)
MATRICES = arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=FINITE)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD, sp.PrefixTuning(4))
    return model, model.prompt_file("mood"), tmp_path_factory.mktemp("bits") / "prompt"


def rounded(file, bits):
    arrays = {name: round_to_bits(tensor, bits) for name, tensor in file.tensors.items()}
    return replace(file, tensors=arrays)


def test_each_vector_has_its_own_scale():
    tensor = np.array([[7, -2.4, 0.6], [-56, 11, 0], [0, 0, 0]], np.float32)
    assert round_to_bits(tensor, 4).tolist() == [[7, -2, 1], [-56, 8, 0], [0, 0, 0]]


@pytest.mark.parametrize(("bits", "max_code"), [(8, 127), (4, 7)])
def test_rounding_errs_by_half_a_step_and_only_once(bits, max_code):
    rng = np.random.default_rng(0)
    magnitudes = 10 ** rng.uniform(-20, 20, (50_000, 1))
    tensor = (rng.normal(size=(50_000, 4)) * magnitudes).astype(np.float32)
    once = round_to_bits(tensor, bits)
    step = np.abs(tensor).max(-1, keepdims=True) / max_code
    assert (np.abs(once - tensor) <= 0.502 * step).all()
    assert round_to_bits(once, bits).tobytes() == once.tobytes()


@given(matrix=MATRICES, bits=st.sampled_from([4, 8, 32]), num_members=st.integers(1, 2))
def test_saving_never_changes_a_bit(prefix, matrix, bits, num_members):
    _, file, path = prefix
    if bits < 32:
        matrix = round_to_bits(matrix, bits)
    file.with_members([{"embeddings": np.asfortranarray(matrix)}] * num_members).write(path)
    members = PromptFile.read(path).members
    assert [member["embeddings"].tobytes() for member in members] == [
        matrix.tobytes()
    ] * num_members
    assert bits == 32 or load_file(path)["embeddings"].itemsize == 1


@pytest.mark.parametrize("bits", [8, 4])
def test_a_rounded_prompt_takes_few_bits_and_answers_the_same(prefix, bits):
    model, file, path = prefix
    model.load_task(rounded(file, bits), "in memory", replace=True)
    model.save_task("in memory", path)
    model.load_task(path, "from file", replace=True)
    stored = load_file(path)
    assert stored["prefix.decoder"].nbytes == file.num_parameters * bits // 8
    assert stored["prefix.decoder.scales"].shape == (2, 2, 4, 4)
    expected = model.predict_proba(tiny.TEXTS, "in memory")
    assert model.predict_proba(tiny.TEXTS, "from file") == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prefix.decoder.scales": None}, "to be U16"),
        ({"prefix.decoder.scales": np.ones(4, np.uint16)}, "to be U16"),
        ({"prefix.decoder.scales": np.ones((2, 2, 4, 4), np.float32)}, "to be U16"),
        ({"prefix.decoder.scales": np.full((2, 2, 4, 4), 0x7F7F, np.uint16)}, "infinity"),
        ({"prefix.decoder": None}, "no prompt has"),
        ({"prefix.decoder": np.ones((2, 2, 4, 4, 8), np.float32)}, "no prompt has"),
        ({"prefix.decoder": np.ones((2, 2, 4, 4, 8), np.int16)}, "F32, I8 or U8"),
        ({"prefix.decoder": np.ones((2, 2, 4, 4, 8), np.uint8)}, "shape"),
    ],
)
def test_codes_and_scales_that_do_not_fit_are_refused(prefix, changes, message, tmp_path):
    model, file, _ = prefix
    good, bad = tmp_path / "good", tmp_path / "bad"
    rounded(file, 8).write(good)
    stored = {name: t for name, t in (load_file(good) | changes).items() if t is not None}
    save_file(stored, bad, {"softprompt": json.dumps(header_of(good))})
    with pytest.raises(sp.SoftpromptError, match=message):
        model.load_task(bad, "bad")


def test_the_limit_counts_values_as_fp32(prefix, monkeypatch):
    _, file, path = prefix
    rounded(file, 4).write(path)
    monkeypatch.setattr(tensors, "MAX_TENSOR_BYTES", 4 * file.num_parameters - 1)
    for attempt in (lambda: PromptFile.read(path), file.check_size):
        with pytest.raises(sp.SoftpromptError, match="over the limit"):
            attempt()
