"""Training and predicting on two hosts that share a network link, and no folder."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from hosts import CHUNK_SIZE, Fault, two_hosts
from safetensors.torch import load_file

from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")

TRAIN = (
    "train --model gpt2 --data data.csv --validation data.csv --device cpu --steps 8"
    " --batch-size 5 --learning-rate 0.02 --bits 32 --output out"
)
PREDICT = "predict --prompt out --data data.csv --device cpu --probabilities --output out.jsonl"
INPUTS = {"gpt2", "data.csv"}


@pytest.fixture
def hosts(run, tmp_path):
    """Two hosts, each with its own copy of the model and the data."""
    with two_hosts(tmp_path) as hosts:
        for folder in hosts.folders:
            shutil.copytree("gpt2", folder / "gpt2")
            shutil.copy("data.csv", folder)
        yield hosts


@pytest.fixture
def hosts_with_prompt(hosts, run):
    run(TRAIN)
    for folder in hosts.folders:
        shutil.copy("out", folder)
    return hosts


def file_names(folder):
    return {path.name for path in folder.iterdir()}


def assert_failed(result, message):
    assert result.status == 1, result.err
    assert message in result.err
    assert "Traceback" not in result.err


def test_training_outlasts_lost_hosts_and_gives_the_prompt_of_one_process(hosts, run):
    first_folder, second_folder = hosts.folders
    first, _ = hosts.run(TRAIN, Fault("killed", 1, "forward", 3))
    assert_failed(first, "Lost contact")
    assert file_names(first_folder) == INPUTS | {"out.checkpoint"}
    assert file_names(second_folder) == INPUTS

    first, second = hosts.run(TRAIN, Fault("cut off", 1, "forward", 3))
    assert "Resuming after step 2" in first.err
    assert_failed(first, "Lost contact")
    assert_failed(second, "Lost contact")

    # The first host has no time to save, so the run goes back to its last regular checkpoint.
    _, second = hosts.run(f"{TRAIN} --checkpoint-seconds 0", Fault("killed", 0, "forward", 2))
    assert_failed(second, "Lost contact")

    first, second = hosts.launch(TRAIN)
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert "Resuming after step 5" in first.err
    assert file_names(first_folder) == INPUTS | {"out"}
    assert file_names(second_folder) == INPUTS
    assert second.out == ""

    alone = json.loads(run(TRAIN).out)
    assert json.loads(first.out)["best"] == pytest.approx(alone["best"], abs=1e-3)
    assert alone["best"]["step"] > 5
    torch.testing.assert_close(load_file(first_folder / "out"), load_file("out"), atol=1e-3, rtol=0)
    temperature = PromptFile.read(first_folder / "out").temperature
    assert temperature != 1
    assert temperature == pytest.approx(PromptFile.read(Path("out")).temperature, abs=0.02)


def test_predict_resumes_waits_for_a_slow_host_and_writes_one_ordered_file(hosts_with_prompt, run):
    hosts = hosts_with_prompt
    first_folder, second_folder = hosts.folders
    first, _ = hosts.run(PREDICT, Fault("killed", 1, "answer", 2))
    assert_failed(first, "Lost contact")
    assert file_names(first_folder) == INPUTS | {"out", "out.jsonl.progress"}

    first, second = hosts.run(PREDICT, Fault("slow", 1, "answer", 1))
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert f"Resuming after the {2 * CHUNK_SIZE} rows" in first.err
    assert file_names(first_folder) == INPUTS | {"out", "out.jsonl"}
    assert file_names(second_folder) == INPUTS | {"out"}

    run(PREDICT)
    lines = (first_folder / "out.jsonl").read_text().splitlines()
    expected_lines = Path("out.jsonl").read_text().splitlines()
    for row, expected in zip(map(json.loads, lines), map(json.loads, expected_lines), strict=True):
        assert row.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-4)
        assert row == expected


@pytest.mark.parametrize("command", [TRAIN, PREDICT], ids=["train", "predict"])
def test_a_host_with_other_data_or_none_stops_both(hosts_with_prompt, command):
    hosts = hosts_with_prompt
    data = hosts.folders[1] / "data.csv"
    tiny.write(data, tiny.moods()[::-1])
    for result in hosts.run(command):
        assert_failed(result, "Process 1 differs from process 0")

    data.unlink()
    first, second = hosts.run(command)
    assert_failed(first, "Lost contact")
    assert_failed(second, "data.csv")
    assert file_names(hosts.folders[0]) == INPUTS | {"out"}
