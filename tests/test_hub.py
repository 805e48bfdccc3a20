"""The real `huggingface_hub`, against a stand-in for the Hub on this machine."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from huggingface_hub import ModelCard, constants

import softprompt as sp
from softprompt.cli import main


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["content-length"])), self.server.repos
        name = "/".join(self.path.split("/")[3:5])
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            repos.setdefault(name, {"private": private, "commits": {}})
            self.reply({"url": f"{constants.ENDPOINT}/{name}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.reply(
                {"files": [{**f, "uploadMode": "regular", "shouldIgnore": 0} for f in files]}
            )
        elif "/commit/" in self.path:
            files = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            commit = self.commit(
                repos[name], {f["path"]: base64.b64decode(f["content"]) for f in files}
            )
            self.reply(
                {"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/{name}/commit/{commit}"}
            )
        else:
            self.reply({"warnings": [], "errors": []})

    @staticmethod
    def commit(repo, files):
        repo["main"] = hashlib.sha1(repr(files).encode()).hexdigest()
        repo["commits"][repo["main"]] = files
        return repo["main"]

    def do_GET(self):
        parts = self.path.removeprefix("/api/models").split("?")[0].split("/")
        name = "/".join(parts[1:3])
        if (repo := self.server.repos.get(name)) is None:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if len(parts) == 3:
            return self.reply({"id": name, "private": repo["private"]})
        commit = repo.get(parts[4], parts[4])
        if commit not in repo["commits"]:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if (content := repo["commits"][commit].get(parts[5])) is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.reply(
            content, 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        )

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def repos(tmp_path, monkeypatch, folders):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.chdir(tmp_path)
        (tmp_path / "tiny-gpt2").symlink_to(folders["gpt2"])
        yield server.repos
        server.shutdown()


def test_push_and_load_by_id_and_revision(repos, capsys):
    model = sp.PromptModel.from_pretrained("tiny-gpt2")
    task = sp.Task("```\n---\n# <script>{text}", {"up": "good", "down": "bad"})
    model.add_task("mood", task, sp.PromptTuning(3))
    history = sp.Trainer(model, "mood", 2, progress=False).fit(tiny.moods(), tiny.moods())
    with pytest.raises(sp.SoftpromptError, match="others can't load"):
        model.push_task("mood", "me/mood")
    assert not repos
    first = model.push_task("mood", "me/mood", backbone="tiny-gpt2")
    before = model.predict_proba(tiny.TEXTS, "mood")
    tiny.jiggle(model)
    model.save_task("mood", "later.safetensors")
    assert main(["push", "later.safetensors", "me/mood", "--backbone", "tiny-gpt2"]) == 0
    second = json.loads(capsys.readouterr().out)["revision"]

    model.load_task("me/mood", "new")
    model.load_task("me/mood", "old", revision=first)
    assert model.predict_proba(tiny.TEXTS, "old") == before
    assert model.predict_proba(tiny.TEXTS, "new") == model.predict_proba(tiny.TEXTS, "mood")
    assert repos["me/mood"]["private"]

    old, new = (repos["me/mood"]["commits"][c]["README.md"].decode() for c in (first, second))
    assert ModelCard(old).data.base_model == "tiny-gpt2"
    assert f'"loss": {round(history.best["mood"]["loss"], 4)}' in old
    assert "scores" not in new  # They were another prompt's.
    assert "<script>" not in re.sub(r"(?ms)^(`{3,})\w+\n.*?\n\1$", "", old)
    exec(re.search(r"(?s)```python\n(.*?)\n```", new)[1])
    assert capsys.readouterr().out == f"{model.predict(['Your text'], 'mood')}\n"


def test_a_public_repository_is_never_written_unasked(repos):
    model = tiny.model("gpt2")
    model.add_task("mood", tiny.MOOD)
    model.push_task("mood", "me/open", private=False, backbone="tiny-gpt2")
    model.add_task("secret", tiny.ECHO)
    with pytest.raises(sp.SoftpromptError, match="is public"):
        model.push_task("secret", "me/open", backbone="tiny-gpt2")
    assert len(repos["me/open"]["commits"]) == 1


def test_a_peft_adapter_loads_by_id_and_a_wrong_id_says_so(repos, tmp_path):
    model = tiny.model("gpt2")
    model.add_task("ours", tiny.MOOD, sp.PrefixTuning(2))
    model.export_task("ours", "folder")
    repos["them/adapter"] = {"private": False, "commits": {}}
    Hub.commit(repos["them/adapter"], {p.name: p.read_bytes() for p in tmp_path.glob("folder/*")})
    assert model.load_task("them/adapter", task=tiny.MOOD) == "adapter"
    assert model.predict_proba(tiny.TEXTS, "adapter") == model.predict_proba(tiny.TEXTS, "ours")
    for source, revision, message in [
        ("them/nothing", None, "can't be fetched"),
        ("them/adapter", "v9", "can't be fetched"),
        ("folder/nothing", None, "no such file"),
        ("folder", "main", "is a path"),
    ]:
        with pytest.raises(sp.SoftpromptError, match=message):
            model.load_task(source, revision=revision)
