"""The task is worked out where one reading is plausible. A doubt's options settle the others."""

import json
import shlex

import datasets
import pytest

import softprompt as sp
from softprompt.cli import guess
from softprompt.cli.parser import build_parser

pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")
COUNT = 24


def prose(name):
    return [f"this is the {name} of row {n} here" for n in range(COUNT)]


def cycle(*values):
    return [values[n % len(values)] for n in range(COUNT)]


SCORES = [n / 5 for n in range(COUNT)]
TEXT, MOODS = prose("text"), cycle("up", "down")


def turns(*roles):
    return [[{"role": role, "content": text} for role in roles] for text in TEXT]


def as_jsonl(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


@pytest.fixture
def infer(tmp_path, monkeypatch):
    """Gives the task, rows and validation rows that `train` would use for a file."""
    monkeypatch.chdir(tmp_path)

    def infer(content, options="", name="data.jsonl"):
        if content is not None:
            (tmp_path / name).write_text(content)
        argv = ["train", "--data", name, "--output", "p", *shlex.split(options, comments=True)]
        arguments = build_parser(argv).parse_args(argv)
        rows, target = guess.read_examples(arguments, arguments.data, [arguments.template])
        task = guess.infer_task(arguments, rows, target, arguments.template)
        guess.check_rows(task, rows)
        return task, rows, guess.read_validation(arguments, task)

    return infer


@pytest.mark.parametrize(
    ("columns", "inputs", "target", "labels"),
    [
        ({"id": range(COUNT), "text": TEXT, "label": MOODS}, "text", "label", ["down", "up"]),
        ({"class": MOODS, "message": TEXT}, "message", "class", ["down", "up"]),
        ({"v1": MOODS, "v2": TEXT}, "v2", "v1", ["down", "up"]),
        (
            {"备注": [f"第{n}号水泵坏了" for n in range(COUNT)], "部门": MOODS},
            "备注",
            "部门",
            ["down", "up"],
        ),
        (
            {"Quality": cycle(0, 1), "#1 ID": TEXT, "#1 String": TEXT, "#2 String": prose("b")},
            "#1 String,#2 String",
            "Quality",
            [0, 1],
        ),
        (
            {"premise": TEXT, "hypothesis": prose("b"), "label": cycle(-1, 1)},
            "premise,hypothesis",
            "label",
            [-1, 1],
        ),
        (
            {"text": TEXT, "label": cycle(0, 1), "label_text": ["", *MOODS[1:]], "date": TEXT},
            "text",
            "label",
            [0, 1],
        ),
        ({"text": TEXT, "kind": MOODS, "notes": cycle(" ")}, "text", "kind", ["down", "up"]),
        ({"a": TEXT, "kind": [" Top_up", *cycle("fee", "top_up")[1:]]}, "a", "kind", None),
        ({"text": TEXT, "label": cycle("a, b", "c")}, "text", "label", ["a, b", "c"]),
        ({"text": TEXT, "label": MOODS, "tags": cycle(["a"])}, "text", "label", ["down", "up"]),
        ({"text": TEXT, "output": [json.dumps([t]) for t in TEXT]}, "text", "output", []),
        ({"text": TEXT, "label": MOODS, "Comments": cycle([])}, "text", "label", ["down", "up"]),
        (
            {"fields": [{"body": t, "id": 1} for t in TEXT], "team": [{"name": m} for m in MOODS]},
            "fields.body",
            "team.name",
            ["down", "up"],
        ),
        ({"source": TEXT, "target": prose("b")}, "source", "target", []),
        ({"article": TEXT, "summary": prose("b")}, "article", "summary", []),
        ({"question": TEXT, "rationale": TEXT, "answer": range(COUNT)}, "question", "answer", []),
        ({"source": TEXT, "references": cycle(["a", "b"])}, "source", "references", []),
    ],
)
def test_an_ordinary_file_needs_no_option(columns, inputs, target, labels, infer):
    task, rows, _ = infer(as_jsonl(**columns))
    assert (task.columns, task.target, len(rows)) == (inputs.split(","), target, COUNT)
    if labels is None:
        assert task.verbalizer == {"fee": ("fee",), "top_up": ("top up",)}
    else:
        assert task.labels == labels


def test_many_fractions_are_a_scale(infer):
    task, _, _ = infer(as_jsonl(text=TEXT, score=SCORES))
    assert task.regression and task.labels == [0, 5]


def test_a_span_label_is_one_label_however_it_is_typed(infer):
    spans = [[{"start": 0, "end": 4, "label": label}] for label in cycle("pet", "pet", " PET")]
    task, _, _ = infer(as_jsonl(text=TEXT, spans=spans))
    assert (task.labels, task.extract) == (["pet"], "text")


def summary(task, rows):
    return ",".join(task.columns), task.target, len(task.labels), len(rows)


@pytest.mark.parametrize(
    ("columns", "message", "first_reading"),
    [
        (
            {"prompt": TEXT, "chosen": prose("b"), "rejected": prose("c")},
            "any of 'chosen', 'rejected'",
            None,
        ),
        ({"en": TEXT, "fr": prose("b")}, "any of 'en', 'fr'", ("fr", "en", 0, COUNT)),
        ({"text": TEXT, "target": cycle(1, 2, 3), "label": MOODS}, "'label', 'target'", None),
        (
            {"text": TEXT, "label": MOODS, "it's stars": cycle(5, 1, 4, 2)},
            'should see "it\'s stars"',
            ("text", "label", 2, COUNT),
        ),
        (
            {"text": TEXT, "subject": cycle("a", "b", "c"), "label": MOODS},
            "should see 'subject'",
            ("text", "label", 2, COUNT),
        ),
        (
            {"instruction": TEXT, "output": prose("b"), "text": [f"Q: {b}" for b in prose("b")]},
            "should see 'text'",
            ("instruction", "output", 0, COUNT),
        ),
        (
            {"prompt": TEXT, "response": prose("b"), "history": cycle([["a", "b"]])},
            "should see 'history'",
            ("prompt", "response", 0, COUNT),
        ),
        ({"text": TEXT, "label": cycle(0, 1, -1)}, "line 3: .* '-1'", ("text", "label", 2, 16)),
        ({"text": TEXT, "label": cycle("a", "b", "NaN")}, "'nan'", ("text", "label", 2, 16)),
        ({"text": TEXT, "label": cycle("a", "b", None)}, "in 8 of", ("text", "label", 2, 16)),
        (
            {"text": [*TEXT, "Total"], "label": [*MOODS, COUNT]},
            "line 25: .* '24' just once",
            ("text", "label", 2, COUNT),
        ),
        ({"text": TEXT, "label": [*MOODS[1:], "-x"]}, "just once", ("text", "label", 2, 23)),
        ({"email": TEXT, "subject": prose("b")}, "any of 'email'", ("subject", "email", 0, COUNT)),
        ({"text": TEXT, "score": [*SCORES[1:], -1]}, "holds '-1'", ("text", "score", 2, 23)),
        ({"text": TEXT, "score": [*SCORES[1:], "NaN"]}, "holds 'nan'", ("text", "score", 2, 23)),
        ({"text": TEXT, "score": [*SCORES[1:], 55.2]}, "the sum", ("text", "score", 2, 23)),
        ({"text": TEXT, "score": cycle("4,5", "3", "0,25")}, "'4,5'", ("text", "score", 2, COUNT)),
        ({"text": TEXT, "off": [f"{n}%" for n in SCORES]}, "quantities", ("text", "off", 0, COUNT)),
        (
            {"prompt": turns("user"), "chosen": turns("assistant"), "other": turns("assistant")},
            "what to do with 'chosen'",
            ("prompt", "chosen", 0, COUNT),
        ),
        ({"text": TEXT, "age": range(-2, 22)}, "whole numbers", ("text", "age", 2, COUNT)),
        (
            {"text": TEXT, "kind": cycle(*"abcdefghijkl")},
            "labels or text",
            ("text", "kind", 12, COUNT),
        ),
        (
            {"text": ["a"] * 1001, "label": [f"c{n}" for n in range(1001)]},
            "many for labels",
            ("text", "label", 1001, 1001),
        ),
        (
            {"text": TEXT, "answers": cycle(["fee"], ["fee", "card"])},
            "values such as",
            ("text", "answers", 2, COUNT),
        ),
        (
            {"text": TEXT, "tags": cycle("fee", "fee, card", "pin")},
            "such as 'fee, card'",
            ("text", "tags", 3, COUNT),
        ),
        (
            {"text": TEXT, "label": cycle({"up": 0.3, "down": 0.7})},
            "probabilities",
            ("text", "label", 2, COUNT),
        ),
    ],
)
def test_a_doubt_prints_options_that_settle_it(columns, message, first_reading, infer):
    content = as_jsonl(**columns)
    with pytest.raises(sp.SoftpromptError, match=message) as raised:
        infer(content)
    options = str(raised.value).splitlines()[1]
    if first_reading is None:  # The other candidate for the answer is now a doubtful input.
        with pytest.raises(sp.SoftpromptError, match="should see") as raised:
            infer(content, options)
        task, _, _ = infer(content, str(raised.value).splitlines()[1])
        assert task.columns == [next(iter(columns))]
    else:
        assert summary(*infer(content, options)[:2]) == first_reading


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": TEXT, "spans": cycle([{"start": 0, "end": 1}])}, "spans with a 'start'"),
        ({"text": TEXT, "label": [*MOODS[1:], "up."]}, r"line 24: .*'up\.' here, and 'up' else"),
        ({"text": cycle(""), "label": MOODS}, "no column that holds input"),
        ({"messages": turns("user", "assistant"), "output": MOODS}, "Join the lists in 'messages'"),
        ({"hi": TEXT, "up": MOODS}, "the table has no header"),
        ({"text": TEXT}, "a column of inputs and one of answers"),
    ],
)
def test_a_refusal_names_its_cause(columns, message, infer):
    with pytest.raises(sp.SoftpromptError, match=message):
        infer(as_jsonl(**columns))


