"""A folder of datasets and models behind the hub's routes that draftmill uses, for the real client to call."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.bytes_sent, self.requests = {}, 0
        self.failure = None
        self.private, self.failing_downloads = {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def files(self, repo):
        root = self.folder / repo
        return {str(path.relative_to(root)): path for path in sorted(root.rglob("*")) if path.is_file()}

    def commit(self, repo):
        return hashlib.sha1(
            repr([(p, p.stat().st_size, p.stat().st_mtime_ns) for p in self.files(repo).values()]).encode()
        ).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if model := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.model_file(*model.groups())
        if re.match(r"/api/models/[^/]+/[^/]+/tree/", path):  # transformers looks for more chat templates.
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if (model := re.fullmatch(r"/api/models/([^/]+/[^/]+)", path)) and model[1] in hub.private and not hub.failure:
            siblings = [{"rfilename": name} for name in hub.files(model[1])]
            body = {"id": model[1], "sha": hub.commit(model[1]), "private": hub.private[model[1]], "siblings": siblings}
            return self.reply(200, json.dumps(body).encode(), {})
        info = re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        route = info or re.fullmatch(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if hub.failure:
            return self.reply(hub.failure[0], b"", {"X-Error-Code": hub.failure[1]})
        if not route or not (files := hub.files(route[1])):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if route[2] not in (None, "main", commit := hub.commit(route[1])):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if info:
            card = yaml.safe_load(files["README.md"].read_text().split("---")[1]) if "README.md" in files else None
            siblings = [{"rfilename": name, "size": file.stat().st_size} for name, file in files.items()]
            body = {"id": route[1], "sha": commit, "siblings": siblings, "cardData": card}
            return self.reply(200, json.dumps(body).encode(), {})
        assert route[2] == commit, "files are fetched at the resolved commit"
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = files[route[3]].read_bytes()[first : last + 1]
        hub.bytes_sent[route[3]] = hub.bytes_sent.get(route[3], 0) + len(data)
        return self.reply(206, data, {})

    do_HEAD = do_GET

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.failure:
            return self.reply(hub.failure[0], b"", {"X-Error-Code": hub.failure[1]})
        answer = {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            hub.private[repo] = asked.get("private") or asked.get("visibility") == "private"
            answer = {"url": f"{hub.url}/{repo}"}
        elif route := re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", path):
            answer = self.preupload(json.loads(body)) if route[2] == "preupload" else self.commit(route[1], body)
        return self.reply(200, json.dumps(answer).encode(), {})

    def preupload(self, asked):
        return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in asked["files"]]}

    def commit(self, repo, body):
        (folder := self.server.folder / repo).mkdir(parents=True, exist_ok=True)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                (folder / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
        commit = self.server.commit(repo)
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{repo}/commit/{commit}"}

    def model_file(self, repo, revision, name):
        if not (files := self.server.files(repo)):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", commit := self.server.commit(repo)):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET" and self.server.failing_downloads:
            return self.reply(self.server.failing_downloads.pop(), b"", {})
        data = files[name].read_bytes()
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
