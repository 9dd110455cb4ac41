"""A light client for timing servers: it shares their cores."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 10_000), k=tokens)


def stream(url: str, prompt_tokens: int, answer_tokens: int) -> tuple[float, float, float]:
    """When a streamed completion was sent, when its first token came, and when its last."""
    body = {"prompt": random_prompt(prompt_tokens), "max_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    sent = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    usage = json.loads(events[-1][1].removeprefix(b"data: "))["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (prompt_tokens, answer_tokens):
        raise SystemExit(f"{url} did other work than was asked: {usage}")
    return sent, events[0][0], events[-1][0]


def streams(url: str, count: int, prompt_tokens: int, answer_tokens: int) -> float:
    """Tokens of the answers a second, from the first request to the last token."""
    with ThreadPoolExecutor(count) as pool:
        sent, _, ended = zip(*pool.map(lambda _: stream(url, prompt_tokens, answer_tokens), range(count)), strict=True)
    return count * answer_tokens / (max(ended) - min(sent))