def test_a_key_inside_the_answer_is_offered_and_can_be_unlabelled(infer):
    content = as_jsonl(text=TEXT, label=[{"name": mood} for mood in cycle("up", "down", None)])
    with pytest.raises(sp.SoftpromptError, match=r"--target label\.name"):
        infer(content)
    task, rows, _ = infer(content, "--target label.name --unlabelled ''")
    assert summary(task, rows) == ("text", "label.name", 2, 16)
    assert [task.answers.reference(row) for row in rows[:2]] == ["up", "down"]


@pytest.mark.parametrize(
    "span",
    [
        {"start": 0, "end": 4, "labels": ["pet"]},
        {"start_offset": 0, "end_offset": 4, "label": "pet"},
    ],
)
def test_the_spans_of_label_studio_and_doccano(span, infer):
    task, rows, _ = infer(as_jsonl(text=TEXT, entities=cycle([span]), relations=cycle([])))
    assert task.answers.reference(rows[0]) == [
        {"start": 0, "end": 4, "label": "pet", "text": "this"}
    ]


@pytest.mark.parametrize("reply", ["Hi", [{"role": "assistant", "content": "Hi"}]])
def test_a_conversation_whose_answer_has_its_own_column(reply, infer):
    task, rows, _ = infer(as_jsonl(prompt=turns("user"), completion=cycle(reply)))
    assert (task.template, task.chat, task.target) == ("{prompt}", True, "completion")
    assert task.answers.reference(rows[0]) == ["Hi"]


