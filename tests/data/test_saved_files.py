"""Data as people save it, through `train`, `predict` and `evaluate`."""

import csv
import json
from pathlib import Path

import datasets
import numpy as np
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
        ("a.json", '{"text": {"x": "a"}, "label": {"x": "b"}}', "orient='records'"),
        ("a.csv", "text,label\na,b\n(1 row)\n", r"line 3: .* Remove '\(1 row\)' if it is a note"),
    ],
)
def test_an_ambiguous_file_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(sp.SoftpromptError, match=message):
        read_rows(tmp_path / name, ["text", "label"])


@pytest.mark.parametrize("orient", [None, "split", "index", "table"])
def test_every_form_of_pandas_json_that_names_its_columns(orient, tmp_path):
    frame = pandas.DataFrame(CLEAN[1:], columns=CLEAN[0])[::-1]
    frame.to_json(tmp_path / "a.json", orient=orient)
    rows = read_rows(tmp_path / "a.json")
    assert [[row[name] for name in CLEAN[0]] for row in rows] == frame.to_numpy().tolist()


def test_a_column_with_no_name_is_kept(tmp_path):
    pandas.DataFrame({"text": ["a", "b"]}, index=[7, 3]).to_csv(tmp_path / "a.csv")
    expected = [{"Unnamed: 0": "7", "text": "a"}, {"Unnamed: 0": "3", "text": "b"}]
    assert read_rows(tmp_path / "a.csv") == expected


def test_lines_of_text_are_told_to_name_their_column(tmp_path):
    (tmp_path / "a.txt").write_text("Refund\nMy app broke\n")
    with pytest.raises(sp.SoftpromptError, match="--columns text"):
        read_rows(tmp_path / "a.txt", ["text"])


def test_spacys_pairs_are_rows():
    pairs = [("Ann left", {"entities": [(0, 3, "person")]})]
    assert read_rows(pairs) == [{"text": "Ann left", "entities": [(0, 3, "person")]}]


@pytest.mark.parametrize("one", ["1.00", "1E+00", "1.000000000000000000e+00"])
def test_a_whole_number_in_any_format_is_that_flag_or_label(one):
    row = {"text": "a", "card": one, "fee": one.replace("1", "0"), "label": one}
    several = sp.Task("{text}", ["card", "fee"], "tags", multi_label=True)
    assert several.answers.reference(row) == ["card"]
    assert sp.Task("{text}", {0: "no", 1: "yes"}).answers.reference(row) == 1


def test_a_comma_in_a_number_is_read_where_the_scale_leaves_no_doubt():
    def read(cell, high):
        task = sp.Task("{text}", {0: "low", high: "high"}, regression=True)
        return task.answers.reference({"label": cell})

    assert [read("4,5", 5), read("1,500", 5), read("1,500.5", 9000)] == [4.5, 1.5, 1500.5]
    with pytest.raises(sp.SoftpromptError, match=r"1\.5 or 1500"):
        read("1,500", 9000)


@pytest.mark.parametrize("cell", ["", None])
def test_a_blank_label_is_told_how_to_be_left_out(cell):
    with pytest.raises(sp.SoftpromptError, match="--unlabelled ''"):
        sp.Task("{text}", ["up", "down"]).check_row({"text": "a", "label": cell})


def test_numpy_values_keep_their_meaning():
    day = np.datetime64("2020-01-01T00:00:00.000000000")
    assert read_rows([{"a": np.float32(0.1), "b": day}]) == [{"a": 0.1, "b": day}]
    assert read_rows({"a": np.array([0.1], np.float32)}) == [{"a": 0.1}]
