"""Servers for tests, each on a loopback port of its own."""

import base64
import io
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from snugfit.config.settings import Settings
from snugfit.engine.loading import load_engine
from snugfit.server.listening import Server, bind
from snugfit.server.service import Service, ServiceConfig


class Api:
    def __init__(self, url, key="none", service=None, process=None):
        self.url, self.service, self.process = url, service, process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)

    def post(self, path, **body):
        return requests.post(self.url + path, json=body, timeout=300)

    def chat(self, content, **options):
        messages = content if "role" in content[0] else [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model="m", messages=messages, **{"temperature": 0} | options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="m", prompt=prompt, **{"temperature": 0} | options)

    def metric(self, name):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=60).text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}")

    def is_idle(self):
        return not any(map(self.metric, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]))


@contextmanager
def in_thread(model, options=None, **memory):
    loaded = load_engine(model, Settings(serving=True, **memory).resolve())
    service, ready = Service(loaded, ServiceConfig(["m"], **options or {})), threading.Event()
    with loaded.exit_stack, bind("127.0.0.1", 0) as listener:
        server = Server(service, 1, ready.set)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert ready.wait(60)
            yield Api(f"http://127.0.0.1:{listener.getsockname()[1]}", service=service)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_process(*arguments, key="none"):
    command = [sys.executable, "-m", "snugfit", "serve", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Api(json.loads(process.stdout.readline())["url"], key, process=process)
        finally:
            process.terminate()


@contextmanager
def mock_host(answer):
    """`answer` takes a path and a parsed body, and gives a status, headers and bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, data = answer(self.path, json.loads(body or "null"))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def encoded(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return data.getvalue()


def showing(*images, text="What is this?"):
    """A message's parts, from PIL images, bytes or URLs."""
    held = (image if isinstance(image, bytes | str) else encoded(image) for image in images)
    urls = (one if isinstance(one, str) else f"data:image/png;base64,{base64.b64encode(one).decode()}" for one in held)
    return [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
