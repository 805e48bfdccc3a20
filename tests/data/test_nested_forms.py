"""Files of tagged words, questions and conversations."""

import json

import datasets
import pytest

import softprompt as sp
from softprompt.data.sources import read_rows

SENTENCES = [
    {"tokens": ["Ann", "Lee", "left", '"'], "tags": ["B-PER", "I-PER", "O", "O"]},
    {"tokens": ["#", "1", "Köln"], "tags": ["O", "O", "B-LOC"]},
]


def conll(line, end="\n"):
    sentences = [map(line.format, row["tokens"], row["tags"]) for row in SENTENCES]
    return (end + end).join(end.join(lines) for lines in sentences)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", conll("{}\t{}")),
        ("a.conll", "\ufeff\r\n" + conll("{}  {} ", "\r\n") + "\r\n\t\r\n\r\n"),
        ("a.iob2", "# sent_id = 1\n# text = Ann Lee\n" + conll("{}\t{}")),
        ("a.txt", "-DOCSTART- -X- -X- O\n\n" + conll("{} NN B-NP {}")),
        ("a.tsv", conll("{}\t{}")),
        ("a.conllu", "#c\n1-2\tAnnLee" + "\t_" * 8 + "\n" + conll("1\t{}\tx\t{}" + "\t_" * 6)),
    ],
    ids=range(6),
)
def test_conll_as_it_is_published(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_rows(tmp_path / name) == SENTENCES


def test_conll_that_needs_help(tmp_path):
    path = tmp_path / "a.conll"
    path.write_text("1\tAnn\tB-PER\t-\n2\tleft\tO\t-\n")
    with pytest.raises(sp.SoftpromptError, match=r"line 1.*--columns _ tokens tags _ "):
        read_rows(path)
    named = sp.DataFile(path, columns=["_", "tokens", "tags", "_"])
    assert read_rows(named) == [{"tokens": ["Ann", "left"], "tags": ["B-PER", "O"]}]
    path.write_text("Ann B-PER\n\nleft\n")
    with pytest.raises(sp.SoftpromptError, match="line 3: expected 2 columns"):
        read_rows(path)


def test_lists_of_class_labels_are_read_by_name(tmp_path):
    tags = datasets.ClassLabel(names=["O", "B-PER", "I-PER", "B-LOC"])
    numbered = [{**row, "tags": tags.str2int(row["tags"])} for row in SENTENCES]
    data = datasets.Dataset.from_list(numbered).cast_column("tags", datasets.Sequence(tags))
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, data.with_format("numpy"), tmp_path / "a.parquet"):
        assert read_rows(source) == SENTENCES


def test_squad_as_it_is_published(tmp_path):
    questions = [
        {"id": "a", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}] * 2},
        {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    article = {"title": "T", "paragraphs": [{"context": "Ann left.", "qas": questions}]}
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"version": "v2.0", "data": [article]}))
    first, second = read_rows(path, ["question", "context"])
    assert first == {
        "id": "a",
        "title": "T",
        "context": "Ann left.",
        "question": "Who?",
        "answers": {"text": ["Ann", "Ann"], "answer_start": [0, 0]},
    }
    assert second["answers"] == {"text": [], "answer_start": []}

    del questions[1]["question"]
    path.write_text(json.dumps({"data": [article]}))
    with pytest.raises(sp.SoftpromptError, match=r"article 1, paragraph 1, question 2: .*'quest"):
        read_rows(path)


def test_one_conversation_is_one_row(tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    for name, value in [("a.json", row), ("a.jsonl", row["messages"]), ("b.json", [row])]:
        (tmp_path / name).write_text(json.dumps(value))
        assert read_rows(tmp_path / name) == [row]
