"""Offsets index the user's own string, whatever the template, the tokenizer and the windows do.

A perfect model is stood in for by scores that are made from each example's training targets.
"""

import unicodedata
from functools import cache

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary

NORMALIZERS = {
    "wordpiece": normalizers.BertNormalizer(lowercase=True, strip_accents=True),
    "unigram": normalizers.NFKC(),
    "gpt": normalizers.NFC(),
    "roberta": normalizers.Sequence([]),
}
KINDS = {"wordpiece": "masked", "roberta": "masked", "unigram": "encoder-decoder", "gpt": "decoder"}
NAMES = ["café", unicodedata.normalize("NFD", "José Zoë"), "👩‍👩‍👧", "北京", "ﬁne İs", "<s> [SEP]"]
SPANS = sp.Task("type: {soft:2} {text} yes", ["name"], "spans", extract="text")
QUESTION = sp.Task("{soft:2}{question}\n{text}", target="answer", extract="text")


@cache
def vocabulary(style):
    tokenizer = tiny.tokenizer(style)
    core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.normalizer = NORMALIZERS[style]
    options = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
    return Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options))


def perfect_prediction(task, style, row, max_length=500, words=None):
    spec = ModelSpec(KINDS[style], max_length, (1,) if style == "unigram" else (), (2,))
    renderer = Renderer(
        task, words or vocabulary(style), spec, num_soft_tokens=2, label_vectors=True
    )
    stats = TruncationStats()
    [examples] = renderer.training_examples([row], ["Row 1"], stats)
    [encoded] = renderer.encode_for_prediction([row], ["Row 1"], TruncationStats())
    assert [e.tokens for e in examples] == [e.tokens for e in encoded.examples]
    assert max(len(example.tokens) for example in examples) <= max_length
    assert (stats.rows, stats.cut) == (1, 0)

    all_scores = []
    for example in examples:
        scores = np.zeros(example.scores_shape)
        by_choice = scores if example.objective == "tags" else scores.T
        by_choice[range(len(by_choice)), list(example.token_targets)] = 20
        all_scores.append(scores[None])
    return encoded.decode(all_scores, 1.0).answer


def row_with(names, filler=" the cat\n", start="  "):
    text, spans = start, []
    for name in names:
        spans.append({"start": len(text), "end": len(text + name), "label": "name", "text": name})
        text += name + filler
    return {"text": text, "spans": spans}


@pytest.mark.parametrize("style", KINDS)
@pytest.mark.parametrize("max_length", [500, 48])
def test_spans_come_back_as_they_were_given(style, max_length):
    row = row_with(NAMES * 3)
    assert perfect_prediction(SPANS, style, row, max_length) == row["spans"]


@pytest.mark.parametrize("style", KINDS)
@pytest.mark.parametrize("max_length", [500, 80])
def test_an_answer_comes_back_as_it_was_given(style, max_length):
    text = row_with(NAMES, filler=" the cat sat on the mat" * 3 + " ")["text"]
    for name in NAMES:
        row = {"question": "a cat?", "text": text, "answer": name}
        assert perfect_prediction(QUESTION, style, row, max_length) == name
    unanswerable = {**row, "answer": {"text": [], "answer_start": []}}
    assert perfect_prediction(QUESTION, style, unanswerable, max_length) == ""


@pytest.mark.parametrize("style", ["wordpiece", "gpt", "roberta"])
def test_chinese_needs_no_spaces(style):
    row = row_with(["北京", "上海市"] * 9, filler="很大。我爱", start="")
    assert perfect_prediction(SPANS, style, row, 40) == row["spans"]


@pytest.mark.parametrize("template", ["{text}", "{text}\n{text}", "text: {text} answer:"])
def test_a_chat_template_may_trim_and_escape_the_text(template):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer("gpt").backend_tokenizer.to_str()),
        chat_template=tiny.CHAT.replace("<|turn|>", "<turn>"),
        eos_token="</s>",
    )
    tokenizer.add_tokens(["<turn>"])
    row = row_with(["a dog", "café", "red"], filler=" <turn> ")
    task = sp.Task(template, ["name"], "spans", extract="text", chat=True, system="fun")
    assert perfect_prediction(task, "gpt", row, words=Vocabulary(tokenizer)) == row["spans"]


@given(
    style=st.sampled_from(list(KINDS)),
    tagged=st.lists(
        st.tuples(st.sampled_from([*NAMES, "cat", "dogs", "."]), st.sampled_from("OBI")),
        max_size=40,
    ),
    max_length=st.integers(40, 120),
)
def test_tags_come_back_as_they_were_given(style, tagged, max_length):
    tags = []
    for _, prefix in tagged:
        if prefix == "I" and tags[-1:] in ([], ["O"]):
            prefix = "B"
        tags.append("O" if prefix == "O" else f"{prefix}-name")
    row = {"text": [word for word, _ in tagged], "spans": tags}
    assert perfect_prediction(SPANS, style, row, max_length) == tags


@pytest.mark.parametrize("style", KINDS)
def test_nothing_is_lost_after_a_long_blank_or_in_an_empty_text(style):
    row = row_with(["red cat"], start="a" + " " * 4000)
    assert perfect_prediction(SPANS, style, row, 40) == row["spans"]
    for text in ["", " \n"]:
        assert perfect_prediction(SPANS, style, {"text": text, "spans": []}) == []
        row = {"question": "a", "text": text, "answer": ""}
        assert perfect_prediction(QUESTION, style, row) == ""
