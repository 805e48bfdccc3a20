"""Data as people save it, through `train`, `predict` and `evaluate`."""

import csv
import json
from pathlib import Path

import datasets
import openpyxl
import pandas
import pytest
import tiny

import softprompt as sp
from softprompt.data.data_file import DataFile
from softprompt.data.sources import read_rows

pytestmark = pytest.mark.filterwarnings("default::softprompt.SoftpromptWarning")
LABELS = ["NA", "None", "007", "1.0", "true"]
CLEAN = [["text", "label"], *([f"{n}, a cat; é", LABELS[n % 5]] for n in range(10))]
STYLES = {
    "clean": CLEAN,
    "blank rows": [*CLEAN[:3], [None, None], *CLEAN[3:], [None, None]],
    "capitals": [
        [" Text", "LABEL "],
        *CLEAN[1:-2],
        *([a, f" {b.upper()} "] for a, b in CLEAN[-2:]),
    ],
    "a title": [["My data", None], [None, None], *CLEAN],
}


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    book.save(path)
    return book


def save(name, lines):
    frame = pandas.DataFrame(lines[1:], columns=lines[0], dtype=object)
    if name.endswith("sv"):
        separator = {"commas.csv": ",", "semicolons.csv": ";", "a.tsv": "\t"}[name]
        with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(lines)
    elif name == "a.xlsx":
        workbook(name, [["Notes"], ["none"]], lines)
    elif name == "a.parquet":
        frame.to_parquet(name)
    else:
        text = frame.to_json(orient="records", lines=name == "a.jsonl")
        Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")


def results(run, name):
    words = " ".join(map("{}={}".format, LABELS, ["a", "cat", "dog", "good", "bad"]))
    task = f"--template {{text}} --labels {words} --length 2"
    run(f"train --model gpt2 --data {name} {task} --steps 1 --output p")
    lines = run(f"predict --prompt p --data {name} --probabilities").out.splitlines()
    answers = [(next(iter(row.values())), row["probabilities"]) for row in map(json.loads, lines)]
    return answers, run(f"evaluate --prompt p --data {name}").out


@pytest.mark.parametrize(
    "name", ["commas.csv", "semicolons.csv", "a.tsv", "a.xlsx", "a.json", "a.jsonl", "a.parquet"]
)
def test_every_format_gives_the_clean_files_result(name, run):
    save("commas.csv", CLEAN)
    expected = results(run, "commas.csv")
    assert [text for text, _ in expected[0]] == [text for text, _ in CLEAN[1:]]
    for style, lines in STYLES.items():
        if style != "a title" or name.endswith(("sv", "xlsx")):
            save(name, lines)
            assert results(run, name) == expected, style


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    book = workbook(tmp_path / "a.xlsx", [list("abcde"), [7, 1, True, 2.5, None]])
    book.worksheets[1]["A2"].number_format, book.worksheets[1]["B2"].number_format = "000", "0.0"
    book.save(tmp_path / "a.xlsx")
    [row] = read_rows(tmp_path / "a.xlsx")
    assert list(row.values()) == ["007", "1.0", "true", "2.5", ""]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([CLEAN, CLEAN], "several sheets"),
        ([[*CLEAN, ["=A2", "NA"]]], "cell A12: a formula"),
        ([[*CLEAN, ["a", "NA", "b"]]], "row 12: a cell lies past"),
    ],
)
def test_an_ambiguous_workbook_is_refused(sheets, message, tmp_path):
    workbook(tmp_path / "a.xlsx", *sheets)
    with pytest.raises(sp.SoftpromptError, match=message):
        read_rows(tmp_path / "a.xlsx", CLEAN[0])


def test_a_sheet_can_be_named(tmp_path):
    workbook(tmp_path / "a.xlsx", CLEAN, CLEAN[:3])
    assert len(read_rows(DataFile(tmp_path / "a.xlsx", sheet="Sheet2"))) == 2


def test_unlabelled_rows_are_answered_but_not_trained_on_or_scored(run):
    data = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [0, 1, -1] * 2})
    data.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet("a.parquet")
    left_out = "Left out 2 unlabelled rows"
    assert left_out in run("train --model gpt2 --data a.parquet --steps 1 --output p").err
    assert left_out in run("evaluate --prompt p --data a.parquet").err
    lines = run("predict --prompt p --data a.parquet").out.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["no", "yes", -1] * 2


def test_class_labels_in_parquet_and_whole_numbers(run):
    rows = [{"text": text, "label": n % 2} for n, text in enumerate(tiny.TEXTS)]
    data = datasets.Dataset.from_list(rows)
    data.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet("named.parquet")
    assert "'no', 'yes'" in run("write --model gpt2 --data named.parquet --output p").err
    pandas.DataFrame(rows).astype({"label": float}).to_csv("floats.csv", index=False)
    run("write --model gpt2 --template {text} --labels 0=no 1=yes --output p")
    named, floats = (
        run(f"evaluate --prompt p --data {n}") for n in ("named.parquet", "floats.csv")
    )
    assert named.out == floats.out


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'text\na\n""\n\nb\n', ["a", "", "b"]),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', ["a", None]),
        ("a.csv", "sentence\nhello\nText\nhi\n", ["hello", "Text", "hi"]),
        ("a.csv", "ticket,topic\na,b\nc,d\n\ne,label\nf,g\n", ["a", "c", "e", "f"]),
        ("a.csv", "review,mood\n\na,up\nb,up\n", ["a", "b"]),
        ("a.csv", "By,Ann\nOn,Monday\n\ntext,label\na,b\n", ["a"]),
    ],
)
def test_no_row_is_taken_for_a_blank_or_a_title(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    rows = read_rows(tmp_path / name, ["text", "label"])
    assert [next(iter(row.values())) for row in rows] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "By,Ann\n\nreview,mood\na,b\n", "line 1.*a title or the header"),
        ("a.csv", "review,label\na,b\ntext,label\nc,d\n", "line 3.*look like rows"),
        ("a.csv", "text,label\na,b\ntext,label\nc,d\n", "line 3: the header comes again"),
        ("a.tsv", 'text\tlabel\n"so\tup\nbad"\tdown\n', "line 2.*one cell or several rows"),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": "b"}}', "orient='records'"),
    ],
)
def test_an_ambiguous_file_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(sp.SoftpromptError, match=message):
        read_rows(tmp_path / name, ["text", "label"])
