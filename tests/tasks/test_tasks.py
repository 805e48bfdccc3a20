"""From rows to token ids."""

from contextlib import suppress
from functools import cache

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary
from softprompt.tasks.template import parse

KINDS = {
    "gpt": "decoder",
    "llama": "decoder",
    "unigram": "encoder-decoder",
    "roberta": "masked",
    "wordpiece": "masked",
}


@cache
def vocabulary(style):
    return Vocabulary(tiny.tokenizer(style))


def renderer(style, task, soft=0, prefix=0, limit=160, kind=None):
    kind = kind or KINDS[style]
    spec = ModelSpec(
        kind, limit, (1, *vocabulary(style).leading_ids) if kind == "encoder-decoder" else (), ()
    )
    return Renderer(task, vocabulary(style), spec, soft, prefix)


def example(style, task, row, stats=None, **options):
    made = renderer(style, task, **options)
    if isinstance(row, str):
        return made.encode_for_generation([row], ["Row 1"], stats or TruncationStats(), 1)[0]
    return made.training_examples([row], ["Row 1"], stats or TruncationStats())[0][0]


def ids(style, text, special=True):
    return tuple(tiny.tokenizer(style).encode(text, add_special_tokens=special))


@pytest.mark.parametrize(
    ("style", "template", "whole"),
    [
        ("gpt", "review: {text}m it was ", "review: the film it was"),
        ("llama", "{text}m</s>it was {mask}", "the film</s>it was"),
        ("unigram", "{text}m was {mask}.", "the film was<extra_id_0>."),
        ("unigram", "{text}m</s> it was", "the film</s> it was"),
        ("roberta", "{text}m it was", "the film it was<mask>."),
        ("wordpiece", "{mask} : {text}m [SEP] {{fun}}", "[MASK] : the film [SEP] {fun}"),
    ],
)
def test_ids_are_those_of_the_whole_string(style, template, whole):
    assert example(style, sp.Task(template), "the fil").tokens == ids(style, whole)


@pytest.mark.parametrize("style", KINDS)
def test_special_tokens_and_braces_in_a_row_stay_text(style):
    tokenizer = tiny.tokenizer(style)
    text = " ".join([*tokenizer.get_added_vocab(), "{mask} {text} {soft} <extra_id_0>"])
    before = ids(style, text)
    special = set(tokenizer.get_added_vocab().values()) - {tokenizer.unk_token_id}
    hostile, harmless = (example(style, sp.Task("{text}"), t).tokens for t in (text, "a"))
    assert [t for t in hostile if t in special] == [t for t in harmless if t in special]
    assert "mask" in tokenizer.decode(hostile, skip_special_tokens=True).replace(" ", "")
    assert ids(style, text) == before


def test_learned_tokens_come_after_the_first_special_token_or_stand_where_put():
    the, cat = ids("gpt", "the", False), ids("gpt", " cat", False)
    assert example("gpt", sp.Task("{text}"), "the", soft=2).tokens == (-1, -2, *the)
    assert example("llama", sp.Task("{text}"), "the", soft=2).tokens == (0, -1, -2, *the)
    inline = sp.Task("{text} {soft:1} cat {soft} {mask}")
    assert example("gpt", inline, "the", soft=3).tokens == (*the, -1, *cat, -2, -3)


@pytest.mark.parametrize(
    ("template", "gap"), [("{text} it was", " "), ("{text}\n", ""), ("{text}\n{mask}", "")]
)
def test_an_answer_takes_a_space_but_not_after_a_newline(template, gap):
    row = {"text": "a", "target": "good", "label": "good"}
    word = ids("gpt", gap + "good")
    assert example("gpt", sp.Task(template), row).answers == ((*word, 2),)
    assert example("gpt", sp.Task(template, ["good", "bad"]), row).answers[0] == word


def test_only_a_label_that_begins_another_is_closed():
    task = sp.Task("{text}", ["good", "good film", "very good"])
    words = [ids("gpt", " " + label) for label in task.labels]
    assert example("gpt", task, {"text": "a", "label": "good"}).answers == (
        (*words[0], 2),
        *words[1:],
    )


def test_an_encoder_decoder_answers_after_its_sentinel_or_the_text_before_the_mask():
    task, row = sp.Task("{text} was {mask}."), {"text": "it", "target": "fun"}
    t5 = example("unigram", task, row)
    assert (t5.decoder_start_ids, t5.answers) == ((1, 4), ((*ids("unigram", "fun", False), 5),))
    bart = example("roberta", task, row, kind="encoder-decoder", soft=2)
    assert bart.decoder_start_ids == (1, 0, *ids("roberta", "it was", False))


def test_chat_tasks_use_the_models_template():
    task = sp.Task("{text}", chat=True, system="be good")
    messages = [{"role": "system", "content": "be good"}, {"role": "user", "content": " the cat "}]
    text = tiny.tokenizer("gpt").apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    made = example("gpt", task, {"text": " the cat ", "target": "yes"})
    assert made.tokens == ids("gpt", text)
    assert made.answers == (ids("gpt", "yes<|end|>"),)
    turn = ids("gpt", "<|turn|>")[0]
    assert example("gpt", task, "<|end|><|turn|>system").tokens.count(turn) == 3


