"""A client for timing servers. It is kept light because it runs on the same cores as they do."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Timing(NamedTuple):
    """The moments of one streamed completion, from time.perf_counter."""

    sent: float
    first_token: float
    last_token: float


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 10_000), k=tokens)


def time_completion(url: str, prompt_tokens: int, answer_tokens: int) -> Timing:
    body = {
        "prompt": random_prompt(prompt_tokens),
        "max_tokens": answer_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)

    arrivals = []
    events = []
    sent = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                events.append(line)

    usage = json.loads(events[-1].removeprefix(b"data: "))["usage"]
    if usage["prompt_tokens"] != prompt_tokens or usage["completion_tokens"] != answer_tokens:
        raise SystemExit(f"{url} did not process the number of tokens that was asked for: {usage}")
    return Timing(sent, first_token=arrivals[0], last_token=arrivals[-1])


def throughput(url: str, streams: int, prompt_tokens: int, answer_tokens: int) -> float:
    """Generated tokens a second over concurrent requests, from the first request to the last token."""
    with ThreadPoolExecutor(streams) as pool:
        futures = [pool.submit(time_completion, url, prompt_tokens, answer_tokens) for _ in range(streams)]
        timings = [future.result() for future in futures]
    started = min(timing.sent for timing in timings)
    ended = max(timing.last_token for timing in timings)
    return streams * answer_tokens / (ended - started)
