"""Load `softprompt serve` on loopback, beside PEFT behind a lock and our own offline rate."""

import argparse
import asyncio
import copy
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import fastapi
import peft
import psutil
import uvicorn
from common import BACKBONES, load, read, save_tiny_model, task_for
from peer import Peer

import softprompt as sp

CLIENTS = 64
NAMES = [f"task{number}" for number in range(16)]


def serve_peft(data, port):
    """The same framework and protocol. Its active prompt is shared state, hence the lock."""
    task = task_for("sst2", read(data, "sst2", "train"))
    peer = Peer(*load("gpt2", data), task, partial(peft.PromptTuningConfig, num_virtual_tokens=20))
    for name in NAMES:
        peer.model.add_adapter(name, copy.copy(peer.config))
    app, lock = fastapi.FastAPI(), threading.Lock()

    @app.post("/predict")
    def predict(body: dict):
        with lock:
            peer.model.set_adapter(body["task"])
            return {"results": [{"prediction": label} for label in peer.classify(body["rows"])]}

    uvicorn.run(app, port=port, log_level="warning")


@contextmanager
def server(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with psutil.Popen(
        [sys.executable, *command, "--port", str(port)], stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield partial(ask, f"http://127.0.0.1:{port}/predict"), process
        finally:
            process.terminate()


def ask(url, jobs):
    """Each client sends one row, waits, and sends the next. Returns the results and the rate."""
    results, waiting = {}, iter(enumerate(jobs))

    async def client(session):
        for index, (task, row) in waiting:
            async with session.post(url, json={"task": task, "rows": [row]}) as response:
                [results[index]] = (await response.json())["results"]

    async def crowd():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))

    began = time.perf_counter()
    asyncio.run(crowd())
    return [results[n] for n in range(len(jobs))], len(jobs) / (time.perf_counter() - began)


def offline(model, jobs):
    began = time.perf_counter()
    answers = model.answer([row for _, row in jobs], [task for task, _ in jobs])
    return answers, len(jobs) / (time.perf_counter() - began)


def wrong(results, expected):
    return sum(
        ours["prediction"] != right["prediction"]
        or any(
            abs(p - right["probabilities"][k]) > 1e-4
            for k, p in ours.get("probabilities", {}).items()
        )
        for ours, right in zip(results, expected, strict=True)
    )


def prepared(backbone, tasks, folder):
    model = sp.PromptModel.from_pretrained(backbone, "float32", "cpu")
    for seed, (name, task) in enumerate(zip(NAMES, tasks, strict=True)):
        model.add_task(name, task, sp.PromptTuning(20, init=sp.init.vocabulary, seed=seed))
        model.save_task(name, folder / f"{name}.safetensors")
    model.requires_grad_(False).predict(["a"] * len(NAMES), NAMES)
    return model, server("-m", "softprompt", "serve", folder, "--device", "cpu")


def draw_jobs(rows, count):
    return [(random.choice(NAMES), row) for row in random.choices(rows, k=count)]


def race(arguments, rows, scratch):
    task = task_for("sst2", rows)
    model, ours = prepared(BACKBONES["gpt2"], [task] * 16, scratch / "gpt2")
    asked = draw_jobs(rows, arguments.requests)
    expected, alone = offline(model, asked)
    with ours as (send, _):
        results, rate = send(asked)
    with server(__file__, "--data", arguments.data) as (send, _):
        send(asked[:4])
        _, theirs = send(asked[: len(asked) // 4])
    print(f"softprompt serve: {rate:.1f} requests/s, {wrong(results, expected)} wrong")
    print(f"offline: {alone:.1f} rows/s, of which the server reaches {rate / alone:.0%}")
    print(f"PEFT behind a lock: {theirs:.1f} requests/s, so a gain of {rate / theirs:.1f}")


def soak(arguments, rows, scratch):
    task = task_for("sst2", rows)
    writing = sp.Task(task.template, generation={"max_new_tokens": 4})
    tiny = save_tiny_model(arguments.data, scratch)
    model, ours = prepared(tiny, [task] * 12 + [writing] * 4, scratch / "soak")
    with ours as (send, process):
        for quarter in range(1, 5):
            asked = draw_jobs(rows, arguments.soak // 4)
            results, rate = send(asked)
            print(
                f"tiny model, {quarter * len(asked):,} requests: {rate:.0f}/s, "
                f"{wrong(results, offline(model, asked)[0])} wrong, "
                f"{process.memory_info().rss / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--requests", type=int, default=512)
    parser.add_argument("--soak", type=int, default=20_000, help="requests to a tiny model")
    parser.add_argument("--port", type=int, help="only run PEFT's server, on this port")
    arguments = parser.parse_args()
    if arguments.port:
        serve_peft(arguments.data, arguments.port)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            random.seed(0)
            for part, wanted in ((race, arguments.requests), (soak, arguments.soak)):
                if wanted:
                    part(arguments, read(arguments.data, "sst2", "train"), Path(scratch))
