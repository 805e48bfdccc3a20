"""`predict` checks its rows first, resumes, and leaves only its output behind."""

import json
from pathlib import Path

import pytest
import tiny

import softprompt as sp
from softprompt.cli import predict
from softprompt.files.atomic import lock_output

COMMAND = "predict --prompt mood --data rows.csv --probabilities"
TEXTS = [f"{number} {tiny.TEXTS[number % 5]}" for number in range(10)]


class Spy:
    """Records the texts that the model answers, and can interrupt it as Ctrl-C does."""

    def __init__(self):
        self.texts = []
        self.interrupt_at = None

    def notice(self, rows):
        texts = [row["text"] for row in rows]
        if self.interrupt_at in texts:
            self.interrupt_at = None
            self.texts.clear()
            raise KeyboardInterrupt
        self.texts += texts


def write_texts(texts):
    tiny.write(Path("rows.csv"), [{"text": text} for text in texts])


def files_in_output_folder():
    return sorted(path.name for path in Path("out").iterdir())


@pytest.fixture
def spy(run, monkeypatch):
    run("write --model gpt2 --template {text} --labels good bad --output mood")
    write_texts(TEXTS)
    spy, answer = Spy(), sp.PromptModel.answer

    def watched_answer(model, rows, *args, **options):
        spy.notice(rows)
        return answer(model, rows, *args, **options)

    monkeypatch.setattr(predict, "CHUNK_SIZE", 3)
    monkeypatch.setattr(sp.PromptModel, "answer", watched_answer)
    return spy


@pytest.mark.parametrize("output", ["", "--output out/o.jsonl"])
def test_a_bad_last_row_is_found_before_the_model_is_loaded(run, spy, output):
    rows = [{"text": text} for text in TEXTS] + [{"body": "no text"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run(f"predict --prompt mood --data rows.jsonl --model ./absent {output}", 1)
    assert "line 11: expected the column 'text'" in result.err
    assert not result.out and not list(Path().glob("out/*"))


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv"])
@pytest.mark.parametrize(("bytes_lost", "rows_kept"), [(0, 6), (1, 3), (40, 3), (10**6, 0)])
def test_an_interrupted_run_resumes_to_the_same_bytes(run, spy, name, bytes_lost, rows_kept):
    output, progress = Path("out", name), Path("out", f"{name}.progress")
    run(f"{COMMAND} --output {output}")
    expected = output.read_bytes()
    output.write_text("earlier")

    spy.interrupt_at = TEXTS[7]
    assert "again to resume" in run(f"{COMMAND} --output {output}", 130).err
    assert output.read_text() == "earlier"
    assert files_in_output_folder() == [name, progress.name]
    if bytes_lost:  # As when the process is killed while it appends.
        progress.write_bytes(progress.read_bytes()[:-bytes_lost])

    run(f"{COMMAND} --output {output}")
    assert spy.texts == TEXTS[rows_kept:]
    assert output.read_bytes() == expected
    assert files_in_output_folder() == [name]


@pytest.mark.parametrize(
    ("change", "rows_kept"),
    [
        (lambda run: write_texts([*TEXTS[:4], "mended", *TEXTS[5:]]), 3),
        (lambda run: write_texts(TEXTS[:3]), 3),
        (lambda run: run("write --model gpt2 --template {text} --labels yes no --output mood"), 0),
    ],
)
def test_only_answers_that_would_be_the_same_are_reused(run, spy, change, rows_kept):
    spy.interrupt_at = TEXTS[7]
    run(f"{COMMAND} --output out/o.jsonl", 130)
    change(run)
    run(f"{COMMAND} --output out/o.jsonl")
    answered = list(spy.texts)
    lines = Path("out/o.jsonl").read_text()
    assert answered == [json.loads(line)["text"] for line in lines.splitlines()[rows_kept:]]
    assert lines == run(COMMAND).out


def test_other_options_start_again(run, spy):
    spy.interrupt_at = TEXTS[7]
    run(f"{COMMAND} --output out/o.jsonl", 130)
    run("predict --prompt mood --data rows.csv --output out/o.jsonl")
    assert spy.texts == TEXTS


def test_data_that_changes_between_the_readings_is_refused(run, spy, monkeypatch):
    open_prompts = predict.open_prompts

    def open_while_data_shrinks(*args):
        write_texts(TEXTS[:6])
        return open_prompts(*args)

    monkeypatch.setattr(predict, "open_prompts", open_while_data_shrinks)
    assert "changed while" in run(f"{COMMAND} --output out/o.jsonl", 1).err
    assert files_in_output_folder() == ["o.jsonl.progress"]


def test_an_output_in_use_and_a_users_file_are_left_alone(run, spy):
    with lock_output(Path("o.csv")):
        assert "Another run" in run(f"{COMMAND} --output o.csv", 1).err
    Path("o.csv.progress").write_text("my notes")
    assert "holds something else" in run(f"{COMMAND} --output o.csv", 1).err
    assert Path("o.csv.progress").read_text() == "my notes" and not spy.texts


def test_a_table_has_the_columns_that_only_late_rows_have(run, spy):
    rows = [{"text": text} for text in TEXTS] + [{"text": "last", "note": "late"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("predict --prompt mood --data rows.jsonl --output o.csv")
    lines = Path("o.csv").read_text("utf-8-sig").splitlines()
    assert lines[0] == "text,prediction,note"
    assert lines[1].endswith(",") and lines[-1].endswith(",late")
