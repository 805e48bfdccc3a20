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
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest
import tiny
import uvicorn
from server import serving

import softprompt as sp
from softprompt import classifier, engine, serve
from softprompt.cli import demo, main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if re.search("```(python|sh)", page.read_text("utf-8"))]
LABELS = ["human", "location", "number"]
pytestmark = pytest.mark.filterwarnings("ignore::softprompt.SoftpromptWarning")


class Reader:
    """Does as a page says. Launchers have tests of their own, so their command runs directly."""

    def __init__(self, monkeypatch, stack):
        self.patch, self.stack, self.names, self.port = monkeypatch, stack, {}, 8000

    def python(self, code):
        code = code.replace("localhost:8000", f"127.0.0.1:{self.port}")
        exec(code.replace("time.sleep(3)", "time.sleep(0)"), self.names)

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

    def head(self, _option, count, source, _redirect, target):
        lines = Path(source).read_bytes().splitlines(keepends=True)
        Path(target).write_bytes(b"".join(lines[: int(count)]))

    def tail(self, _option, first_line, source, _redirect, target):
        lines = Path(source).read_bytes().splitlines(keepends=True)
        Path(target).write_bytes(b"".join(lines[int(first_line) - 1 :]))

    def pip(self, _, wanted):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(wanted.strip(".[]").split(",")) <= project["optional-dependencies"].keys()

    def make(self, *words):
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)

    def script(self, path, *words):
        """Benchmarks take real models and hours, so only their options are checked."""
        source = (ROOT / path).read_text()
        for option in (word[2:] for word in words if word.startswith("--")):
            assert f'"--{option}"' in source or f"{option}=" in source


@cache
def some_tickets():
    """The shortest of each intent's tickets, since a tiny tokenizer makes many tokens of a word."""
    rows = [json.loads(line) for line in demo.TICKETS.read_bytes().splitlines()]
    rows.sort(key=lambda row: len(row["text"]))
    by_intent = [[row for row in rows if row["intent"] == intent][:12] for intent in demo.INTENTS]
    return [row for one_of_each in zip(*by_intent, strict=True) for row in one_of_each]


@pytest.fixture
def reader(monkeypatch, stand_ins, repos):
    """With the bundled tickets, runs of one step, and a stand-in for vLLM."""
    Path("tickets.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some_tickets()))
    monkeypatch.setattr(demo, "TICKETS", Path("tickets.jsonl").resolve())

    load_language_model = engine.load
    check_trainer = sp.Trainer.__post_init__

    def load(name, *args, **options):
        if not name.startswith("sentence-transformers/"):
            return load_language_model(name, *args, **options)
        model = tiny.sentence_encoder()
        model.backbone.config.name_or_path = name
        return model.backbone, model.tokenizer

    def train_briefly(trainer):
        trainer.steps = 1
        check_trainer(trainer)

    def generate(requests, _params):
        return [request["prompt_embeds"] for request in requests]

    llm = SimpleNamespace(generate=generate)
    vllm = SimpleNamespace(LLM=lambda *_, **__: llm, SamplingParams=dict)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(engine, "load", load)
    monkeypatch.setattr(sp.Trainer, "__post_init__", train_briefly)
    with ExitStack() as stack:
        stack.callback(classifier._load.cache_clear)  # It would keep a stand-in for later tests.
        yield Reader(monkeypatch, stack)


def write_question_files():
    """Write the data and the prompts that the page on recipes takes for granted."""
    rows = [{"text": f"{n} {tiny.TEXTS[n % 5]}", "label": LABELS[n % 3]} for n in range(102)]
    tiny.write(Path("train.csv"), rows[:96])
    tiny.write(Path("dev.csv"), rows[96:])
    model = sp.PromptModel.from_pretrained("openai-community/gpt2")
    model.add_task("topic", sp.Task("{text}", LABELS), sp.PromptTuning(2))
    model.save_task("topic", "prompts/topic.safetensors")


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=page_name)
def test_a_pages_code_runs(page, reader):
    if page.name == "recipes.md":
        write_question_files()
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language != "text":  # That is output, which a tiny model would not repeat.
            {"python": reader.python, "sh": reader.sh}[language](code)


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page_name(page)}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md"]
    assert [path for path in paths if f"]({path})" not in readme] == []


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run `make docs`."


def test_the_api_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in sp.__all__ if f"### `sp.{name}" not in page] == []
