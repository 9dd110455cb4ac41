"""Which hosts, origins and keys a server on loopback takes. The names are only headers, and none is called."""

import pytest
import requests

from snugfit.server import starting
from tests.helpers.serving import in_thread

APP = "https://app.example"
FOREIGN = {"host": "other.example", "origin": "http://other.example"}  # as after DNS rebinding


@pytest.fixture(scope="module")
def api(compressed):
    with in_thread(compressed, {"allowed_origins": [APP]}) as api:
        yield api


@pytest.fixture(scope="module")
def keyed(compressed):
    with in_thread(compressed, {"api_keys": ["one", "two"]}) as api:
        yield api


def get(url, path, headers):
    port = url.rpartition(":")[2]
    return requests.get(url + path, headers={name: value.replace("PORT", port) for name, value in headers.items()})


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "LocalHost:PORT"},
        {"host": "localhost."},
        {"host": "chat.localhost"},
        {"host": "[::1]:PORT", "origin": "http://[::1]:PORT"},
        {"host": "[::ffff:127.0.0.1]:PORT"},
        {"host": "0.0.0.0:PORT"},
        {"host": "localhost:9", "origin": "http://localhost:9"},  # through a tunnel
        {"host": "app.example:8443"},
        {"origin": "http://localhost:PORT"},
        {"origin": APP},
    ],
    ids=str,
)
def test_this_machine_and_allowed_origins_pass(api, headers):
    assert get(api.url, "/v1/models", headers).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        FOREIGN,
        {"host": "other.example:PORT"},
        {"host": "localhost.other.example"},
        {"host": "127.0.0.1.other.example"},
        {"host": "notlocalhost"},
        {"host": "sub.app.example"},
        {"host": "other.example@localhost"},
        {"host": "192.0.2.1"},
        {"host": "[::1"},
        {"host": ""},
        {"origin": "null"},
        {"origin": "http://localhost:9"},
        {"origin": "http://127.0.0.1"},
        {"origin": "http://other.example:PORT"},
        {"origin": "http://app.example"},
        {"origin": "http://[:PORT"},
        {"host": "other.example", "x-api-key": "any", "x-forwarded-host": "localhost"},
    ],
    ids=str,
)
def test_a_foreign_host_or_origin_is_refused_on_every_route_with_the_way_out(api, headers):
    for path in ("/v1/models", "/", "/health", "/metrics"):
        response = get(api.url, path, headers)
        assert response.status_code == 403 and "--allowed-origins" in response.json()["error"]["message"]


def test_only_an_allowed_origin_passes_a_preflight(api, keyed):
    def preflight(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = requests.options(f"{server.url}/v1/completions", headers=headers)
        return response.ok, response.headers.get("access-control-allow-origin")

    assert preflight(api, APP) == (True, APP)
    assert preflight(api, "null") == preflight(keyed, APP) == (False, None)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "two"}, 200),
        ({"x-api-key": "one", "authorization": "Bearer wrong"}, 200),
        ({"x-api-key": "wrong", "authorization": "bearer two"}, 200),
        ({"x-api-key": "é"}, 401),
        ({"authorization": "Basic one"}, 401),
        (FOREIGN | {"x-api-key": "one"}, 200),
        (FOREIGN | {"x-api-key": "wrong"}, 401),
        ({"origin": "null", "x-api-key": "one"}, 200),
        ({"origin": "null", "x-api-key": "wrong"}, 403),
    ],
    ids=str,
)
def test_a_valid_key_in_either_header_passes_from_anywhere(keyed, headers, status):
    assert get(keyed.url, "/v1/models", headers).status_code == status


def test_with_a_key_the_page_and_health_are_served_under_any_name(keyed):
    paths = ("/", "/chat.css", "/health", "/plan", "/metrics")
    assert [get(keyed.url, path, FOREIGN).status_code for path in paths] == [200, 200, 200, 401, 403]


def test_a_route_is_told_which_key_was_given(api, keyed, monkeypatch):
    keys = []

    def watch(service):
        start = service.start

        def recording_start(request, *arguments, **options):
            keys.append(request.state.api_key)
            return start(request, *arguments, **options)

        monkeypatch.setattr(service, "start", recording_start)

    for server in (keyed, api):
        watch(server.service)
        requests.post(
            f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers={"x-api-key": "two"}
        )
    assert keys == [b"two", b""]


@pytest.mark.parametrize("options", [{"on_loopback": False}, {"allowed_origins": ["*"]}], ids=str)
def test_nothing_is_foreign_beyond_loopback_or_with_a_star(compressed, options):
    with in_thread(compressed, options) as api:
        assert get(api.url, "/v1/models", {"host": "other.example", "origin": "null"}).ok


def test_origins_are_read_from_vllms_list_and_its_parsers_are_not_needed(cli, compressed, monkeypatch):
    configs = []
    monkeypatch.setattr(starting.Server, "__init__", lambda _, service, *__: configs.append(service.config))
    monkeypatch.setattr(starting.Server, "run", lambda *_: None)
    origins = ["--allowed-origins", '["http://localhost:3000", "HTTPS://A.example:443/"]', "http://[::1]:8080"]
    worker = ["--worker", "http://gpu-box:21002", "--no-register"]
    parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    done = cli("serve", compressed, "--port", 0, *origins, *worker, *parsers)
    (config,) = configs
    expected = ["http://localhost:3000", "https://a.example", "http://[::1]:8080", "http://gpu-box:21002"]
    assert config.on_loopback and config.allowed_origins == expected
    assert all(f"{flag} is not needed" in done.err for flag in parsers if flag.startswith("--"))
