"""The server over real sockets, with the real `openai` client."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest
import tiny
import torch
from server import call, serving, until

import softprompt as sp
from softprompt import engine
from softprompt.cli import main
from softprompt.serve import Limits, access, http_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
LONG = {"task": "echo", "rows": ["a"], "options": {"min_new_tokens": 100, "max_new_tokens": 100}}


@pytest.fixture(scope="module")
def model():
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD, sp.PromptTuning(3))
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning(2))
    model.add_task("pair", sp.Task("{a} and {b}", ["yes", "no"]))
    model.add_task("wild", tiny.MOOD, sp.PromptTuning(2))
    tiny.jiggle(model)
    next(model.encoder("wild").parameters()).data.fill_(torch.nan)
    model.add_task("wild-echo", tiny.ECHO, sp.PromptTuning(2))
    next(model.encoder("wild-echo").parameters()).data.fill_(torch.nan)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def port(model):
    with serving(model, limits=Limits(body_bytes=10_000, rows=8, new_tokens=100, queue=64)) as port:
        yield port


@pytest.fixture
def steps(monkeypatch):
    """Holds each step of decoding until it is allowed, and notes how many rows it has."""
    step, gate = engine.PackedDecodeBatch.decode, threading.Semaphore(0)
    gate.sizes = []

    def held(batch):
        groups, logits = step(batch)
        gate.sizes.append(len(groups))
        gate.acquire()
        return groups, logits

    monkeypatch.setattr(engine.PackedDecodeBatch, "decode", held)
    yield gate
    gate.release(10**4)


def pending(port):
    return call(port, "/health")[1]["pending_rows"]


def test_concurrent_requests_get_their_own_answers_beside_bad_ones(model, port):
    options = {"max_new_tokens": 6}
    names = ["mood", "echo", "wild", "wild-echo", "pair"]
    asked = [{"task": n, "rows": [t], "options": options} for t in tiny.TEXTS * 2 for n in names]
    with ThreadPoolExecutor(25) as pool:
        replies = list(pool.map(lambda body: call(port, "/predict", body), asked))
    for body, (status, reply) in zip(asked, replies, strict=True):
        assert status == {"wild": 500, "wild-echo": 500, "pair": 400}.get(body["task"], 200)
        if status == 200:
            [result], [expected] = (
                reply["results"],
                model.answer(body["rows"], body["task"], **options),
            )
            assert result["prediction"] == expected["prediction"]
            assert result.get("probabilities") == pytest.approx(
                expected.get("probabilities"), abs=1e-5
            )
    assert pending(port) == 0


def test_others_join_a_running_decode_and_share_a_pass(port, steps, monkeypatch):
    scores, passes = engine.scores, []
    monkeypatch.setattr(engine, "scores", lambda b, rows: passes.append(rows) or scores(b, rows))
    with ThreadPoolExecutor(4) as pool:
        long = pool.submit(call, port, "/predict", LONG)
        until(lambda: steps.sizes)
        short = [
            pool.submit(call, port, "/predict", body)
            for body in (
                {"task": "mood", "rows": ["a cat"]},
                {"task": "pair", "rows": [{"a": "one", "b": "two"}]},
                {"task": "echo", "rows": ["dog"], "options": {"max_new_tokens": 3}},
            )
        ]
        until(lambda: pending(port) == 4)
        time.sleep(0.2)  # They are counted just before they are queued.
        steps.release(10)
        assert [reply.result()[0] for reply in short] == [200] * 3 and not long.done()
        assert 2 in steps.sizes and [len({row.prompt for row in rows}) for rows in passes] == [2]
        steps.release(100)
        assert long.result()[0] == 200


@pytest.mark.parametrize("streams", [False, True])
def test_a_dropped_client_frees_its_row(port, steps, streams):
    connection = HTTPConnection("127.0.0.1", port)
    body = {"model": "echo", "prompt": "a", "max_tokens": 100, "stream": streams}
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    until(lambda: steps.sizes)
    connection.close()
    until(lambda: pending(port) == 0)
    steps.release(100)
    assert call(port, "/predict", {"task": "mood", "rows": ["a"]})[0] == 200
    assert len(steps.sizes) == 1


def test_a_full_queue_refuses_at_once(port, steps):
    with ThreadPoolExecutor(8) as pool:
        body = {"task": "echo", "rows": ["a"] * 8, "options": {"max_new_tokens": 3}}
        accepted = [pool.submit(call, port, "/predict", body) for _ in range(8)]
        until(lambda: pending(port) == 64)
        assert call(port, "/predict", body)[0] == 429
        steps.release(100)
        assert {reply.result()[0] for reply in accepted} == {200}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/predict", {"task": "../mood.safetensors", "rows": ["a"]}, 404, "'mood', 'echo'"),
        ("/predict", {"task": "mood", "rows": "/etc/passwd.csv"}, 400, "rows"),
        ("/predict", {"task": ["mood"], "rows": ["a", "b"]}, 400, "one task per row"),
        ("/predict", {"task": "mood", "rows": [{"words": "a"}]}, 400, "column 'text'"),
        ("/predict", {"task": "mood", "rows": ["\ud800"]}, 400, "surrogate|string"),
        ("/predict", b"{", 400, "JSON"),
        ("/predict", {**LONG, "options": {"colour": 1}}, 400, "colour"),
        ("/predict", {**LONG, "options": {"stop_strings": "\ud83d"}}, 400, "surrogate"),
        ("/predict", {**LONG, "options": {"temperature": 10**400}}, 400, "temperature"),
        ("/predict", {"task": "mood", "rows": ["a" * 10_000]}, 413, "10,000"),
        ("/predict", {"task": "mood", "rows": ["a"] * 9}, 413, "9 rows"),
        ("/predict", {"task": "mood", "rows": ["a " * 200]}, 413, "160 tokens"),
        ("/predict", {**LONG, "options": {"max_new_tokens": 101}}, 413, "100 new tokens"),
        ("/predict", {**LONG, "options": {"num_beams": 9}}, 413, "beams"),
        ("/v1/completions", {"model": "echo", "prompt": "a", "n": 10**12}, 413, "rows"),
        ("/v1/completions", {"model": "echo", "prompt": "a", "echo": True}, 400, "echo"),
        ("/v1/embeddings", {}, 404, "endpoints"),
    ],
)
def test_a_bad_request_is_told_why(port, path, body, status, message):
    found, reply = call(port, path, body)
    assert found == status and re.search(message, reply["error"]["message"])


def test_the_openai_client(model, port):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    create = client.completions.create
    assert [entry.id for entry in client.models.list()] == list(model.tasks)
    assert client.models.retrieve("mood").id == "mood"
    assert create(model="mood", prompt="a").choices[0].text == model.predict(["a"], "mood")[0]
    with pytest.raises(openai.NotFoundError):
        create(model="nobody", prompt="a", stream=True)

    for seed in range(4):
        options = {"temperature": 2.0, "seed": seed}
        [whole] = model.generate(["a"], "echo", max_new_tokens=30, **options)
        stop = whole[len(whole) // 2 :][:3]
        texts = model.generate([*"aabb"], "echo", max_new_tokens=30, stop_strings=stop, **options)
        asked = {"model": "echo", "prompt": ["a", "b"], "n": 2, "max_tokens": 30, "stop": stop}
        reply = create(**asked, **options)
        assert [choice.text for choice in reply.choices] == texts
        assert reply.choices[0].finish_reason == "stop"
        *chunks, last = create(
            **asked, **options, stream=True, stream_options={"include_usage": True}
        )
        pieces = [chunk.choices[0] for chunk in chunks]
        assert ["".join(p.text for p in pieces if p.index == n) for n in range(4)] == texts
        assert len(pieces) > 8 and last.usage == reply.usage
    assert create(model="echo", prompt="a", max_tokens=2).choices[0].finish_reason == "length"


def test_a_stalled_body_is_given_up_on(port, monkeypatch):
    monkeypatch.setattr(access, "BODY_SECONDS", 0.05)
    assert call(port, "/predict", b"{", **{"Content-Length": "99"})[0] == 408


def test_a_client_that_stops_reading_is_dropped(model, monkeypatch):
    monkeypatch.setattr(http_server, "STALLED_READER_SECONDS", 0.05)
    body = json.dumps({"model": "mood", "prompt": "a", "n": 256, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        with serving(model, send_buffer_bytes=1024) as port:
            client.connect(("127.0.0.1", port))
            client.sendall(head + b"\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
            assert client.recv(12) == b"HTTP/1.1 200"
        # The server has shut down, without having sent the whole stream.
        assert b"[DONE]" not in client.makefile("rb").read()


def test_a_trainable_encoder_is_served_without_dropout():
    class WithDropout(sp.PromptTuning):
        def forward(self):
            embeddings = super().forward().embeddings
            return sp.Prompt(torch.nn.functional.dropout(embeddings, 0.5, self.training))

    model = tiny.model("gpt2").train()
    model.add_task("mood", tiny.MOOD, WithDropout(3))
    with serving(model) as port:
        _, reply = call(port, "/predict", {"task": "mood", "rows": ["a cat"]})
    [expected] = model.eval().predict_proba(["a cat"])
    assert reply["results"][0]["probabilities"] == pytest.approx(expected, abs=1e-6)


def test_the_limit_on_new_tokens_cuts_only_the_tasks_that_exceed_it():
    model = tiny.model("gpt2")
    model.add_task("short", tiny.ECHO.replace(generation={"max_new_tokens": 2}))
    model.add_task("long", tiny.ECHO.replace(generation={"max_new_tokens": 30}))
    with serving(model, limits=Limits(new_tokens=9)) as port:
        _, reply = call(port, "/predict", {"task": ["short", "long"], "rows": ["a", "a"]})
    expected = model.answer(["a"], "short") + model.answer(["a"], "long", max_new_tokens=9)
    assert reply["results"] == expected and expected[0] != expected[1]


def test_who_may_ask(model, port):
    assert call(port, "/v1/models", Host="rebound.example")[0] == 403
    assert call(port, "/predict", LONG, Origin="https://page.example")[0] == 403
    with serving(model, api_key="sesame") as guarded:
        assert call(guarded, "/health")[0] == 200
        for key, status in [
            ("", 401),
            ("Bearer s", 401),
            ("Bearer é", 401),
            ("Bearer sesame", 200),
        ]:
            assert call(guarded, "/v1/models", Authorization=key)[0] == status


def test_another_address_needs_a_key(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("SOFTPROMPT_API_KEY", raising=False)
    assert main(["serve", str(tmp_path), "--host", "0.0.0.0"]) == 1
    assert "needs an API key" in capsys.readouterr().err


def test_the_command_skips_broken_files_and_finishes_its_work_on_sigterm(folders, tmp_path):
    model, other = sp.PromptModel.from_pretrained(folders["gpt2"]), tiny.model("t5")
    for owner, name in ((model, "echo"), (model, "huge"), (other, "alien")):
        owner.add_task(name, tiny.ECHO, sp.PromptTuning(2))
        next(owner.encoder(name).parameters()).data.fill_(1e38 * (name == "huge"))
        owner.save_task(name, tmp_path / f"{name}.safetensors")
    (tmp_path / "broken.safetensors").write_text("oops")
    line = [sys.executable, "-m", "softprompt", "serve", tmp_path, "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = "".join(server.stderr.readline() for _ in range(5))
            assert all(f"{name}.safetensors" in said for name in ("huge", "alien", "broken"))
            port = int(re.search(r"'echo' at http://127\.0\.0\.1:(\d+)", said)[1])
            assert call(port, "/health")[1]["skipped_files"] == 3
            with ThreadPoolExecutor() as pool:
                reply = pool.submit(call, port, "/predict", {**LONG, "rows": ["a"] * 256})
                until(lambda: pending(port) or reply.done())
                server.send_signal(signal.SIGTERM)
                assert len(reply.result()[1]["results"]) == 256
            assert server.wait(60) == 0
        finally:
            server.kill()
