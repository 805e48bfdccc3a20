import json
import re
from itertools import combinations
from pathlib import Path

import pytest
import tiny
from tiny import write

from softprompt.data.sources import read_rows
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
    assert shown.count("KB") == 3 and shown.count(", entities {") == 3
    assert PromptFile.read(Path("kept/entities.safetensors")).task.extract == "text"


def test_the_demos_tickets_can_be_copied_and_hold_no_near_duplicates(run):
    run("demo --save-data tickets.jsonl")
    rows = read_rows("tickets.jsonl")
    words = [set(re.findall(r"\w+", row["text"].lower())) for row in rows]
    assert len(rows) == 320
    assert max(len(a & b) / len(a | b) for a, b in combinations(words, 2)) < 0.4
    Path("mine.jsonl").write_text("mine")
    assert "something else" in run("demo --save-data mine.jsonl", 1).err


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


def numbered_rows(labels, count):
    return [{"text": f"row {n}", "label": labels[n % len(labels)]} for n in range(count)]


def test_a_share_is_held_out_unless_rows_are_few_or_it_is_turned_off(run):
    write(Path("many.csv"), numbered_rows(["up", "up", "up", "down"], 80))
    for options, training_rows in [("", 64), ("--hold-out 0.5", 40), ("--hold-out 0", 80)]:
        shown = run(f"{TRAIN} --data many.csv --output p {options}")
        assert PromptFile.read(Path("p")).run["training_rows"] == training_rows
        has_score = bool(re.search(r"accuracy .*untrained.*commonest answer 0\.750", shown.err))
        assert has_score == ("best" in json.loads(shown.out)) == (training_rows < 80)
    assert "too few" in run(f"{TRAIN} --output p").err
    assert "settles" in run(f"{TRAIN} --output p --hold-out 0.1 --validation data.csv", 1).err


def test_a_further_label_is_added_unless_it_may_be_a_slip(run):
    run(f"{TRAIN} --label-vectors --balanced --output old")
    write(Path("more.csv"), numbered_rows(["up", "down", "level_off"], 9))
    assert "'level_off' added" in run(f"{TRAIN} --data more.csv --start old --output new").err
    assert PromptFile.read(Path("new")).task.verbalizer == {
        "down": ("down",),
        "up": ("up",),
        "level_off": ("level off",),
    }
    write(Path("slip.csv"), numbered_rows(["up", "down", "dwon"], 4))
    line = f"{TRAIN} --data slip.csv --start old --output new"
    assert re.search(r"line 4: 'dwon'.*\n  --labels dwon", run(line, 1).err)
    run(f"{line} --labels dwon")


def test_the_report_and_the_threshold_for_a_wanted_accuracy(run):
    write(Path("data.csv"), numbered_rows(["up", "up", "down"], 30))
    run(f"{TRAIN} --output p")
    evaluate = "evaluate --prompt p --data data.csv"
    plain = run(evaluate).out
    assert run(f"{evaluate} --plot report.png").out == plain
    assert Path("report.png").read_bytes()[1:4] == b"PNG"
    assert "precision" in run(f"{evaluate} --report").out
    assert json.loads(run(f"{evaluate} --report json").out)["metrics"] == json.loads(plain)

    wanted = json.loads(plain)["accuracy"] - 0.01
    threshold = json.loads(run(f"{evaluate} --wanted-accuracy {wanted}").out)["threshold"]
    scores = json.loads(run(f"{evaluate} --threshold {threshold}").out)
    assert scores["answered_accuracy"] >= wanted


def test_the_defaults_suit_the_backbone(run):
    for part in tiny.backbone("mamba"):
        part.save_pretrained("mamba")
    masked_lm, tokenizer = tiny.backbone("bert")
    for part in (masked_lm.base_model, tokenizer):
        part.save_pretrained("sentence")
    assert "can't take a prefix" in run(f"{TRAIN} --model mamba --output p").err
    assert PromptFile.read(Path("p")).method == "PromptTuning"
    run(f"{TRAIN} --model sentence --output p")
    assert PromptFile.read(Path("p")).task.template == "{text}"


def test_a_further_run_is_not_scored_on_rows_that_the_first_may_have_learned(run):
    write(Path("data.csv"), numbered_rows(["up", "down"], 80))
    run(f"{TRAIN} --output old --hold-out 0")
    shown = run(f"{TRAIN} --start old --output new")
    assert "best" not in json.loads(shown.out) and "--validation" in shown.err
    assert PromptFile.read(Path("new")).run["training_rows"] == 80
    assert "best" in json.loads(run(f"{TRAIN} --start old --output new --hold-out 0.2").out)


def test_validation_rows_that_are_trained_on_are_counted(run):
    write(Path("data.csv"), numbered_rows(["up", "down"], 8))
    write(Path("dev.csv"), numbered_rows(["up", "down"], 12))
    assert "8 of the 12 validation rows" in run(f"{TRAIN} --validation dev.csv --output p").err


def test_a_prompt_written_with_no_data_names_no_column(run):
    assert "Answer:   free text" in run("write --model gpt2 --template {text} --output p").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--start old --no-label-vectors", "--start already settles --no-label-vectors"),
        ("--hold-out 0 --validation data.csv", "--hold-out already settles --validation"),
    ],
)
def test_an_option_that_turns_something_off_is_not_ignored(options, message, run):
    assert message in run(f"{TRAIN} --output p {options}", 1).err


def test_macro_f1_can_be_asked_of_a_task_with_one_label_a_row(run):
    write(Path("data.csv"), numbered_rows(["up", "up", "down"], 12))
    line = f"{TRAIN} --hold-out 0.5 --output p --metric"
    macro, plain = (json.loads(run(f"{line} {name}").out)["best"] for name in ("macro_f1", "f1"))
    assert macro["macro_f1"] == plain["f1"]
