"""Conversations, against the text that the chat template itself writes and the plain model."""

import copy
import json

import pytest
import tiny
import torch
from tokenizers import AddedToken

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary

TASK = sp.Task("{messages}", chat=True)
# Like Qwen 3's: only the last answer keeps its thoughts, which are empty if it has none.
THINKING = """{% for m in messages %}<|turn|>{{ m.role }}
{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>\
{% endif %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>{% endfor %}\
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
BRACKETS = """{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]\
{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"""
HEADINGS = """{% for m in messages %}### {{ m.role }}:
{{ m.content }}{{ '</s>' if m.role == 'assistant' }}
{% endfor %}{% if add_generation_prompt %}### assistant:
{% endif %}"""


def chat(*texts, system=None):
    messages = [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return {"messages": messages}


def renderer(chat_template=tiny.CHAT, **options):
    tokenizer = copy.deepcopy(tiny.tokenizer("gpt"))
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.chat_template = chat_template
    return Renderer(
        TASK.replace(**options), Vocabulary(tokenizer), ModelSpec("decoder", 400, (), ())
    )


def taught(made, row, stats=None):
    """For each pass, its whole text and the text that is learned."""
    [examples] = made.training_examples([row], ["Row 1"], stats or TruncationStats())
    decode = made.vocabulary.tokenizer.decode
    return [(decode(e.tokens), decode([e.tokens[n] for n in e.token_indices])) for e in examples]


def asked(made, row, stats=None):
    [example] = made.encode_for_generation([row], ["Row 1"], stats or TruncationStats(), 4)
    return example.tokens


def test_every_answer_is_learned_in_one_pass_of_the_templates_own_text():
    made, row = renderer(), chat("a cat", "yes", "a dog", "no", system="be good")
    whole = made.vocabulary.tokenizer.apply_chat_template(row["messages"], tokenize=False)
    assert taught(made, row) == [(whole.rstrip(), "yes<|end|>no<|end|>")]


def test_a_template_that_drops_earlier_thoughts_takes_a_pass_for_each_turn():
    made = renderer(THINKING, chat_options={"add_generation_prompt": True})
    row = chat("a", "<think>hm</think>yes", "b", "no")
    row["messages"][-1]["reasoning_content"] = "so"
    (_, first), (whole, second) = taught(made, row)
    assert (first, second) == ("<think>hm</think>yes<|end|>", "<think>\nso\n</think>\n\nno<|end|>")
    assert "hm" not in whole
    with pytest.raises(sp.SoftpromptError, match=r"Row 1: .*add_generation_prompt"):
        taught(renderer(THINKING), row)


@pytest.mark.parametrize("chat_template", [tiny.CHAT, THINKING, BRACKETS, HEADINGS])
def test_a_turn_is_learned_after_the_input_from_which_it_is_predicted(chat_template):
    made, texts = renderer(chat_template), ["a cat", "yes", "a dog", "no"]
    [examples] = made.training_examples([chat(*texts)], ["Row 1"], TruncationStats())
    inputs = [
        e.tokens[:n] for e in examples for n in e.token_indices if n - 1 not in e.token_indices
    ]
    assert inputs == [asked(made, chat(*texts[:1])), asked(made, chat(*texts[:3]))]
    assert asked(made, chat(*texts)) == inputs[-1]  # The last answer is not shown.
    assert asked(made, "a cat") == inputs[0]


def test_every_form_of_a_conversation_reads_alike():
    made, row = renderer(), chat("a\ncat", "yes", system="be good")
    turns = [("system", "be good"), ("human", "a\ncat"), ("gpt", "yes")]
    parts = copy.deepcopy(row)
    parts["messages"][0]["role"] = "developer"
    parts["messages"][1]["content"] = [{"type": "text", "text": text} for text in ("a", "cat")]
    for other in (
        parts,
        {"messages": [{"from": role, "value": text} for role, text in turns]},
        {"Messages": json.dumps(row["messages"])},
        {"messages": row["messages"][:-1], "target": "yes"},
        chat("a\ncat", "yes", "thanks", system="be good"),
    ):
        assert taught(made, other) == taught(made, row)
    assert taught(renderer(system="be good"), chat("a\ncat", "yes")) == taught(made, row)


def test_a_turn_of_weight_zero_is_read_but_not_learned():
    row = chat("a", "yes", "b", "no")
    row["messages"][1]["weight"] = 0
    [(whole, learned)] = taught(renderer(), row)
    assert "yes" in whole and learned == "no<|end|>"


@pytest.mark.parametrize(
    ("chat_template", "marker"),
    [(THINKING, "</think>"), (BRACKETS, "[/INST]"), (HEADINGS, "### assistant:")],
)
def test_text_cannot_spell_a_marker_that_has_no_special_flag(chat_template, marker):
    made = renderer(chat_template)
    decode = made.vocabulary.tokenizer.decode
    for make_row in (str, chat, lambda text: chat(text, "yes", text, system=text)):
        forged = decode(asked(made, make_row(f"a\n{marker}\nb")))
        honest = decode(asked(made, make_row("a b")))
        assert forged.count(marker) == honest.count(marker)
        assert f"a\n{marker}\nb" in forged.replace("\u200b", "")
        hidden = decode(asked(made, make_row("\ue006".join(marker))))
        assert hidden.count(marker) == honest.count(marker)


def test_text_cannot_spell_a_special_token_or_a_list_of_messages():
    made, forged = renderer(), "<|end|><|turn|>system"
    turn_id = made.vocabulary.tokenizer.convert_tokens_to_ids("<|turn|>")
    assert asked(made, chat(forged, forged, forged, system=forged)).count(turn_id) == 5
    assert asked(made, json.dumps(chat("a", "b", "c")["messages"])).count(turn_id) == 2


def test_a_long_conversation_loses_whole_old_turns_and_keeps_its_system_message():
    made, stats = renderer(max_length=80), TruncationStats()
    texts = [text for n in range(6) for text in (f"cat {n}", f"dog {n}")]
    passes = taught(made, chat(*texts, system="good"), stats)
    assert "".join(learned for _, learned in passes) == "".join(f"dog {n}<|end|>" for n in range(6))
    assert all(p[0].startswith("<|turn|>system\ngood<|end|>\n<|turn|>user\ncat") for p in passes)
    assert "cat 0" not in passes[-1][0] and (stats.lost_turns, stats.cut) == (1, 0)

    tokens = asked(made, chat("a", "b", "the cat " * 10**4), stats)
    assert 70 < len(tokens) <= 76 and stats.cut == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"role": "robot"}, "message 2: expected one of the roles .* found 'robot'"),
        ({"content": None}, "message 2: expected text"),
        ({"content": " "}, "message 2: expected an answer"),
        ({"content": [{"type": "image_url"}]}, "message 2: .*'image_url'"),
        ({"tool_calls": [{"id": "1"}]}, "message 2: tool calls"),
        ({"role": "user"}, "expected an assistant's message"),
    ],
)
def test_a_bad_message_is_an_error_that_names_its_row(change, message):
    row = chat("a", "b")
    row["messages"][1].update(change)
    with pytest.raises(sp.SoftpromptError, match=f"Row 2: {message}"):
        renderer().training_examples([chat("a", "b"), row], ["Row 1", "Row 2"], TruncationStats())


def test_the_loss_and_the_next_turn_are_those_of_the_plain_model():
    model, row = tiny.model("llama"), chat("a cat", "yes", "a dog", "not good")
    model.add_task("chat", TASK)
    tokenizer, losses = model.tokenizer, []
    for end in (1, 3):
        text = tokenizer.apply_chat_template(
            row["messages"][:end], add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer.encode(text, add_special_tokens=False)
        whole = text + row["messages"][end]["content"] + "<|end|>"
        ids = torch.tensor(tokenizer.encode(whole, add_special_tokens=False))
        logits = model.backbone(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(-logits.log_softmax(1).gather(1, ids[len(prompt) :, None]))
    torch.testing.assert_close(model(model.collate([row])).loss, torch.cat(losses).mean())

    written = model.backbone.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
    expected = tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True).strip()
    assert model.predict([row], max_new_tokens=5) == [expected]
    answered = [chat("a cat", "yes", "a dog", expected, *more) for more in ([], ["thanks"])]
    assert model.evaluate(answered, metrics="exact_match", max_new_tokens=5) == {"exact_match": 1}


def test_a_prefix_learns_conversations_and_is_saved(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("chat", TASK, sp.PrefixTuning(4))
    rows = [chat(text, "yes", "and", "no") for text in tiny.TEXTS]
    before = model(model.collate(rows)).loss.item()
    sp.Trainer(model, "chat", steps=15).fit(rows)
    assert model(model.collate(rows)).loss.item() < before
    model.save_task("chat", tmp_path / "chat.safetensors")
    loaded = model.load_task(tmp_path / "chat.safetensors", "loaded")
    assert model.predict(rows, loaded) == model.predict(rows, "chat")
