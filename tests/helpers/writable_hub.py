"""A stand-in for the Hugging Face hub that has accounts, repositories and commits, on the loopback address."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.helpers.hub import serve_hub

_API = r"/api/models/([^/]+/[^/]+)"
_ROUTES = {
    r"/api/whoami-v2": "whoami",
    r"/api/validate-yaml": "accept",
    r"/api/repos/create": "create",
    r"/large/(\w+)": "take_large_file",
    rf"{_API}/preupload/main": "preupload",
    rf"{_API}/commit/main": "commit",
    rf"{_API}/tree/([^/]+)": "tree",
    rf"{_API}(?:/revision/([^/]+))?": "info",
    r"/([^/]+/[^/]+)\.git/info/lfs/objects/batch": "batch",
    r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": "file",
}
_WITH_REPOSITORY = ("preupload", "commit", "tree", "info", "batch", "file")


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)  # the files of each, oldest first

    @property
    def files(self):
        return self.commits[self.resolve("main")]

    def commit(self, files):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        return list(self.commits)[-1] if revision in (None, "main") else revision


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        for pattern, route in _ROUTES.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                return self.take(route, *match.groups())
        return self.answer({"error": "no such route"}, 404)

    do_HEAD = do_POST = do_PUT = do_GET

    def take(self, route, *arguments):
        if route in self.hub.failing:
            return self.answer({"error": "Storage quota exceeded"}, 403)
        if route in _WITH_REPOSITORY:
            self.name, *arguments = arguments
            if self.name not in self.hub.repositories:
                return self.answer({}, 404, {"x-error-code": "RepoNotFound"})
            self.repository = self.hub.repositories[self.name]
        return getattr(self, route)(*arguments)

    def whoami(self):
        is_valid = self.headers.get("authorization") == "Bearer made-up"
        self.answer(self.hub.account if is_valid else {"error": "Invalid credentials"}, 200 if is_valid else 401)

    def accept(self):
        self.answer({})

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        exists = name in self.hub.repositories
        if not exists:
            is_private = request.get("private") or request.get("visibility") == "private"
            self.hub.add(name, {".gitattributes": b""}, private=bool(is_private))
        self.answer({"url": f"{self.endpoint}/{name}"}, 409 if exists else 200)

    def preupload(self):
        files = json.loads(self.body)["files"]
        for file in files:
            is_large = file["path"].endswith((".safetensors", ".gguf"))
            file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
        self.answer({"files": files})

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.endpoint}/large/{each['oid']}"}}
        self.answer({"objects": objects})

    def take_large_file(self, oid):
        self.hub.large_files[oid] = self.body
        self.answer({})

    def commit(self):
        files = dict(self.repository.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.hub.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        sha = self.repository.commit(files)
        self.answer({"commitUrl": f"{self.endpoint}/{self.name}/commit/{sha}", "commitOid": sha})

    def tree(self, revision):
        files = self.repository.commits[self.repository.resolve(revision)]
        self.answer([{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])

    def info(self, revision):
        sha = self.repository.resolve(revision)
        siblings = [{"rfilename": name} for name in self.repository.commits[sha]]
        self.answer({"id": self.name, "sha": sha, "private": self.repository.private, "siblings": siblings})

    def file(self, revision, name):
        sha = self.repository.resolve(revision)
        content = self.repository.commits[sha].get(name)
        if content is None:
            self.answer(b"", 404, {"x-error-code": "EntryNotFound", "x-repo-commit": sha})
        else:
            self.answer(content, 200, {"etag": hashlib.sha1(content).hexdigest(), "x-repo-commit": sha})

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def writable_hub(tmp_path, monkeypatch):
    """The token is that of the user `me`. The routes that are put in `failing` answer with an error."""
    repositories = {}

    def add(name, files, private=False):
        return repositories.setdefault(name, Repository(private)).commit(files)

    account = {
        "name": "me",
        "orgs": [{"name": "team", "roleInOrg": "write"}, {"name": "watched", "roleInOrg": "read"}],
        "auth": {"accessToken": {"role": "write"}},
    }
    hub = SimpleNamespace(repositories=repositories, add=add, account=account, large_files={}, failing=set())
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # large files then go by Git LFS, to this server
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield from serve_hub(hub, Handler, tmp_path, monkeypatch)
