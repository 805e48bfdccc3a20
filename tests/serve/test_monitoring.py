"""Metrics, the log and the schema."""

import logging
import re

import pytest
import tiny
from prometheus_client.parser import text_string_to_metric_families
from server import call, serving, until


@pytest.fixture(scope="module")
def model():
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.add_task("echo", tiny.ECHO.replace(generation={"max_new_tokens": 3}))
    return model


def test_requests_are_counted_and_logged_without_their_text(model, caplog):
    caplog.set_level(logging.INFO, "softprompt.serve")
    with serving(model) as port:
        call(port, "/predict", {"rows": ["secret", "secret two"]})
        call(port, "/predict", {"task": "mood", "rows": [{"secret": "a"}]})
        call(port, "/predict", {"task": "secret", "rows": ["a"]})
        call(port, "/v1/models/secret?secret")
        call(port, "/secret")
        until(lambda: len(caplog.messages) == 5)
        _, text = call(port, "/metrics")
    assert "secret" not in text + caplog.text and len(caplog.messages) == 6
    line = r"POST /predict status=200 ms=\d+ rows=2 task=mood@\w{12},echo@\w{12}"
    assert re.fullmatch(line, caplog.messages[0])

    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values[sample.name.removeprefix("softprompt_"), *sample.labels.values()] = sample.value
    assert values["requests_total", "/predict", "200", "echo"] == 1
    assert values["errors_total", "400", "mood"] == 1
    assert values["errors_total", "404", ""] == 3
    assert values["request_duration_seconds_count", "/predict", "mood"] == 2
    assert values["batch_size_sum", "score"] == values["batch_size_sum", "prefill"] == 2
    assert values["pending_rows",] == 0


def test_the_log_names_the_endpoint_of_the_docs_and_of_a_refused_request(model, caplog):
    caplog.set_level(logging.INFO, "softprompt.serve")
    with serving(model, api_key="sesame") as port:
        call(port, "/docs", Authorization="Bearer sesame")
        _, schema = call(port, "/openapi.json", Authorization="Bearer sesame")
        paths = [path for path in schema["paths"] if "{" not in path]
        for path in [*paths, "/secret"]:
            call(port, path, Authorization="Bearer wrong")
    endpoints = [message.split()[1] for message in caplog.messages]
    assert sorted(endpoints) == sorted(["/docs", "/openapi.json", *paths, "-"])


def test_the_schema_and_metrics_are_behind_the_same_access_rules(model):
    with serving(model, api_key="sesame") as guarded, serving(model) as local:
        for path in ("/metrics", "/docs", "/openapi.json"):
            assert call(guarded, path)[0] == 401
            assert call(guarded, path, Authorization="Bearer sesame")[0] == 200
            assert call(local, path, Origin="https://page.example")[0] == 403
        assert call(guarded, "/v1/chat/completions", {})[0] == 401
        _, schema = call(local, "/openapi.json")
    for path in ("/predict", "/v1/completions", "/v1/chat/completions"):
        operation = schema["paths"][path]["post"]
        assert list(operation["responses"]) == ["200", "4XX"]
        for body in (operation["requestBody"], *operation["responses"].values()):
            assert "$ref" in body["content"]["application/json"]["schema"]
