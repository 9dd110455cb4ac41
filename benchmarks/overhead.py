"""The throughput of streaming over HTTP beside that of the engine alone, in alternating rounds."""

import argparse
import statistics
import time

import snugfit
from client import random_prompt, throughput, time_completion
from common import describe_machine, median_and_range, print_table, serving
from snugfit.engine.sequence import Sequence

PROMPT_TOKENS = 8
ANSWER_TOKENS = 64


def engine_throughput(model: snugfit.Model, streams: int) -> float:
    started = time.perf_counter()
    sequences = [Sequence(random_prompt(PROMPT_TOKENS), max_tokens=ANSWER_TOKENS) for _ in range(streams)]
    model._engine.complete(sequences)
    return streams * ANSWER_TOKENS / (time.perf_counter() - started)


def overhead_row(model: snugfit.Model, url: str, streams: int, rounds: int) -> list[object]:
    engine_speeds = []
    http_speeds = []
    for _ in range(rounds):
        engine_speeds.append(engine_throughput(model, streams))
        http_speeds.append(throughput(url, streams, PROMPT_TOKENS, ANSWER_TOKENS))
    ratio = statistics.median(http_speeds) / statistics.median(engine_speeds)
    return [streams, median_and_range(engine_speeds), median_and_range(http_speeds), f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with snugfit.load(args.model) as model, serving(args.model) as (url, _):
        time_completion(url, PROMPT_TOKENS, answer_tokens=2)  # warms the server up
        rows = [overhead_row(model, url, streams, args.rounds) for streams in (1, 16)]
    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    print_table(["streams", "the engine alone", "over HTTP", "ratio"], rows)


if __name__ == "__main__":
    main()
