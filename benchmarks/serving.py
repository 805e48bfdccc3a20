"""Load `softprompt serve` on loopback, and compare it with the same rows answered offline.

    python benchmarks/serving.py --data DATA

`mixed` sends staggered requests to classify and to generate, while prompt files are replaced.
`peft` compares classifying with PEFT behind a lock. `soak` watches the memory of a long run.
"""

import argparse
import asyncio
import copy
import hashlib
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import fastapi
import numpy as np
import psutil
import uvicorn
from common import BACKBONES, load, read, save_tiny_model, task_for

import softprompt as sp

CLIENTS = 64
NAMES = [f"task{number}" for number in range(16)]
NUM_GENERATING = 4
NEW_TOKENS = 16
MEAN_PAUSE_SECONDS = 0.02
REPLACE_SECONDS = 1.0


class Reply(NamedTuple):
    """A failed request has no result and no version."""

    result: dict | None
    version: str | None
    seconds: float


def serve_peft(data, port):
    """The same framework and protocol. Its active prompt is shared state, hence the lock."""
    import peft
    from peer import Peer

    task = task_for("sst2", read(data, "sst2", "train"))
    peer = Peer(*load("gpt2", data), task, partial(peft.PromptTuningConfig, num_virtual_tokens=20))
    for name in NAMES:
        peer.model.add_adapter(name, copy.copy(peer.config))
    app, lock = fastapi.FastAPI(), threading.Lock()

    @app.post("/predict")
    def predict(body: dict):
        with lock:
            peer.model.set_adapter(body["task"])
            results = [{"prediction": label} for label in peer.classify(body["rows"])]
        return {"results": results, "versions": {body["task"]: "peft"}}

    uvicorn.run(app, port=port, log_level="warning")


