"""A stand-in for the Hugging Face hub, on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

NAME = "owner/tiny"
COMMIT = "a" * 40
# Files that a repository may hold, and that snugfit has no use for.
SPARE = [
    "pytorch_model.bin",
    "model.fp16.safetensors",
    "optimizer.pt",
    "tiny.gguf",
    "demo.mp4",
    "onnx/config.json",
    "checkpoint-500/model.safetensors",
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        if hub.error_response:
            status, code, message = hub.error_response
            self.answer(status, b"", {"x-error-code": code, "x-error-message": message})
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(hub.files[name]), "oid": "0"} for name in hub.files]
            self.answer(200, json.dumps(tree).encode(), {})
        elif self.path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, json.dumps(info).encode(), {})
        else:
            self.answer_file(hub)

    do_HEAD = do_GET

    def answer_file(self, hub):
        revision_and_name = unquote(self.path).partition("/resolve/")[2]
        name = revision_and_name.partition("/")[2]
        if name not in hub.files:
            self.answer(404, b"", {"x-error-code": "EntryNotFound"})
            return
        content = hub.files[name]
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        if byte_range:
            self.answer(206, content[int(byte_range[1]) : int(byte_range[2]) + 1], {})
            return
        if self.command == "GET":
            hub.sent.add(name)
        self.answer(200, content, {"etag": hashlib.sha1(content).hexdigest()})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"x-repo-commit": COMMIT, "content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in llama.iterdir()} | {"LICENSE": b"Free."}
    files |= {name: name.encode() for name in SPARE}
    hub = SimpleNamespace(files=files, sent=set(), error_response=None)
    yield from serve_hub(hub, Handler, tmp_path, monkeypatch)


def serve_hub(hub, handler, tmp_path, monkeypatch):
    """Points the hub's client at a new server, and yields `hub`, which the handler finds on that server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def stop():
        server.shutdown()
        server.server_close()

    server.hub = hub
    hub.stop = stop
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # between its retries
    monkeypatch.setenv("HF_TOKEN", "made-up")
    yield server.hub
    stop()
