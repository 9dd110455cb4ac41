"""Servers for tests, each on a loopback port of its own."""

import base64
import io
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from snugfit.config.settings import Settings
from snugfit.engine.loading import load_engine
from snugfit.server.listening import Server, bind
from snugfit.server.service import Service, ServiceConfig


class Api:
    def __init__(self, url, key="none", service=None, process=None):
        self.url = url
        self.service = service
        self.process = process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.client.api_key, max_retries=0, timeout=300)

    def post(self, path, **body):
        return requests.post(self.url + path, json=body, timeout=300)

    def chat(self, content, **options):
        messages = content if "role" in content[0] else [{"role": "user", "content": content}]
        options.setdefault("temperature", 0)
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def complete(self, prompt, **options):
        options.setdefault("temperature", 0)
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def metric(self, name):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=60).text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}")

    def is_idle(self):
        gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        return not any(self.metric(name) for name in gauges)


@contextmanager
def in_thread(model, options=None, **memory):
    """Serves the model from a thread. `options` go to ServiceConfig, and `memory` to Settings."""
    loaded = load_engine(model, Settings(serving=True, **memory).resolve())
    service = Service(loaded, ServiceConfig(["m"], **(options or {})))
    ready = threading.Event()
    with loaded.exit_stack, bind("127.0.0.1", 0) as listener:
        server = Server(service, drain_seconds=1, when_ready=ready.set)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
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
            url = json.loads(process.stdout.readline())["url"]
            yield Api(url, key, process=process)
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
            for name, value in headers.items():
                self.send_header(name, value)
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
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def showing(*images, text="What is this?"):
    """A message's parts, from PIL images, bytes or URLs."""
    parts = [{"type": "image_url", "image_url": {"url": _image_url(image)}} for image in images]
    return [*parts, {"type": "text", "text": text}]


def _image_url(image):
    if isinstance(image, str):
        return image
    data = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