@contextmanager
def server(*command):
    """Start a server, and yield a function that sends it jobs, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, *command, "--port", str(port)]
    with psutil.Popen(line, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield partial(send_jobs, f"http://127.0.0.1:{port}/predict"), process
        finally:
            process.terminate()


def send_jobs(url, jobs, mean_pause=0.0):
    """Each client pauses at random, sends one row, and waits. Returns the replies and the rate."""
    replies, waiting = {}, iter(enumerate(jobs))

    async def client(session):
        for index, (task, row) in waiting:
            await asyncio.sleep(mean_pause * random.expovariate(1))
            sent = time.perf_counter()
            async with session.post(url, json={"task": task, "rows": [row]}) as response:
                body = await response.json()
            seconds = time.perf_counter() - sent
            if response.ok:
                replies[index] = Reply(body["results"][0], body["versions"][task], seconds)
            else:
                replies[index] = Reply(None, None, seconds)

    async def all_clients():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))

    began = time.perf_counter()
    asyncio.run(all_clients())
    return [replies[n] for n in range(len(jobs))], len(jobs) / (time.perf_counter() - began)


class Prompts:
    """Two versions of each task. `model` has every one, under the name of its version."""

    def __init__(self, backbone, tasks, scratch):
        self.model = sp.PromptModel.from_pretrained(backbone, "float32", "cpu")
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.files = {name: [] for name in NAMES}
        self.num_replaced = 0
        spare_folder = Path(tempfile.mkdtemp(dir=scratch))
        for seed, (name, task) in enumerate(zip(NAMES * 2, tasks * 2, strict=True)):
            path = spare_folder / f"{seed}.safetensors"
            self.model.add_task(name, task, sp.PromptTuning(20, init=sp.init.vocabulary, seed=seed))
            self.model.save_task(name, path)
            self.model.remove_task(name)
            self.model.load_task(path, hashlib.sha256(path.read_bytes()).hexdigest()[:12])
            self.files[name].append(path)
            shutil.copyfile(path, self.folder / f"{name}.safetensors")

    def serve(self):
        return server("-m", "softprompt", "serve", self.folder, "--device", "cpu")

    @contextmanager
    def being_replaced(self):
        """Overwrite one file after another with its other version."""
        stop = threading.Event()

        def replace():
            while not stop.wait(REPLACE_SECONDS):
                lap, place = divmod(self.num_replaced, len(NAMES))
                name = NAMES[-1 - place * 5 % len(NAMES)]  # Five is coprime with their number.
                shutil.copyfile(self.files[name][lap % 2], self.folder / f"{name}.safetensors")
                self.num_replaced += 1

        thread = threading.Thread(target=replace)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def check(self, jobs, replies):
        """Answer each row offline, by the version that its reply names. Returns (wrong, rate)."""
        served = [(row, r) for (_, row), r in zip(jobs, replies, strict=True) if r.result]
        versions = [reply.version for _, reply in served]
        in_use = list(set(versions))
        self.model.predict(["a"] * len(in_use), in_use, max_new_tokens=1)  # Warm, as a server is.
        began = time.perf_counter()
        expected = self.model.answer([row for row, _ in served], versions)
        rate = len(served) / (time.perf_counter() - began)
        pairs = zip(served, expected, strict=True)
        num_right = sum(agree(reply.result, right) for (_, reply), right in pairs)
        return len(jobs) - num_right, rate


def agree(result, expected):
    probabilities = expected.get("probabilities", {})
    close = all(abs(result["probabilities"][k] - p) <= 1e-4 for k, p in probabilities.items())
    return close and result["prediction"] == expected["prediction"]


def draw_jobs(rows, count):
    return [(random.choice(NAMES), row) for row in random.choices(rows, k=count)]


def mixed_tasks(rows, new_tokens):
    classifying = task_for("sst2", rows)
    generating = sp.Task(classifying.template, generation={"max_new_tokens": new_tokens})
    return [classifying] * (len(NAMES) - NUM_GENERATING) + [generating] * NUM_GENERATING


def mixed(arguments, rows, scratch):
    backbone = save_tiny_model(arguments.data, scratch) if arguments.tiny else BACKBONES["gpt2"]
    prompts = Prompts(backbone, mixed_tasks(rows, NEW_TOKENS), scratch)
    jobs = draw_jobs(rows, arguments.requests)
    with prompts.serve() as (send, _), prompts.being_replaced():
        replies, rate = send(jobs, MEAN_PAUSE_SECONDS)
    num_wrong, offline_rate = prompts.check(jobs, replies)
    num_versions = len({reply.version for reply in replies if reply.version})
    print(f"{prompts.num_replaced} files were replaced, and {num_versions} versions answered")
    print(f"softprompt serve: {rate:.1f} requests/s, {num_wrong} of {len(jobs)} wrong or failed")
    print(f"offline: {offline_rate:.1f} rows/s, so the server reaches {rate / offline_rate:.0%}")
    kinds = {"classifying": NAMES[:-NUM_GENERATING], "generating": NAMES[-NUM_GENERATING:]}
    for kind, names in {"all": NAMES, **kinds}.items():
        seconds = [r.seconds for (name, _), r in zip(jobs, replies, strict=True) if name in names]
        median, slowest = np.percentile(seconds, [50, 99])
        print(f"latency, {kind}: median {median:.3f} s, 99th percentile {slowest:.3f} s")


def against_peft(arguments, rows, scratch):
    prompts = Prompts(BACKBONES["gpt2"], [task_for("sst2", rows)] * len(NAMES), scratch)
    jobs = draw_jobs(rows, arguments.requests)
    with prompts.serve() as (send, _):
        replies, rate = send(jobs)
    num_wrong, offline_rate = prompts.check(jobs, replies)
    with server(__file__, "--data", arguments.data) as (send, _):
        send(jobs[:4])
        _, peft_rate = send(jobs[: len(jobs) // 4])
    print(f"softprompt serve: {rate:.1f} requests/s, {num_wrong} wrong")
    print(f"offline: {offline_rate:.1f} rows/s, so the server reaches {rate / offline_rate:.0%}")
    print(f"PEFT behind a lock: {peft_rate:.1f} requests/s, so a gain of {rate / peft_rate:.1f}")


def soak(arguments, rows, scratch):
    prompts = Prompts(save_tiny_model(arguments.data, scratch), mixed_tasks(rows, 4), scratch)
    with prompts.serve() as (send, process), prompts.being_replaced():
        for quarter in range(1, 5):
            jobs = draw_jobs(rows, arguments.soak // 4)
            replies, rate = send(jobs)
            num_wrong, _ = prompts.check(jobs, replies)
            print(
                f"tiny model, {quarter * len(jobs):,} requests: {rate:.0f}/s, {num_wrong} wrong, "
                f"{process.memory_info().rss / 1e6:.0f} MB"
            )


PARTS = {"mixed": mixed, "peft": against_peft, "soak": soak}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of data sets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["mixed"])
    parser.add_argument("--requests", type=int, default=640)
    parser.add_argument("--tiny", action="store_true", help="run `mixed` on a tiny random model")
    parser.add_argument("--soak", type=int, default=20_000, help="the requests of `soak`")
    parser.add_argument("--port", type=int, help="only run PEFT's server, on this port")
    arguments = parser.parse_args()
    if arguments.port:
        serve_peft(arguments.data, arguments.port)
    else:
        random.seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            for part in arguments.parts:
                PARTS[part](arguments, read(arguments.data, "sst2", "train"), Path(scratch))
