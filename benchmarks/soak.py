"""Many clients at once, with long prompts, images, tools, disconnects and bad requests, on the three chat APIs."""

import argparse
import base64
import io
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from common import describe_machine, peak_memory, print_table, read_articles, serving

# How often each kind of request is drawn.
FREQUENCIES = {
    "short": 50,
    "long": 5,
    "same prefix": 8,
    "image": 2,
    "schema": 5,
    "tools": 10,
    "structured": 5,
    "count": 2,
    "logprobs": 5,
    "disconnect": 10,
    "bad": 15,
}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "additionalProperties": False}
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
# The routes of the kinds that not every API has.
ONLY_ROUTE = {"structured": CHAT, "logprobs": CHAT, "count": COUNT_TOKENS}
SCHEMA_FIELDS = {
    CHAT: lambda schema: {"guided_json": schema},
    RESPONSES: lambda schema: {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}},
    MESSAGES: lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
}
FUNCTION = {"name": "look_up", "parameters": SCHEMA}
TOOL_FIELDS = {
    CHAT: {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    RESPONSES: {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
    MESSAGES: {"tools": [{"name": "look_up", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
}
STRUCTURES = [{"regex": "[a-z]{1,20}"}, {"choice": ["yes", "no"]}, {"grammar": 'root ::= "a"+ "b"'}]
EXTRA_FIELDS = {
    "logprobs": {"logprobs": True, "top_logprobs": 20, "prompt_logprobs": 5, "n": 2, "stream": False},
    "disconnect": {"ignore_eos": True},
}
FAULTS = ["long prompt", "broken image", "wrong type", "bad schema", "large body"]
LONG_PROMPT_CHARACTERS = 6000
SHOWN_METRICS = [
    "kv_cache_usage_perc",
    "num_preemptions_total",
    "prefix_cache_hits_total",
    "prompt_tokens_total",
    "generation_tokens_total",
]


def random_image(rng: random.Random) -> str:
    size = rng.choice([(640, 150), (100, 900), (4096, 1000)])
    png = io.BytesIO()
    Image.effect_mandelbrot(size, (-2, -1, rng.random(), 1), 9).save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def with_image(route: str, image: str, text: str) -> list[dict]:
    url = f"data:image/png;base64,{image}"
    if route == RESPONSES:
        return [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}]
    part = {"type": "image_url", "image_url": url}
    if route == MESSAGES:
        part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}}
    return [part, {"type": "text", "text": text}]


def question(route: str, content: str | list[dict]) -> dict:
    return {"input" if route == RESPONSES else "messages": [{"role": "user", "content": content}]}


def random_content(route: str, kind: str, text: str, rng: random.Random) -> str | list[dict]:
    start = rng.randrange(len(text) - LONG_PROMPT_CHARACTERS)
    length = LONG_PROMPT_CHARACTERS if kind == "long" else 100
    excerpt = text[start : start + length]
    if kind == "same prefix":
        return text[:3000] + excerpt
    if kind == "image":
        return with_image(route, random_image(rng), excerpt)
    return excerpt


def faulty_fields(route: str, fault: str, text: str) -> dict:
    if fault == "long prompt":
        return question(route, text)
    if fault == "broken image":
        return question(route, with_image(route, "AAAA", "What is this?"))
    if fault == "wrong type":
        return {"temperature": "hot"}
    if fault == "bad schema":
        return SCHEMA_FIELDS[route]({"type": "nothing"})
    return {"padding": "x" * 40 * 2**20}


def random_body(route: str, kind: str, text: str, rng: random.Random) -> dict:
    content = random_content(route, kind, text, rng)
    max_tokens = 2000 if kind == "disconnect" else rng.randrange(1, 60)
    fault = rng.choice(FAULTS)
    stream = rng.random() < 0.5
    body = question(route, content) | {"stream": stream}
    body["max_output_tokens" if route == RESPONSES else "max_tokens"] = max_tokens
    if kind == "bad":
        return body | faulty_fields(route, fault, text)
    if kind == "schema":
        return body | SCHEMA_FIELDS[route](SCHEMA)
    if kind == "tools":
        return body | TOOL_FIELDS[route]
    if kind == "structured":
        return body | {"structured_outputs": rng.choice(STRUCTURES)}
    return body | EXTRA_FIELDS.get(kind, {})


def send(url: str, kind: str, body: dict, rng: random.Random) -> str:
    """Returns the outcome: the HTTP status, "disconnected" if the client chose to leave, or what went wrong."""
    timeout = rng.uniform(0.1, 30) if kind == "disconnect" else 3600
    deadline = time.monotonic() + timeout
    try:
        with requests.post(url, json=body, stream=True, timeout=timeout) as response:
            for line in response.iter_lines():
                if line.startswith(b'data: {"type":"response.failed"') and b'"context_length_exceeded"' in line:
                    return "400 as an event"
                if line.startswith((b'data: {"error"', b"event: error")):
                    return "error in the stream"
                if time.monotonic() > deadline:
                    return "disconnected"
            return str(response.status_code)
    except requests.RequestException as error:
        if kind == "disconnect" and time.monotonic() > deadline:
            return "disconnected"
        return type(error).__name__


def is_failure(outcome: str) -> bool:
    """Only a 2xx, a 4xx and a client that chose to leave are in order."""
    return outcome != "disconnected" and not outcome.startswith(("2", "4"))


def run_client(url: str, text: str, seed: int, deadline: float) -> Counter[tuple[str, str, str]]:
    """Sends one request after another until the deadline, and counts them by route, kind and outcome."""
    rng = random.Random(seed)
    counts = Counter()
    while time.monotonic() < deadline:
        kind = rng.choices(list(FREQUENCIES), list(FREQUENCIES.values()))[0]
        route = ONLY_ROUTE.get(kind) or rng.choice([CHAT, RESPONSES, MESSAGES])
        outcome = send(url + route, kind, random_body(route, kind, text, rng), rng)
        counts[route, kind, outcome] += 1
    return counts


def run_clients(url: str, text: str, clients: int, minutes: float) -> Counter[tuple[str, str, str]]:
    deadline = time.monotonic() + 60 * minutes
    counts = Counter()
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(run_client, url, text, seed, deadline) for seed in range(clients)]
        for future in futures:
            counts.update(future.result())
    return counts


def read_metrics(url: str) -> dict[str, float]:
    metrics = {}
    for family in text_string_to_metric_families(requests.get(f"{url}/metrics").text):
        for sample in family.samples:
            metrics[sample.name.removeprefix("vllm:")] = sample.value
    return metrics


def planned_cpu_bytes(url: str) -> int:
    devices = requests.get(f"{url}/plan").json()["devices"]
    return next(device["total_bytes"] for device in devices if device["name"] == "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that takes images")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=10)
    args, server_flags = parser.parse_known_args()

    text = " ".join(read_articles(args.text))[:200_000]
    with serving(args.model, *server_flags) as (url, pid):
        counts = run_clients(url, text, args.clients, args.minutes)
        # The server must still answer.
        requests.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        metrics = read_metrics(url)
        planned = planned_cpu_bytes(url)
        peak = peak_memory(pid)

    print(f"{describe_machine()}. Peak {peak / 2**20:.0f} MiB of a planned {planned / 2**20:.0f}.")
    rows = [[*key, count] for key, count in sorted(counts.items())]
    print_table(["route", "kind", "outcome", "requests"], rows)
    print_table(SHOWN_METRICS, [[f"{metrics[name]:g}" for name in SHOWN_METRICS]])
    any_failed = any(is_failure(outcome) for *_, outcome in counts)
    if any_failed or metrics["kv_cache_usage_perc"] or peak > planned:
        raise SystemExit("The server failed a request, lost a page or passed its plan.")


if __name__ == "__main__":
    main()