def test_a_template_that_shows_the_answer_is_told_so(infer):
    with pytest.raises(sp.SoftpromptError, match=r"shows \{label\}.*Remove"):
        infer(as_jsonl(text=TEXT, label=MOODS), "--template '{text} {label}'")


def test_a_label_spelt_text_is_not_the_header(infer):
    lines = [f"{text},{kind}" for text, kind in zip(TEXT, cycle("text", "call"), strict=True)]
    task, rows, _ = infer("\n".join(["message,kind", *lines]), name="data.csv")
    assert summary(task, rows) == ("message", "kind", 2, COUNT)


def test_a_table_with_no_header_is_read_whole_with_the_options_printed(infer):
    content = "".join(f"{mood}\t{text}\n" for mood, text in zip(MOODS, TEXT, strict=True))
    with pytest.raises(sp.SoftpromptError, match=r"no header.* --columns label text "):
        infer(content, name="data.txt")
    task, rows, _ = infer(content, "--columns label text", name="data.txt")
    assert summary(task, rows) == ("text", "label", 2, COUNT)


@pytest.mark.parametrize(
    ("first_row", "other_rows"),
    [
        ("hi,greeting", []),
        ("hello there,greeting", []),
        ("hello over there,greeting", []),
        ("hello,greeting", ["thanks,up"]),
        ("hello,greeting", ["bye now,farewell"]),
        ("hello,greeting", ["ok,up"]),
    ],
)
def test_a_first_row_that_looks_like_names_is_not_lost(infer, first_row, other_rows):
    lines = [f"{text.split()[0]} again,{mood}" for text, mood in zip(TEXT, MOODS, strict=True)]
    content = "\n".join([first_row, *lines, *other_rows])
    with pytest.raises(sp.SoftpromptError, match="no header: name them with --columns"):
        infer(content, name="data.csv")
    _, rows, _ = infer(content, "--columns text label --classify", name="data.csv")
    assert len(rows) == 1 + COUNT + len(other_rows)


