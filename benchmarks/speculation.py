"""What snugfit's default drafting gains on a file that is rewritten, and costs on prose and on many streams.

All servers stay loaded and take turns, so each ratio is of two runs that lie seconds apart.
"""

import argparse
import json
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common import describe_machine, median_and_range, print_table, serving
from snugfit.kernels import peaks
from speed import STREAMS, llama_server

CONTEXT = 4096
REWRITE_TOKENS = 700  # a little less than the file, so that nothing after it is timed
TOPICS = ["tides", "bread", "chess", "glaciers", "the violin", "bees", "bridges", "paper"]
FORMS = ["Write an essay about {}.", "Tell a story about {}."]
PROSE_PROMPTS = [form.format(topic) for form in FORMS for topic in TOPICS]


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token: float
    last_token: float


def chat(url: str, prompt: str, max_tokens: int) -> Answer:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]

    pieces = []
    arrivals = []
    for arrival, line in lines:
        event = json.loads(line.removeprefix(b"data: "))
        for choice in event["choices"]:
            if choice["delta"].get("content"):
                pieces.append(choice["delta"]["content"])
                arrivals.append(arrival)
    return Answer("".join(pieces), event["usage"]["completion_tokens"], arrivals[0], arrivals[-1])


def decode_speed(answers: list[Answer]) -> float:
    seconds = max(answer.last_token for answer in answers) - min(answer.first_token for answer in answers)
    return sum(answer.tokens - 1 for answer in answers) / seconds


def rewrite(source: str, instruction: str, url: str, turn: int) -> float:
    answer = chat(url, f"```python\n{source}```\n{instruction} Give the whole file.", max_tokens=REWRITE_TOKENS)
    lines = [line for line in source.splitlines() if line.strip()]
    kept = sum(line in answer.text for line in lines)
    print(f"The answer has {answer.tokens} tokens, and {kept} of the file's {len(lines)} lines unchanged.", flush=True)
    return decode_speed([answer])


def prose(url: str, turn: int) -> float:
    return decode_speed([chat(url, PROSE_PROMPTS[turn % len(PROSE_PROMPTS)], max_tokens=128)])


def streams(url: str, turn: int) -> float:
    with ThreadPoolExecutor(STREAMS) as pool:
        return decode_speed(list(pool.map(partial(chat, url, max_tokens=32), PROSE_PROMPTS)))


def compare(task: Callable[[str, int], float], url: str, other_url: str, turns: int) -> list[str]:
    speeds: dict[str, list[float]] = {url: [], other_url: []}
    for turn in range(turns):
        for server in (url, other_url) if turn % 2 else (other_url, url):
            speeds[server].append(task(server, turn))
    ratios = [ours / other for ours, other in zip(*speeds.values(), strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return [*map(median_and_range, speeds.values()), f"{statistics.mean(ratios):.3f} ± {error:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="a chat model")
    parser.add_argument("--llama-server", type=Path, required=True, help="built for this CPU")
    parser.add_argument("--file", type=Path, default=Path(peaks.__file__), help="to rewrite")
    parser.add_argument("--instruction", default="Rename the function `best_seconds` to `fastest_time`.")
    parser.add_argument("--rewrites", type=int, default=3)
    parser.add_argument("--turns", type=int, default=16, help="of prose, and of many streams")
    args = parser.parse_args()

    with ExitStack() as servers:
        default, _ = servers.enter_context(serving(args.gguf))
        plain, _ = servers.enter_context(serving(args.gguf, "--speculate", "0"))
        llama, _ = servers.enter_context(llama_server(args.llama_server, args.gguf, CONTEXT))
        rewriting = partial(rewrite, args.file.read_text(), args.instruction)
        rows = [
            ["A rewrite, beside llama.cpp", *compare(rewriting, default, llama, args.rewrites)],
            ["Prose, beside `--speculate 0`", *compare(prose, default, plain, args.turns)],
            [f"{STREAMS} streams, beside `--speculate 0`", *compare(streams, default, plain, args.turns)],
        ]
    print(f"{describe_machine()}. Tokens a second, and the mean ratio with its standard error.")
    print_table(["", "snugfit's default", "The other", "Ratio"], rows)


if __name__ == "__main__":
    main()
