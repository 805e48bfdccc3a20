"""A stand-in for the Hub, on this machine."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler

from huggingface_hub import constants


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

    def do_PUT(self):
        settings = json.loads(self.rfile.read(int(self.headers["content-length"])))
        repo = self.server.repos["/".join(self.path.split("/")[3:5])]
        if repo.get("settings_forbidden"):
            return self.reply({"error": "Only an admin can change the settings."}, 403)
        repo["private"] = settings.get("private") or settings.get("visibility") == "private"
        self.reply({})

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
