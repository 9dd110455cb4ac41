"""A server behind a real nginx, with the configuration in docs/proxy.md."""

import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from tests.helpers.serving import eventually, in_thread

DOC = Path(__file__).parents[2] / "docs/proxy.md"
SITE = "https://llm.example.com"
KEY = {"authorization": "Bearer secret"}
LETTERS = {str(token): 100 for token in range(68, 94)}  # a to z


@pytest.fixture(scope="module")
def nginx():
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        if os.environ.get("CI"):
            pytest.fail("nginx is not installed")
        pytest.skip("nginx is not installed")
    return program


@contextmanager
def proxy(nginx, folder, upstream):
    """Yields a function that sends a request to the proxy on loopback, under the site's name."""
    make_certificate = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out crt -subj /CN=proxy"
    subprocess.run([*make_certificate.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    (folder / "nginx.conf").write_text(_configuration(folder, port, upstream))

    def send(method, path, headers=None, **options):
        headers = {"host": "llm.example.com"} | (headers or {})
        url = f"https://127.0.0.1:{port}{path}"
        return requests.request(method, url, headers=headers, verify=str(folder / "crt"), timeout=20, **options)

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: (folder / "pid").exists() or process.poll() is not None)
            yield send
        finally:
            process.terminate()


def _configuration(folder, port, upstream):
    """The doc's server block with this test's addresses and files, in a configuration that stays in the folder."""
    (server,) = re.findall(r"```nginx\n(.*?)```", DOC.read_text(), re.DOTALL)
    replacements = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "http://127.0.0.1:8000": upstream,
        "/etc/ssl/llm.example.com.crt": f"{folder}/crt",
        "/etc/ssl/private/llm.example.com.key": f"{folder}/key",
    }
    for shown, used in replacements.items():
        assert shown in server
        server = server.replace(shown, used)
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {server} }}"


def test_the_page_and_the_api_work_through_nginx_and_streams_are_not_held_back(nginx, compressed, tmp_path):
    options = {"api_keys": ["secret"], "allowed_origins": [SITE]}
    with in_thread(compressed, options) as api, proxy(nginx, tmp_path, api.url) as send:
        paths = ("/", "/chat.css", "/health", "/v1/models", "/metrics")
        assert [send("GET", path).status_code for path in paths] == [200, 200, 200, 401, 404]
        large = {"prompt": "a", "max_tokens": 1, "padding": "a" * 2**21}
        assert send("POST", "/v1/completions", KEY | {"origin": SITE}, json=large).ok

        steps = threading.Semaphore(2)
        step = api.service.engine.step
        api.service.engine.step = lambda: step() if steps.acquire(timeout=0.05) else []
        body = {"prompt": "a", "max_tokens": 9, "stream": True, "logit_bias": LETTERS}
        with send("POST", "/v1/completions", KEY, json=body, stream=True) as response:
            lines = filter(None, response.iter_lines(chunk_size=None))
            assert next(lines).startswith(b"data: {")  # while the engine cannot finish the answer
            steps.release(99)
            assert list(lines)[-1] == b"data: [DONE]"


def test_a_proxy_hides_no_foreign_name_from_a_server_without_a_key(nginx, compressed, tmp_path):
    with in_thread(compressed, {"allowed_origins": [SITE]}) as api, proxy(nginx, tmp_path, api.url) as send:
        assert send("POST", "/tokenize", {"origin": SITE}, json={"prompt": "a"}).ok
        assert send("GET", "/v1/models", {"host": "other.example"}).status_code == 403
        assert send("GET", "/v1/models", {"origin": "https://other.example"}).status_code == 403
