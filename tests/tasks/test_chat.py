"""A chat task's tokens, against the text that the chat template itself writes."""

import copy
import datetime

import pytest
import tiny

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary

THOUGHTS = "<think>\n\n</think>\n\n"
ROW = {"text": "the cat", "target": "yes", "label": "yes"}


def template(user, assistant, prompt, opening=""):
    """A chat template from the text of each turn, in which @ stands for the message."""
    user, assistant = (turn.replace("@", "{{ m.content }}") for turn in (user, assistant))
    return (
        f"{opening}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}"
        f"{{% else %}}{user}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


THINKING = template("<|turn|>@<|end|>", f"<|turn|>{THOUGHTS}@<|end|>", "<|turn|>")
DATED = template("@<|end|>", "@<|end|>", "", opening="{{ strftime_now('%d/%m/%Y, %-d %B') }} ")


def renderer(chat_template, **options):
    tokenizer = copy.copy(tiny.tokenizer("gpt"))
    tokenizer.chat_template = chat_template
    task = sp.Task("{text}", chat=True, **options)
    return Renderer(task, Vocabulary(tokenizer), ModelSpec("decoder", 400, (), ()))


def taught(chat_template, row=ROW, **options):
    """The input and its first answer, as text."""
    made = renderer(chat_template, **options)
    [[example]] = made.training_examples([row], ["Row 1"], TruncationStats())
    decode = made.vocabulary.tokenizer.decode
    return decode(example.tokens), decode(example.answers[0])


CASES = {
    "no space": (
        template("<|turn|>@<|end|>", "<|turn|>@<|end|>", "<|turn|>"),
        ("<|turn|>the cat<|end|><|turn|>", "yes<|end|>"),
    ),
    "empty thoughts": (THINKING, (f"<|turn|>the cat<|end|><|turn|>{THOUGHTS}", "yes<|end|>")),
    "a prompt that opens a thought": (
        template("@<|end|>", "<|turn|>@</s>", "<|turn|><think>"),
        ("the cat<|end|><|turn|>", "yes</s>"),
    ),
    "a channel": (
        template("@<|end|>", "bot<|turn|>final<|turn|>@</s>", "bot"),
        ("the cat<|end|>bot<|turn|>final<|turn|>", "yes</s>"),
    ),
    "spaces around trimmed messages": (
        template("[U] {{ m.content | trim }} [/U]", " @ </s>", ""),
        ("[U] the cat [/U]", " yes </s>"),
    ),
    "no end token": (
        template("<|turn|>@", "<|end|>@", "<|end|>"),
        ("<|turn|>the cat<|end|>", "yes<|turn|>"),
    ),
    "messages as parts": (
        template("{{ m.content[0].text }}<|end|>", "{{ m.content[0].text }}</s>", ""),
        ("the cat<|end|>", "yes</s>"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_answer_stands_where_the_template_writes_it(case):
    chat_template, (prompt, answer) = CASES[case]
    assert taught(chat_template) == (prompt, answer)
    scored_prompt, label = taught(chat_template, labels=["yes", "no"])
    assert (scored_prompt, label) == (prompt, answer[: answer.index("yes") + 3])


def test_version_1_answers_after_the_generation_prompt_and_a_space():
    assert taught(THINKING, rendering_version=1) == (
        "<|turn|>the cat<|end|><|turn|>",
        " yes<|end|>",
    )


def test_thoughts_are_learned_only_after_the_generation_prompt():
    row = {"text": "a", "target": "<think>hm</think>no"}
    with pytest.raises(sp.SoftpromptError, match=r"Row 1: .*add_generation_prompt"):
        taught(THINKING, row)
    found = taught(THINKING, row, chat_options={"add_generation_prompt": True})
    assert found == ("<|turn|>a<|end|><|turn|>", "<think>hm</think>no<|end|>")


def test_options_reach_the_template_and_a_misspelt_one_is_reported():
    effort = template("@<|end|>", "@<|end|>", "", opening="{{ effort | default('high') }}: ")
    assert taught(effort, chat_options={"effort": "low"})[0] == "low: the cat<|end|>"
    with pytest.warns(sp.SoftpromptWarning, match="no option 'efort'"):
        taught(effort, chat_options={"efort": "low"})


def test_the_template_reads_the_system_message_whose_special_tokens_stay_text():
    brief = "{% if '/brief' in messages[0].content %}short {% endif %}"
    made = renderer(template("@<|end|>", "@</s>", "", brief), system="/brief <|turn|>")
    [example] = made.encode_for_generation(["a"], ["Row 1"], TruncationStats(), 1)
    assert made.vocabulary.decode(example.tokens) == "short /brief <|turn|>a"


def test_the_date_is_fixed_when_the_task_is_made_and_saved_with_it():
    earliest = datetime.date.today().isoformat()
    task = sp.Task("{text}", chat=True)
    assert earliest <= task.to_dict()["chat_date"] <= datetime.date.today().isoformat()
    saved = sp.Task.from_dict(task.replace(chat_date="2001-02-03").to_dict()).replace(system="a")
    assert saved.chat_date == task.rendered_like(saved).chat_date == "2001-02-03"
    assert taught(DATED, chat_date=saved.chat_date)[0] == "03/02/2001, 3 February the cat<|end|>"
    assert "chat_date" not in task.replace(chat=False).to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_options": {"chat_template": "{{ 1 }}"}}, "can't set 'chat_template'"),
        ({"chat_options": {"tools": [print]}}, "JSON values"),
        ({"chat_options": {"a": 1}, "chat": False}, "pass chat=True"),
        ({"chat_date": "today"}, "must be a date"),
    ],
)
def test_bad_chat_options_are_refused(options, message):
    with pytest.raises(sp.SoftpromptError, match=message):
        sp.Task("{text}", **{"chat": True, **options})


def test_a_template_that_drops_the_system_message_is_refused():
    dropping = template("{% if m.role == 'user' %}@{% endif %}", "@</s>", "")
    with pytest.raises(sp.SoftpromptError, match="drops the system message"):
        renderer(dropping, system="be good")


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_demonstrations_are_earlier_turns(content):
    source = template("<|turn|>@<|end|>", "<|turn|>A: @<|end|>", "<|turn|>A:")
    source = source.replace("m.content", content)
    shown = [{"text": "a dog ", "target": "no"}, {"text": " the mat", "target": "good"}]
    row = {"text": " the cat", "target": "yes"}
    found, _ = taught(source, row, demonstrations=shown, instruction="answer")

    turns = ["answer\n\na dog ", "no", " the mat", "good", " the cat"]
    roles = ["user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    assert found == tiny.tokenizer("gpt").apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )


def test_a_task_of_format_1_keeps_its_demonstrations_in_one_message():
    source = template("<|turn|>@<|end|>", "<|turn|>@<|end|>", "<|turn|>")
    shown = [{"text": "a dog", "target": "no"}]
    found, _ = taught(source, demonstrations=shown, rendering_version=1)
    assert found == "<|turn|>a dog no\n\nthe cat<|end|><|turn|>"