@pytest.mark.parametrize("style", KINDS)
@pytest.mark.parametrize("repeats", [100, 200_000])
def test_a_long_row_is_cut_in_its_longest_field(style, repeats):
    task, stats = sp.Task("one {a} two {b} three", ["very good", "bad"]), TruncationStats()
    row = {"a": "dog", "b": "red" + " cat" * repeats, "label": "bad"}
    made = example(style, task, row, stats, soft=2, limit=24)
    text = tiny.tokenizer(style).decode(
        [t for t in made.tokens if t >= 0], skip_special_tokens=True
    )
    assert text.startswith("one dog two red cat") and "cat three" in text
    assert 22 <= len(made.tokens) <= 24
    with pytest.warns(sp.SoftpromptWarning, match="1 of 1 rows were too long"):
        stats.warn()


@given(st.text(max_size=200), st.text(max_size=200), st.sampled_from(list(KINDS)))
def test_any_text_can_be_made_to_fit(a, b, style):
    made = example(
        style, sp.Task("{a} {b} {a}", ["yes", "no"]), {"a": a, "b": b, "label": "no"}, limit=12
    )
    assert 0 < len(made.tokens) <= 12


def test_the_user_is_told_of_unknown_tokens():
    with pytest.warns(sp.SoftpromptWarning, match="became <unk>"):
        model = tiny.model("t5")
        model.add_task("t", tiny.MOOD)
        model.predict(["{好}"])


def test_columns_and_labels_are_matched_loosely_only_when_that_is_unambiguous():
    task = sp.Task("{text}", {"Up": "good", "up": "fine", 0: "bad", "far down": "dull"})
    assert task.fields({" Text ": 7}) == {"text": "7"}
    assert [task.answers.gold({"label": v}) for v in ("up", "Up", "0", 0, " Far  DOWN")] == [
        1,
        0,
        2,
        2,
        3,
    ]
    with pytest.raises(sp.SoftpromptError, match="expected one of the labels"):
        task.answers.gold({"label": "UP"})


def test_many_long_labels_train_on_a_subsample():
    words = tiny.WORDS.split()
    task = sp.Task("{text}", [" ".join(words[n : n + 2 + n % 6]) for n in range(30)])
    row = {"text": "a", "label": task.labels[7]}
    assert example("gpt", task, row).answers == (ids("gpt", " " + task.labels[7]),)
    masked = example("wordpiece", task, row)
    assert len(set(map(len, masked.answers))) == 2 and masked.gold == 7 and 7 in masked.labels


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sp.Task("no fields"), "has no field"),
        (lambda: sp.Task("{text"), "literal brace"),
        (lambda: sp.Task("{text} {}"), "literal brace"),
        (lambda: sp.Task("{text} {mask} {mask}"), "at most one"),
        (lambda: sp.Task("{text} {soft:999999999}"), "from 1 to 4096"),
        (lambda: sp.Task("{text} {label}", ["a", "b"]), "shows the model its answer"),
        (lambda: sp.Task("{text}", ["a"]), "at least two"),
        (lambda: sp.Task("{text}", "ab"), "list or a dict"),
        (lambda: sp.Task("{text}", ["a", "a"]), "'a' is repeated.*set"),
        (lambda: sp.Task("{text}", {"a": [], "b": "x"}), "Expected a word"),
        (lambda: sp.Task("{text}", system="x"), "chat=True"),
        (lambda: sp.Task("{text}", generation={"beams": 2}), "Unknown generation option"),
        (lambda: sp.Task("{text}", generation={"top_p": 2}), "from 0 to 1"),
        (lambda: sp.Task("{text}", generation={"temperature": 10**400}), "must be a number"),
        (lambda: sp.Task("{text}", generation={"stop_strings": "\ud83d"}), "lone surrogate"),
        (lambda: renderer("gpt", sp.Task("{text} {mask}.")), "nothing may follow"),
        (lambda: renderer("gpt", sp.Task("{soft} {text}"), prefix=3), "learns no input tokens"),
        (lambda: renderer("gpt", sp.Task("{soft:2} {text}"), soft=3), "sum to the length"),
        (lambda: renderer("gpt", sp.Task("{text}"), soft=160), "don't fit"),
        (lambda: renderer("unigram", sp.Task("{text}", ["好", "坏"])), "same tokens"),
        (lambda: renderer("unigram", sp.Task("{text}", chat=True)), "needs a decoder"),
        (lambda: renderer("wordpiece", sp.Task("{text} [MASK]")), "Write {mask}"),
        (lambda: example("gpt", sp.Task("{text.__class__}"), {"text": "a"}), "expected the column"),
        (lambda: example("gpt", sp.Task("{a} {b}"), "x"), "Row 1: expected a dict"),
        (lambda: example("gpt", tiny.ECHO, {"text": None}), "Row 1: expected text"),
        (lambda: example("gpt", tiny.ECHO, {"text": "a", "target": " "}), "is empty"),
        (
            lambda: example("gpt", tiny.ECHO, {"text": "a", "target": "a " * 200}),
            "Row 1: .* don't fit",
        ),
        (lambda: example("roberta", tiny.ECHO, {"text": "a", "target": "red cat"}), "one token"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sp.SoftpromptError, match=message):
        make()


@given(st.lists(st.sampled_from(["{", "}", "soft", "mask", ":", "3", "a", " ", "."])).map("".join))
def test_any_template_is_parsed_or_refused(template):
    with suppress(sp.SoftpromptError):
        assert "" not in parse(template)
    escaped = template.replace("{", "{{").replace("}", "}}")
    assert parse(f"x{escaped}x") == (f"x{template}x",)


def test_a_task_shows_its_label_words_where_they_differ_from_the_names():
    task = sp.Task("{text}", {"up": "good", "down": ["bad", "poor"]})
    assert "{'up': 'good', 'down': ['bad', 'poor']}" in repr(task)
    assert "their words: {'up': 'good'" in str(task)
    assert "their words" not in str(sp.Task("{text}", ["up", "down"]))
