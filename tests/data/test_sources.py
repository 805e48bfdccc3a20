import gzip
import json

import datasets
import pandas
import pytest
import torch

import softprompt as sp
from softprompt.data.data_file import DataFile
from softprompt.data.sources import read_labelled_rows, read_rows

ROWS = [{"text": "a, b", "label": "NA"}, {"text": "é; c", "label": "007"}]


@pytest.mark.parametrize("wanted", [(), ("text", "label")])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"a, b",NA\né; c,007\n'),
        ("a.CSV", '\ufefftext;label\r\na, b;NA\r\n\r\n;\r\n"é; c";007'),
        ("a.csv", 'My data\n\n text , label \n"a, b", NA\né; c, 007\n'),
        ("a.csv", 'My data,,\ntext,label,\n"a, b",NA,\né; c,007,\n'),
        ("a.tsv", "text\tlabel\na, b\tNA\né; c\t007\n"),
        ("a.txt", "text\tlabel\na, b\tNA\né; c\t007\n"),
        ("a.csv", 'text,label\n"a, b", NA\né; c, 007\n'),
        ("a.json", json.dumps({"version": 1, "tags": ["x"], "data": ROWS}, indent=2)),
        ("a.json", json.dumps({"result": {"items": ROWS}})),
        ("a.json", json.dumps({"text": ["a, b", "é; c"], "label": ["NA", "007"]})),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_files_as_people_save_them(name, text, wanted, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_rows(tmp_path / name, wanted) == ROWS
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert read_rows(tmp_path / f"{name}.gz", wanted) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "advice", "options"),
    [
        ("a.csv", 'text,label\n"a, b",NA\né; c,007'.encode("cp1252"), "--encoding", "cp1252"),
        ("a.txt", "text\tlabel\na, b\tNA\né; c\t007".encode("utf-16"), "--encoding", "utf-16"),
        ("a.json", json.dumps({"x": [{}], "y": ROWS}).encode(), "--json-key", "y"),
    ],
)
def test_an_error_names_the_option_that_reads_the_file(name, content, advice, options, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sp.SoftpromptError, match=advice):
        read_rows(tmp_path / name)
    keyword = advice.removeprefix("--").replace("-", "_")
    assert read_rows(DataFile(tmp_path / name, **{keyword: options})) == ROWS


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        ("good,up\nbad,down\nfine,up\n", "'up' comes again"),
        ("good,5\nbad,1\nfine,3\n", "'5' is a number"),
        ("it was as good as new,up\nbad,down\nfine,level\n", "reads as a sentence"),
    ],
)
def test_a_table_with_no_header_loses_no_row(text, sign, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(text)
    with pytest.raises(sp.SoftpromptError, match=f"line 1.*{sign}.*--columns text label"):
        read_rows(path)
    named = DataFile(path, columns=["text", "label"])
    expected = [line.split(",") for line in text.splitlines()]
    assert [[row["text"], row["label"]] for row in read_rows(named)] == expected
    path.write_text("Text,Label\n" + text)  # As a validation file beside it may be.
    assert len(read_rows(named)) == 3


def test_a_text_file_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.txt").write_text("well, yes\nno, not; now\n")
    rows = read_rows(DataFile(tmp_path / "a.txt", columns=["text"]))
    assert rows == [{"text": "well, yes"}, {"text": "no, not; now"}]
    (tmp_path / "a.txt").write_text("well\tup\nno\tdown\n")
    with pytest.raises(sp.SoftpromptError, match="found 2"):
        read_rows(DataFile(tmp_path / "a.txt", columns=["text"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n  x,    return 1\ny,    pass\n", [["  x", "    return 1"], ["y", "    pass"]]),
        ("a,b\nx, one\ny,two\n", [["x", " one"], ["y", "two"]]),
        ('a, b\nx, "one,two"\ny,three\n', [["x", "one,two"], ["y", "three"]]),
    ],
)
def test_leading_spaces_are_text_unless_every_separator_has_one(text, expected, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert [list(row.values()) for row in read_rows(tmp_path / "a.csv")] == expected


def test_a_blank_cell_is_empty_text_through_pandas_too(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n,up\nb,down\n")
    frame = pandas.read_csv(tmp_path / "a.csv")
    assert read_rows(frame) == read_rows(tmp_path / "a.csv")
    assert read_rows(frame["text"]) == ["", "b"]


def test_a_dict_of_columns_is_rows():
    batches = []
    datasets.Dataset.from_list(ROWS).map(lambda b: batches.append(read_rows(b)), batched=True)
    assert batches == [ROWS]
    [row] = read_rows({"text": ["a"], "label": torch.tensor([1])})
    assert type(row["label"]) is int
    for wrong, message in [(ROWS[0], "one row in a list"), ({"a": [1], "b": []}, "one length")]:
        with pytest.raises(sp.SoftpromptError, match=message):
            read_rows(wrong)


def test_a_class_label_of_minus_one_is_no_answer(tmp_path):
    data = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, data.with_format("torch"), tmp_path / "a.parquet"):
        with pytest.warns(sp.SoftpromptWarning, match="Left out 1 unlabelled row,"):
            rows = read_labelled_rows(source, sp.Task("{text}", ["neg", "pos"]))
        assert rows == [{"text": "a", "label": "pos"}, {"text": "c", "label": "neg"}]
        assert len(read_rows(source, ["text"])) == 3


def test_the_hub_is_asked_only_for_a_name_with_a_split(monkeypatch):
    calls = []

    def load_dataset(name, subset, split):
        calls.append((name, subset, split))
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(sp.SoftpromptError, match="--split train"):
        read_rows("team/reviews")
    assert read_rows(DataFile("team/reviews", split="test", subset="en")) == ROWS
    assert calls == [("team/reviews", "en", "test")]


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"so" good\tup\nso bad"\tdown\n')
    assert [row["text"] for row in read_rows(tmp_path / "a.tsv")] == ['"so" good', 'so bad"']


def test_frames_data_sets_and_parquet(tmp_path):
    frame = pandas.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, datasets.Dataset.from_list(ROWS), str(tmp_path / "a.parquet")):
        assert read_rows(data) == ROWS


def test_a_column_of_a_data_set_is_a_list_of_strings():
    assert read_rows(datasets.Dataset.from_list(ROWS)["text"]) == ["a, b", "é; c"]


def test_a_class_label_matches_by_name_or_by_number():
    data = datasets.Dataset.from_list([{"label": 1}]).cast_column(
        "label", datasets.ClassLabel(names=["neg", "pos"])
    )
    [row] = read_rows(data)
    assert sp.Task("{text}", ["pos", "neg"]).answers.gold(row) == 0
    assert sp.Task("{text}", {0: "bad", 1: "good"}).answers.gold(row) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\na,b\nc,d,e\nf,g\n", "line 3: expected a cell .* found 3"),
        ("a.csv", b"text\na, b\nc, d\n", "line 2: expected a cell .* found 2"),
        ("a.csv", b'text,label\n"a,b\nc,d\n', "line 2: a quotation mark"),
        ("a.csv", b"text,reply\nhi,hello there\nTotal,1\n", "line 3: .*a total under"),
        ("a.csv", b"text,Text\na,b\n", "two columns"),
        ("a.csv", b"text\n\xe9\n", "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text"\n', "line 2: not valid JSON"),
        ("a.json", b"[1]", "row 1: expected a dict"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.csv", b"message,kind\nhi,text\nho,call\n", "line 2.*look like rows"),
        ("a.csv.gz", gzip.compress(b"text\na\n", mtime=0)[:-9], "damaged gzip"),
        ("a.csv.gz", b"text\na\n", "Not a gzipped file"),
        ("a.doc", b"text", "Expected a .csv"),
    ],
)
def test_a_faulty_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sp.SoftpromptError, match=message):
        read_rows(tmp_path / name, ["text"])
