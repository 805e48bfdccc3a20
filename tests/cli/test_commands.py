import json
import re

import pytest
import tiny
from tiny import write

from softprompt.files.prompt_file import PromptFile

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")


TRAIN = "train --model gpt2 --data data.csv --steps 3"


def test_train_predict_and_evaluate(run, tmp_path):
    shown = run(f"{TRAIN} --validation data.csv --output mood.safetensors")
    assert r"'Text: {text}\nLabel:'" in shown.err and "'down', 'up'" in shown.err
    scores = json.loads(run("evaluate --prompt mood.safetensors --data data.csv").out)
    assert scores["accuracy"] == json.loads(shown.out)["best"]["accuracy"]

    run(
        f"{TRAIN} --target target --generate --method p-tuning "
        f"--template {{soft:2}}{{text}}{{soft:1}} --output echo.safetensors"
    )
    assert PromptFile.read(tmp_path / "echo.safetensors").length == 3
    rows = [{"task": task, "text": text} for text in tiny.TEXTS for task in ("mood", "Echo")]
    write(tmp_path / "mixed.csv", rows)
    predict = "predict --data mixed.csv --max-new-tokens 4 --prompt"
    run(f"{predict} mood.safetensors --prompt echo.safetensors --probabilities --output out.jsonl")
    mixed = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [row["text"] for row in mixed] == [row["text"] for row in rows]
    assert mixed[0]["probabilities"].keys() == {"up", "down"}
    for first, name in enumerate(["mood", "echo"]):
        alone = [
            json.loads(line) for line in run(f"{predict} {name}.safetensors").out.split("\n")[:-1]
        ]
        assert [r["prediction"] for r in alone[first::2]] == [
            r["prediction"] for r in mixed[first::2]
        ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --output data.csv", "overwrite"),
        (f"{TRAIN} --output x --target nope", "data.csv, line 2: expected the column 'nope'"),
        (f"{TRAIN} --output x --labels up sideways", "data.csv, line 3: .*'down'"),
        (f"{TRAIN} --output x --data none.csv", "Can't read none.csv"),
        (f"{TRAIN} --output x --model no/such-model", "Can't load the model 'no/such-model'"),
        ("predict --prompt data.csv --data data.csv", "not a prompt file"),
    ],
)
def test_a_mistake_is_one_line(run, line, message):
    shown = run(line, status=1)
    assert not shown.out
    assert re.match(f"error: .*{message}", shown.err.splitlines()[-1])


def test_the_demo(run):
    shown = run("demo --model gpt2 --steps 2 --output kept").out
    assert shown.count("KB") == 2 and shown.count("->") >= 4


def test_write_and_compare(run, tmp_path):
    write(tmp_path / "pool.csv", tiny.moods(6))
    task = "--model gpt2 --template {text} --labels up=good down=bad"
    run(
        f"write {task} --data pool.csv --shots 2 --order --calibrate --instruction Say --output few"
    )
    saved = PromptFile.read(tmp_path / "few").task
    assert (len(saved.demonstrations), saved.calibrate, saved.instruction) == (2, True, "Say")
    accuracy = json.loads(run("evaluate --prompt few --data data.csv").out)["accuracy"]
    line = (
        f"compare {task} --template it:{{text}} --data data.csv --prompt few --shots 0 2 --sets 2"
    )
    table = run(f"{line} --pool pool.csv --plot box.svg").out.splitlines()
    assert [row.split()[4] for row in table[1:]] == ["1", "4", "1", "4", "1"]
    assert float(table[-1].split()[0]) == pytest.approx(accuracy, abs=1e-3)
    assert "2-shot" in (tmp_path / "box.svg").read_text()
    assert "other than" in run(f"{line} --pool data.csv", 1).err


@pytest.mark.parametrize("how", ["--method prompt --length 2", "--method none", "--tune tuned"])
def test_search(run, how, stand_ins):
    line = "search --model gpt2 --data data.csv --template {text} --steps 2 --templates 1 --words 2"
    shown = run(f"{line} --validation data.csv {how} --output best.safetensors")
    scores = json.loads(run("evaluate --prompt best.safetensors --data data.csv").out)
    tried = [float(score) for score in re.findall(r"accuracy (\S+),", shown.err)]
    assert (
        scores["accuracy"] == json.loads(shown.out)["accuracy"] == pytest.approx(max(tried), 0.01)
    )


def test_transfer_from_a_folder(run):
    run(f"{TRAIN} --output library/old.safetensors")
    shown = run(f"{TRAIN} --target target --transfer library --output new.safetensors")
    assert "library/old.safetensors, the most similar" in shown.err


def test_choices_and_a_scale(run, tmp_path):
    write(tmp_path / "data.csv", [{"text": "a", "x": "cat", "y": "dog", "label": "1"}] * 3)
    assert "'Text: {text}\\nLabel:'" in run(f"{TRAIN} --choices x y --output pick").err
    run(f"{TRAIN} --template {{text}} --scale 0=no 2=yes --output rate")
    picked, rated = (
        json.loads(run(f"predict --prompt {name} --data data.csv").out.split("\n")[0])["prediction"]
        for name in ("pick", "rate")
    )
    assert picked in ("cat", "dog") and 0 < rated < 2
