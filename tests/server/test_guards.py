"""What a server refuses, and what it survives."""

import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import requests
import schemathesis
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.helpers.serving import Api, encoded, eventually, in_thread, mock_host, showing
from tests.helpers.tiny import edit_tensors, make_model
from tests.helpers.vision import original_llava

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
DOT = Image.new("RGB", (9, 9))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return original_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def api(llava):
    with in_thread(llava, {"max_images": 2}, max_model_len=320, max_image_pixels=300**2) as api:
        yield api


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def asking(*images):
    return {"messages": [{"role": "user", "content": showing(*images)}]}


def health(api):
    """The status of /health, or None if the server is gone."""
    try:
        return requests.get(f"{api.url}/health").status_code
    except requests.ConnectionError:
        return None


def connected(api):
    return closing(http.client.HTTPConnection(api.url.removeprefix("http://"), timeout=60))


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, {"messages": HI, "model": "other"}, 404, "m is"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
        (CHAT, {"messages": HI, "temperature": -1}, 400, "temperature"),
        (CHAT, {"messages": HI, "logit_bias": {"9999": 1}}, 400, "Token ids"),
        (CHAT, {"messages": HI, "guided_json": nested(70)}, 400, "64 levels"),
        (CHAT, {"messages": HI, "guided_regex": "a"}, 400, "guided_regex is not supported"),
        (CHAT, {"messages": HI, "use_beam_search": True}, 400, "use_beam_search is not supported"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "no tools"),
        (CHAT, asking(DOT, DOT, DOT), 400, "--max-images is 2"),
        (CHAT, asking(Image.new("1", (400, 400))), 400, "--max-image-pixels"),
        (CHAT, asking(b"not an image"), 400, "cannot be read"),
        (CHAT, asking(encoded(Image.effect_noise((99, 99), 50))[:900]) | {"stream": True}, 400, "truncated"),
        (CHAT, asking("file:///image.png"), 400, "not fetched"),
        (COMPLETIONS, {"prompt": "a" * 400}, 400, "the context holds 320"),
        (COMPLETIONS, {"prompt": "a" * 5_000_000}, 400, "the context holds 320"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": [-200]}, 400, "Token ids"),
        (COMPLETIONS, {"prompt": ["a"] * 200, "n": 2}, 400, "256 choices"),
        (COMPLETIONS, {"prompt": "a", "n": 256, "max_tokens": 300, "logprobs": 20}, 413, "log-probabilities"),
        (COMPLETIONS, {"prompt": [1] * 1_100_000}, 413, "values in the body"),
        ("/v1/embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(api, path, body, status, words):
    response = api.post(path, **body)
    error = response.json()["error"]
    assert response.status_code == status
    assert set(error) == {"message", "type", "param", "code"}
    assert words in error["message"]
    eventually(lambda: api.is_idle() and not api.service.num_unfinished)


@pytest.mark.parametrize(
    "text", ["{", "[" * 100_000, '{"prompt": "a", "top_p": NaN}', "", '{"n": 1' + "0" * 5000 + "}"], ids=len
)
def test_a_body_that_is_not_plain_json_is_refused(api, text):
    response = requests.post(api.url + COMPLETIONS, text, headers={"content-type": "application/json"})
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent(api):
    with connected(api) as connection:
        connection.request("POST", CHAT, headers={"content-length": str(2**30)})
        assert connection.getresponse().status == 413


def test_another_sites_page_cannot_use_the_server(api):
    form = requests.post(api.url + COMPLETIONS, '{"prompt": "a"}', headers={"content-type": "text/plain"})
    preflight = requests.options(api.url + CHAT, headers={"origin": "null", "access-control-request-method": "POST"})
    assert form.status_code == 400 and "access-control-allow-origin" not in preflight.headers


def test_a_key_guards_all_but_health_metrics_and_the_page(compressed):
    with in_thread(compressed, {"api_keys": ["one", "two"]}) as api:
        with pytest.raises(openai.AuthenticationError):
            api.complete("a")
        assert Api(api.url, "two").complete("a").usage.prompt_tokens == 2
        for path in ("/tokenize", "/worker_generate_stream", "//v1/completions"):
            assert api.post(path).status_code == 401
        paths = ("/health", "/metrics", "/", "/plan", "/v1/models")
        assert [requests.get(api.url + path).status_code for path in paths] == [200, 200, 200, 401, 401]


def test_images_are_fetched_only_from_allowed_hosts(llava):
    reached = []

    def elsewhere(path, _):
        reached.append(path)
        return 200, {}, encoded(DOT)

    def allowed(path, _):
        return (302, {"location": f"http://{other}/"}, b"") if path == "/moved" else (200, {}, encoded(DOT))

    with (
        mock_host(elsewhere) as other,
        mock_host(allowed) as host,
        in_thread(llava, {"allowed_media_domains": [host]}) as api,
    ):

        def first_logprob(image):
            choice = api.chat(showing(image), max_tokens=1, logprobs=True).choices[0]
            return choice.logprobs.content[0].logprob

        assert first_logprob(f"http://{host}/dot") == pytest.approx(first_logprob(DOT), abs=1e-3)
        for url in (f"http://{other}/", f"http://{host}/moved", f"http://{host}@{other}/"):
            with pytest.raises(openai.BadRequestError, match="not fetched"):
                api.chat(showing(url))
    assert not reached


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_only_slot_within_two_steps(compressed, stream):
    with in_thread(compressed, {"max_queue": 0}, max_num_seqs=1) as api:
        steps = threading.Semaphore(3)
        step = api.service.engine.step
        api.service.engine.step = lambda: steps.acquire(timeout=30) and step()
        with connected(api) as connection:
            body = json.dumps({"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": stream})
            connection.request("POST", COMPLETIONS, body, {"content-type": "application/json"})
            eventually(lambda: api.metric("generation_tokens_total") == 3)
            with pytest.raises(openai.RateLimitError):
                api.complete("b")
        eventually(lambda: not api.service.num_unfinished)
        steps.release(2)
        eventually(api.is_idle)
        steps.release(9)
        assert api.complete("b", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_nan_fails_its_own_request_and_spoils_no_other(tmp_path, dtype):
    make_model(tmp_path, tie_word_embeddings=False)
    edit_tensors(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    options = {"max_tokens": 40, "logit_bias": {"9": -100}, "extra_body": {"ignore_eos": True}}
    with in_thread(tmp_path, dtype=dtype, load_in_4bit=dtype == "auto") as api, ThreadPoolExecutor() as pool:
        alone = api.complete([5, 6, 7], **options).choices[0].text
        beside = pool.submit(api.complete, [5, 6, 7], **options)
        for _ in range(3):
            with pytest.raises(openai.InternalServerError, match="NaN"):
                api.complete([9] * 70)
        assert beside.result().choices[0].text == api.complete([5, 6, 7], **options).choices[0].text == alone
        assert requests.head(f"{api.url}/health").ok


def test_an_answer_that_outlasts_the_shutdown_ends_with_an_error_in_openais_format(compressed):
    with in_thread(compressed) as api:
        step = api.service.engine.step

        def slow_step():
            time.sleep(0.05)
            return step()

        api.service.engine.step = slow_step
        stream = api.complete("a", max_tokens=900, stream=True, extra_body={"ignore_eos": True})
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)


@pytest.mark.parametrize(("part", "method"), [("runner", "forward"), ("scheduler", "add")])
def test_a_server_whose_engine_fails_answers_what_is_open_and_stops(compressed, part, method):
    with in_thread(compressed) as api:
        setattr(getattr(api.service.engine, part), method, lambda *args, **kwargs: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="The engine has stopped: ZeroDivisionError"):
            api.complete("a")
        eventually(lambda: health(api) is None)


@pytest.mark.slow
def test_requests_made_from_the_description_give_no_server_error(api):
    statuses = Counter()
    schema = schemathesis.openapi.from_url(f"{api.url}/openapi.json")
    for result in schema.get_all_operations():
        operation = result.ok()

        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
        @settings(suppress_health_check=list(HealthCheck))
        def send(case):
            if isinstance(case.body, dict):  # a random model would end nearly every request at the first check
                case.body = {key: value for key, value in case.body.items() if key not in ("model", "n")}
            response = case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])
            statuses[case.path, response.status_code] += 1

        send()
    assert all(statuses[path, status] for path in (CHAT, COMPLETIONS, "/tokenize") for status in (200, 400))
