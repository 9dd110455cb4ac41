"""What snugfit's default drafting gains on a file that is rewritten, and costs on prose and on many streams.

The rewrite goes through both HTTP servers. A cost of 2% is less than two processes differ by, so for the others one
engine drafts in every other step.
"""

import argparse
import json
import statistics
import time
import urllib.request
from functools import partial
from itertools import cycle
from pathlib import Path

import snugfit
from common import describe_machine, median_and_range, print_table, serving
from snugfit.engine.sequence import Sequence
from snugfit.kernels import peaks
from speed import llama_server

CONTEXT = 4096
REWRITE_TOKENS = 700  # a little less than the file, so that nothing after it is timed
TOPICS = ["tides", "bread", "chess", "glaciers", "the violin", "bees", "bridges", "paper"]
FORMS = ["Write an essay about {}.", "Tell a story about {}."]
PROSE_PROMPTS = [form.format(topic) for form in FORMS for topic in TOPICS]


def rewrite(url: str, source: str, instruction: str) -> float:
    """Tokens a second after the first."""
    prompt = f"```python\n{source}```\n{instruction} Give the whole file."
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": REWRITE_TOKENS,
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
    tokens = event["usage"]["completion_tokens"]
    file_lines = [line for line in source.splitlines() if line.strip()]
    kept = sum(line in "".join(pieces) for line in file_lines)
    print(f"The answer has {tokens} tokens, and {kept} of the file's {len(file_lines)} lines unchanged.", flush=True)
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


def with_and_without_drafts(model: snugfit.Model, prompts: list[str], max_tokens: int) -> tuple[float, float]:
    """Tokens a second of the prompts together."""
    engine = model._engine
    chats = [model._prompts.tokenizer.encode(f"User: {prompt}\nAssistant:") for prompt in prompts]
    sequences = [Sequence(tokens, max_tokens) for tokens in chats]
    tokens = [0, 0]
    seconds = [0.0, 0.0]
    with engine.submitted(sequences):
        while not all(sequence.answer for sequence in sequences):
            engine.step()
        for turn in cycle((0, 1)):
            if any(sequence.finish_reason for sequence in sequences):
                break
            engine.stepper.proposer = None if turn else engine.proposer
            tokens[turn] -= sum(len(sequence.answer) for sequence in sequences)
            started = time.perf_counter()
            engine.step()
            seconds[turn] += time.perf_counter() - started
            tokens[turn] += sum(len(sequence.answer) for sequence in sequences)
    return tokens[0] / seconds[0], tokens[1] / seconds[1]


def cells(pairs: list[tuple[float, float]]) -> list[str]:
    ratios = [ours / other for ours, other in pairs]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return [*map(median_and_range, zip(*pairs, strict=True)), f"{statistics.mean(ratios):.3f} ± {error:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="a chat model")
    parser.add_argument("--llama-server", type=Path, required=True, help="built for this CPU")
    parser.add_argument("--file", type=Path, default=Path(peaks.__file__), help="to rewrite")
    parser.add_argument("--instruction", default="Rename the function `best_seconds` to `fastest_time`.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with serving(args.gguf) as (url, _), llama_server(args.llama_server, args.gguf, CONTEXT) as (llama_url, _):
        rewrite_at = partial(rewrite, source=args.file.read_text(), instruction=args.instruction)
        rewrites = [(rewrite_at(url), rewrite_at(llama_url)) for _ in range(args.rounds)]
    with snugfit.load(args.gguf) as model:
        prose = [with_and_without_drafts(model, [prompt], max_tokens=160) for prompt in PROSE_PROMPTS]
        streams = [with_and_without_drafts(model, PROSE_PROMPTS, max_tokens=65) for _ in range(2 * args.rounds)]
    rows = [
        ["A rewrite, beside llama.cpp", *cells(rewrites)],
        ["Prose, beside no drafts", *cells(prose)],
        [f"{len(PROSE_PROMPTS)} streams, beside no drafts", *cells(streams)],
    ]
    print(f"{describe_machine()}. Tokens a second, and the mean ratio with its standard error.")
    print_table(["", "snugfit's default", "The other", "Ratio"], rows)


if __name__ == "__main__":
    main()
