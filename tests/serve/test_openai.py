"""Chat completions, log-probabilities and usage, with the real `openai` client."""

import json
import math

import openai
import pytest
import tiny
import torch
from server import call, serving

import softprompt as sp
from softprompt.serve import schemas

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
MESSAGES = [
    {"role": "system", "content": "be good"},
    {"role": "user", "content": "a cat"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": [{"type": "text", "text": "the red dog"}]},
]
CHOSEN = ["mood", "tags", "unsure", "spans"]


@pytest.fixture(scope="module")
def model():
    model = tiny.model("gpt2")
    model.add_task("chat", sp.Task("{messages}", chat=True), sp.PrefixTuning(2))
    model.add_task("echo", tiny.ECHO)
    model.add_task("beams", tiny.ECHO.replace(generation={"num_beams": 2}))
    model.add_task("pair", sp.Task("{a} and {b}", ["yes", "no"]))
    model.add_task("mood", tiny.MOOD, sp.PromptTuning(3))
    model.add_task("unsure", tiny.MOOD.replace(threshold=1))
    tags = sp.Task("{text}", ["red", "blue"], multi_label=True, threshold=0)
    model.add_task("tags", tags, sp.PrefixTuning(2))
    model.add_task("spans", sp.Task("{text}", ["pet", "hue"], extract="text"), sp.PrefixTuning(2))
    model.add_task("ending", tiny.MOOD.replace(long_texts="keep_end"))
    tiny.jiggle(model)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as port:
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def test_a_conversation_is_answered_whole_or_streamed(model, client):
    options = {"temperature": 1.5, "seed": 3}
    rows = [{"messages": MESSAGES}] * 2
    texts = model.predict(rows, "chat", max_new_tokens=12, **options)
    asked = {"model": "chat", "messages": MESSAGES, "n": 2, "max_completion_tokens": 12}
    asked |= {"logprobs": True, "top_logprobs": 2, **options}
    reply = client.chat.completions.create(**asked)
    schemas.ChatResponse.model_validate(reply.to_dict())
    assert [choice.message.content for choice in reply.choices] == texts
    assert reply.system_fingerprint == client.models.retrieve("chat").version
    prompt_tokens = len(model.inputs(rows, "chat")[0].example.tokens)
    # An end token is counted, but has no entry among the log-probabilities.
    lengths = [len(c.logprobs.content) + (c.finish_reason == "stop") for c in reply.choices]
    assert reply.usage.prompt_tokens == prompt_tokens
    assert reply.usage.completion_tokens == sum(lengths) and max(lengths) == 12

    # The client's own helper puts the pieces together.
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        assert len(list(stream)) > 10
        streamed = stream.current_completion_snapshot
    assert streamed.usage == reply.usage
    for piecewise, whole in zip(streamed.choices, reply.choices, strict=True):
        assert piecewise.message.content == whole.message.content
        assert (piecewise.message.role, piecewise.finish_reason) == (
            "assistant",
            whole.finish_reason,
        )
        assert piecewise.logprobs.content == whole.logprobs.content


def test_logprobs_are_those_of_the_plain_model(model, client):
    [(_, example)] = model.inputs(["a cat"], "echo")
    plain = model.backbone.generate(
        torch.tensor([example.tokens]),
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(plain.logits).log_softmax(1).topk(3)  # [tokens, 3]
    asked = {"model": "echo", "max_tokens": 4}
    messages = [{"role": "user", "content": "a cat"}]
    reply = client.chat.completions.create(
        **asked, messages=messages, logprobs=True, top_logprobs=3
    )
    content = reply.choices[0].logprobs.content
    found = [[other.logprob for other in token.top_logprobs] for token in content]
    torch.testing.assert_close(torch.tensor(found), best.values)
    assert [t.token for t in content] == [model.tokenizer.decode(n) for n in best.indices[:, 0]]

    reply = client.completions.create(**asked, prompt="a cat", logprobs=0)
    schemas.CompletionResponse.model_validate(reply.to_dict())
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx([t.logprob for t in content])


def test_a_task_with_one_field_answers_the_last_message(model, client):
    [expected] = model.predict_all(["the red dog"], CHOSEN)
    assert expected["unsure"] is None and expected["tags"] and expected["spans"]
    for name, prediction in expected.items():
        reply = client.chat.completions.create(model=name, messages=MESSAGES, logprobs=True)
        text = reply.choices[0].message.content
        assert (text if name == "mood" else json.loads(text)) == prediction
        assert reply.usage.completion_tokens > 0

    reply = client.chat.completions.create(
        model="mood", messages=MESSAGES, logprobs=True, top_logprobs=5
    )
    [token] = reply.choices[0].logprobs.content
    found = {other.token: math.exp(other.logprob) for other in token.top_logprobs}
    assert found == pytest.approx(model.predict_proba(["the red dog"], "mood")[0], abs=1e-6)


def test_several_tasks_are_asked_of_every_row(model, client):
    port, rows = client.base_url.port, tiny.TEXTS[:3]
    status, reply = call(port, "/predict", {"tasks": CHOSEN, "rows": rows})
    schemas.PredictResponse.model_validate(reply)
    found = [{name: r["prediction"] for name, r in row.items()} for row in reply["results"]]
    assert status == 200 and found == model.predict_all(rows, CHOSEN)

    row = {"text": "a", "a": "a", "b": "b", "messages": MESSAGES}
    _, reply = call(port, "/predict", {"rows": [row], "options": {"max_new_tokens": 2}})
    assert list(reply["results"][0]) == list(reply["versions"]) == list(model.tasks)
    status, reply = call(port, "/predict", {"tasks": ["mood", "pair"], "rows": [row, "a"]})
    assert status == 400 and reply["error"]["message"].startswith("Row 2")


def test_an_overlong_input_is_refused_as_openai_refuses_it(client):
    for name, messages in (
        ("mood", [{"role": "user", "content": "a " * 200}]),
        ("chat", MESSAGES[1:3] * 20 + MESSAGES[3:]),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model=name, messages=messages, stream=True)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.completions.create(model="echo", prompt="a " * 200)
    assert client.completions.create(model="ending", prompt="a " * 200).usage.prompt_tokens > 150


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "pair"}, "a chat fills only one"),
        ({"messages": MESSAGES[:3]}, "last message must be the user"),
        ({"messages": []}, "no message from the user"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "message 1: .*robot"),
        ({"messages": [{"content": "a"}]}, "each with a .*role"),
        ({"tools": [{"type": "function"}]}, "tools.* is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format.* is not supported"),
        ({"top_logprobs": 2}, "needs .*logprobs"),
        ({"model": "beams", "logprobs": True}, "beam search"),
    ],
)
def test_a_bad_chat_request_is_told_why(client, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(**{"model": "chat", "messages": MESSAGES, **change})


def test_each_task_of_a_mixed_request_keeps_its_rule_for_long_texts(model, client):
    rows = ["good " * 500, "red"]
    reply = call(client.base_url.port, "/predict", {"task": ["ending", "tags"], "rows": rows})
    with pytest.warns(sp.SoftpromptWarning):
        expected = model.predict(rows, ["ending", "tags"])
    assert [result["prediction"] for result in reply[1]["results"]] == expected
    assert (
        call(client.base_url.port, "/predict", {"task": ["tags", "ending"], "rows": rows})[0] == 413
    )
