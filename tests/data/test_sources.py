import json

import datasets
import pandas
import pytest

import softprompt as sp
from softprompt.data.sources import read_rows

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
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_files_as_people_save_them(name, text, wanted, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_rows(tmp_path / name, wanted) == ROWS


def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"so" good\tup\nso bad"\tdown\n')
    assert [row["text"] for row in read_rows(tmp_path / "a.tsv")] == ['"so" good', 'so bad"']


def test_frames_data_sets_and_parquet(tmp_path):
    spec = pandas.DataFrame(ROWS)
    spec.to_parquet(tmp_path / "a.parquet")
    for data in (spec, datasets.Dataset.from_list(ROWS), str(tmp_path / "a.parquet")):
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
        ("a.csv", b"text,Text\na,b\n", "two columns"),
        ("a.csv", b"text\n\xe9\n", "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text"\n', "line 2: not valid JSON"),
        ("a.json", b"[1]", "row 1: expected a dict"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.doc", b"text", "Expected a .csv"),
    ],
)
def test_a_faulty_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(sp.SoftpromptError, match=message):
        read_rows(tmp_path / name, ["text"])