def test_a_header_of_unknown_names_is_read_once_the_answer_is_named(infer):
    content = "备注,部门\n" + "".join(f"第{n}号水泵坏了,{mood}\n" for n, mood in enumerate(MOODS))
    with pytest.raises(sp.SoftpromptError, match="--target '部门'"):
        infer(content, name="data.csv")
    task, rows, _ = infer(content, "--target 部门", name="data.csv")
    assert summary(task, rows) == ("备注", "部门", 2, COUNT)


def test_the_tasks_other_options(infer):
    options = "--max-length 9 --chat-option enable_thinking=False --chat-option effort=low"
    task, _, _ = infer(as_jsonl(text=TEXT, label=MOODS), options)
    assert (task.max_length, task.chat) == (9, True)
    assert task.chat_options == {"enable_thinking": False, "effort": "low"}


def test_the_splits_of_a_saved_data_set(infer):
    whole = datasets.Dataset.from_dict({"text": TEXT, "label": cycle(0, 1, -1)})
    whole = whole.cast_column("label", datasets.ClassLabel(names=["none", "some"]))
    datasets.DatasetDict(train=whole, dev=whole.select(range(6))).save_to_disk("saved")
    task, rows, validation = infer(None, "--split train --validation-split dev", "saved")
    assert (task.labels, len(rows), len(validation)) == (["none", "some"], 16, 4)
    with pytest.raises(sp.SoftpromptError, match=r"splits 'train', 'dev'.*--split train"):
        infer(None, "", "saved")
    with pytest.raises(sp.SoftpromptError, match="same part"):
        infer(None, "--split train --validation saved", "saved")


def test_a_doubt_about_inputs_gives_a_template_for_a_sentence_encoder(infer):
    content = as_jsonl(text=TEXT, stars=cycle(1, 2, 3), label=MOODS)
    with pytest.raises(sp.SoftpromptError, match=r"sentence encoder .* --template '\{text\}'"):
        infer(content)


def test_a_second_template_is_refused_and_not_dropped(infer, capsys):
    with pytest.raises(SystemExit):
        infer(as_jsonl(text=TEXT, label=MOODS), "--template '{text} a' --template '{text} b'")
    assert "expected one --template" in capsys.readouterr().err
