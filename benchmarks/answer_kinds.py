"""Time each kind of task through Python, the command line and the server.

The models are small, so that the library's own work shows. The prompts are untrained. A command's
time leaves out loading, and the server's includes its client, which shares the cores.
"""

import argparse
import contextlib
import json
import threading
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import gauges
from common import read

import softprompt as sp
from softprompt.cli import main as command
from softprompt.serve import create_app, http_server

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_REQUEST = 64
SINGLE_ROWS = 16


class Job(NamedTuple):
    task: sp.Task
    rows: list
    backbone: str = ENCODER
    dtype: str = "float32"
    read_once_tasks: int = 0


def make_jobs(folder, count):
    """Long rows and generated answers come in smaller numbers."""
    messages = read(folder, "banking77", "test")
    intents = sp.Task("{text}", sorted({row["label"] for row in messages}))
    messages = messages[:: len(messages) // count][:count]
    requests = read(folder, "nlupp_banking", "train", count)
    topics = sorted({intent for row in requests for intent in row["intents"]})
    tweets = read(folder, "wnut17", "train", count)
    tags = sorted({tag for row in tweets for tag in row["tags"]})
    questions = read(folder, "xquad_en", "train", max(count // 8, 1))
    document = {"text": " ".join(row["context"] for row in questions)}
    spans = sp.Task("{text}", ["person", "place"], extract="text")
    chats = [{"messages": [{"role": "user", "content": row["text"]}]} for row in messages[::32]]
    chat = sp.Task("{messages}", chat=True, generation={"min_new_tokens": 4, "max_new_tokens": 4})
    return {
        "labels": Job(intents, messages),
        "labels, int8": Job(intents, messages, dtype="int8"),
        "labels, 8 tasks that read once": Job(intents, messages, read_once_tasks=8),
        "multi-label": Job(sp.Task("{text}", topics, "intents", multi_label=True), requests),
        "tags": Job(sp.Task("{tokens}", tags, "tags", extract="tokens"), tweets),
        "spans of one long document": Job(spans, [document]),
        "extracted answers": Job(
            sp.Task("{question} {context}", target="answers", extract="context"), questions
        ),
        "conversations": Job(chat, chats, CHAT_MODEL),
    }


@contextlib.contextmanager
def serving(model):
    """Start a server on loopback, and give a function that asks it all its tasks of some rows."""
    server = http_server.create_server(create_app(model))
    with http_server.bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        connection = HTTPConnection(*listener.getsockname())

        def ask(rows):
            for start in range(0, len(rows), ROWS_PER_REQUEST):
                body = json.dumps({"rows": rows[start : start + ROWS_PER_REQUEST]}).encode()
                connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read()
                if response.status != 200:
                    raise SystemExit(f"The server answered: {text}")

        try:
            yield ask
        finally:
            server.should_exit = True
            thread.join()


def command_for(model, rows, folder):
    """A function that runs `softprompt predict` on the model as it is already loaded."""
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["predict", "--data", str(data), "--output", str(folder / "answers.jsonl")]
    for name in model.tasks:
        model.save_task(name, folder / f"{name}.safetensors")
        words += ["--prompt", str(folder / f"{name}.safetensors")]

    def run():
        with patch("softprompt.cli.predict.open_prompts", return_value=model):
            if command(words):
                raise SystemExit("`softprompt predict` failed.")

    return run


def one_at_a_time(ask, rows):
    for row in rows:
        ask([row])


def load_model(job):
    model = sp.PromptModel.from_pretrained(job.backbone, job.dtype, "cpu")
    for seed in range(job.read_once_tasks or 1):
        encoder = sp.PrefixTuning(read_once=job.read_once_tasks > 0, seed=seed)
        model.add_task(f"task{seed}", job.task, encoder)
    return model.requires_grad_(False)


def time_route(ask, rows, rounds):
    """The seconds for all rows in one call, and for each row of some that come one at a time."""
    single_rows = rows[:SINGLE_ROWS]
    calls = {"all": partial(ask, rows), "singly": partial(one_at_a_time, ask, single_rows)}
    seconds = gauges.median_seconds(calls, rounds)
    return seconds["all"], seconds["singly"] / len(single_rows)


def time_job(name, job, rounds):
    """The routes can't take turns, since a running server's threads would slow the others."""
    model = load_model(job)
    python, python_row = time_route(model.predict_all, job.rows, rounds)
    with TemporaryDirectory() as folder:
        run = command_for(model, job.rows, Path(folder))
        [command_line] = gauges.median_seconds({"command": run}, rounds).values()
    with serving(model) as ask:
        server, server_row = time_route(ask, job.rows, rounds)
    cells = [f"{1000 * t:,.1f}" for t in (python, command_line, server, python_row, server_row)]
    print(f"| {name} | {len(job.rows):,} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a folder of data sets")
    add("--kinds", nargs="+", default=[""], help="how their names begin, such as labels or tags")
    add("--rows", type=int, default=256, help="the rows of a large call (default: 256)")
    add("--rounds", type=int, default=3, help="the timed calls (default: 3)")
    arguments = parser.parse_args()
    print("| Task | Rows | Python, ms | Command | Server | One row: Python | Server |")
    print(f"|---{'|--:' * 6}|")
    for name, job in make_jobs(arguments.data, arguments.rows).items():
        if name.startswith(tuple(arguments.kinds)):
            time_job(name, job, arguments.rounds)


if __name__ == "__main__":
    main()
