"""Fetching images from slow and faulty hosts, which are mocks on loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from PIL import Image

from snugfit.server import media
from tests.helpers.serving import encoded, eventually, in_thread, mock_host, showing
from tests.helpers.vision import original_llava

DOT = encoded(Image.new("RGB", (9, 9)))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with in_thread(original_llava(tmp_path_factory.mktemp("llava")), {"allowed_media_domains": ["127.0.0.1"]}) as api:
        yield api


def show(api, *images):
    return api.post("/tokenize", messages=[{"role": "user", "content": showing(*images)}])


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


@contextmanager
def dribbling(start):
    """A host that sends `start`, and then a byte now and then. Yields its address, and an event for a hang-up."""
    hung_up = threading.Event()
    done = threading.Event()

    def answer():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(start)
            while not done.wait(0.02):
                connection.sendall(b"a")
        hung_up.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", hung_up
        finally:
            done.set()


@pytest.mark.parametrize(
    ("scheme", "start"),
    [
        ("https", b"\x16\x03\x03\x3f\xff"),  # the head of a long record of the TLS handshake
        ("http", b"HTTP/1.1 200 OK\r\nx-slow: "),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n"),
    ],
    ids=["tls", "headers", "body"],
)
def test_the_deadline_ends_a_slow_fetch_and_closes_its_connection(api, monkeypatch, scheme, start):
    monkeypatch.setattr(media, "_FETCH_SECONDS", 0.4)
    with dribbling(start) as (host, hung_up):
        assert "within 0.4 seconds" in refusal(show(api, f"{scheme}://{host}/"))
        assert hung_up.wait(10)


def test_the_deadline_is_for_all_images_together(api, monkeypatch):
    monkeypatch.setattr(media, "_FETCH_SECONDS", 0.4)

    def answer(*_):
        threading.Event().wait(0.15)
        return 200, {}, DOT

    with mock_host(answer) as host:
        assert "within 0.4 seconds" in refusal(show(api, *(f"http://{host}/{number}" for number in range(16))))


def test_slow_name_lookups_end_at_the_deadline_and_hold_up_no_other_request(api, monkeypatch):
    waiting = []
    release = threading.Event()
    real_lookup = socket.getaddrinfo

    def lookup(host, *arguments, **options):
        if host not in ("slow.example", b"slow.example"):
            return real_lookup(host, *arguments, **options)
        waiting.append(host)
        release.wait(60)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(media, "_FETCH_SECONDS", 1)
    monkeypatch.setenv("no_proxy", "*")
    api.service.config.allowed_media_domains.extend(["slow.example", "localhost"])
    with mock_host(lambda *_: (200, {}, DOT)) as host, ThreadPoolExecutor(10) as pool:
        try:
            urls = [f"http://slow.example/{number}" for number in range(4)]
            slow = [pool.submit(show, api, *urls) for _ in range(10)]
            eventually(lambda: len(waiting) == 40)  # more than asyncio's own pool has threads
            assert show(api, f"http://{host.replace('127.0.0.1', 'localhost')}/", DOT).ok
            assert all("within 1 seconds" in refusal(future.result()) for future in slow)
        finally:
            release.set()


def test_images_keep_their_order_when_the_first_arrives_last(api, monkeypatch):
    red, blue = (encoded(Image.new("RGB", (9, 9), colour)) for colour in ("red", "blue"))
    blue_sent = threading.Event()

    def answer(path, _):
        if path == "/blue":
            blue_sent.set()
            return 200, {}, blue
        blue_sent.wait(10)
        return 200, {}, red

    def first_logprob(*images):
        return api.chat(showing(*images), max_tokens=1, logprobs=True).choices[0].logprobs.content[0].logprob

    with mock_host(answer) as host:
        fetched = first_logprob(f"http://{host}/red", DOT, f"http://{host}/blue")
    assert abs(fetched - first_logprob(red, DOT, blue)) < abs(fetched - first_logprob(blue, DOT, red))


def test_a_faulty_url_or_host_is_named_with_its_cause(api, monkeypatch):
    monkeypatch.setattr(media, "MAX_BODY_BYTES", 2**10)
    answers = {"/absent": (404, {}, b""), "/large": (200, {}, bytes(2**11)), "/cut": (200, {"content-length": 9}, b"a")}
    with mock_host(lambda path, _: answers[path]) as host:
        for path, words in {"/absent": "status 404", "/large": "larger than", "/cut": "complete"}.items():
            assert words in refusal(show(api, f"http://{host}{path}"))
    for url in (
        f"http://{host}/closed",
        "http://127.0.0.1:99999/",
        "http://127.0.0.1:a/",
        "http://xn--/",
        "\ud800",
        "",
    ):
        assert "is not fetched" in refusal(show(api, url))
