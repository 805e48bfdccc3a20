"""Every code block in the manual runs, page by page, on tiny models."""

import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest
import tiny
import uvicorn
from server import serving

import softprompt as sp
from softprompt import serve
from softprompt.cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LABELS = ["human", "location", "number"]
pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")


class Reader:
    """Does as a page says. Launchers have tests of their own, so their command runs directly."""

    def __init__(self, monkeypatch, stack):
        self.patch, self.stack, self.names, self.port = monkeypatch, stack, {}, 8000

    def python(self, code):
        exec(code.replace("localhost:8000", f"127.0.0.1:{self.port}"), self.names)

    def sh(self, code):
        for line in re.findall(r"(?m)^[^#\n].*", code.replace("\\\n", "")):
            line = re.sub(r"^(\w+=\w+ )?((accelerate|torchrun) .*? -m )?", "", line)
            program, *words = shlex.split(line, comments=True)
            words = [str(p) for w in words for p in (Path().glob(w) if "*." in w else [w])]
            getattr(self, "script" if program == "python" else program)(*words)

    def softprompt(self, *words):
        with self.patch.context() as patch:
            if words[0] == "serve":
                words, apps = [*words, "--port", "0"], []
                patch.setattr(
                    serve, "create_app", lambda model, *_, folder: apps.append((model, folder))
                )
                patch.setattr(uvicorn.Server, "run", lambda *_: None)
                patch.setattr(signal, "signal", lambda *_: None)
            assert main(words) == 0
        if words[0] == "serve":
            [(model, folder)] = apps
            self.port = self.stack.enter_context(serving(model, folder=folder))

    def curl(self, address, *words):
        options = dict(zip(words[::2], words[1::2], strict=True))
        url = "http://" + address.replace("localhost:8000", f"127.0.0.1:{self.port}")
        request = Request(url, options["-d"].encode(), dict([options["-H"].split(": ")]))
        assert json.load(urlopen(request))["results"]

    def pip(self, _, wanted):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert wanted.strip(".[]") in project["optional-dependencies"]

    def make(self, *words):
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)

    def script(self, path, *words):
        """Benchmarks take real models and hours, so only their options are checked."""
        source = (ROOT / path).read_text()
        for option in (word[2:] for word in words if word.startswith("--")):
            assert f'"--{option}"' in source or f"{option}=" in source


@pytest.fixture
def reader(monkeypatch, stand_ins, repos):
    """With the files that the manual takes for granted."""
    rows = [{"text": f"{n} {tiny.TEXTS[n % 5]}", "label": LABELS[n % 3]} for n in range(102)]
    tiny.write(Path("train.csv"), rows[:96])
    tiny.write(Path("dev.csv"), rows[96:])
    tiny.write(Path("test.csv"), rows[96:])
    tiny.write(Path("rows.csv"), [{"text": "a cat", "task": name} for name in ("topic", "french")])
    check = sp.Trainer.__post_init__
    monkeypatch.setattr(sp.Trainer, "__post_init__", partialmethod(briefly, check))
    monkeypatch.setattr("softprompt.training.sampler.FEWEST_STEPS", 2)
    with ExitStack() as stack:
        yield Reader(monkeypatch, stack)


def briefly(trainer, check):
    trainer.steps = 1
    check(trainer)


def given_prompts(backbone):
    model = sp.PromptModel.from_pretrained(backbone)
    tasks = {"topic": sp.Task("{text}", LABELS), "french": sp.Task("French: {text}")}
    for name, task in tasks.items():
        model.add_task(name, task, sp.PromptTuning(2))
        for folder in (".", "prompts"):
            model.save_task(name, f"{folder}/{name}.safetensors")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, reader, monkeypatch):
    text = page.read_text()
    decoder = "openai-community/gpt2"
    given_prompts(decoder if decoder in text else "google/flan-t5-small")
    engine = SimpleNamespace(
        generate=lambda requests, params=None: [r["prompt_embeds"] for r in requests]
    )
    monkeypatch.setitem(
        sys.modules, "vllm", SimpleNamespace(LLM=lambda *_, **__: engine, SamplingParams=dict)
    )
    for language, code in BLOCK.findall(text):
        if language != "text":  # That is output, which a tiny model would not repeat.
            {"python": reader.python, "sh": reader.sh}[language](code)
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run `make docs`."
