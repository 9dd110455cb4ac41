"""Streamed answers over HTTP beside the engine's own, in alternating rounds."""

import argparse
import statistics
import time

import snugfit
from client import random_prompt, streams
from common import describe_machine, print_table, serving, with_range
from snugfit.engine.sequence import Sequence

PROMPT_TOKENS, ANSWER_TOKENS = 8, 64


def in_engine(model: snugfit.Model, count: int) -> float:
    started = time.perf_counter()
    model._engine.complete([Sequence(random_prompt(PROMPT_TOKENS), ANSWER_TOKENS) for _ in range(count)])
    return count * ANSWER_TOKENS / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    with snugfit.load(args.model) as model, serving(args.model) as (url, _):
        streams(url, 1, PROMPT_TOKENS, 2)
        for count in (1, 16):
            rounds = [
                (in_engine(model, count), streams(url, count, PROMPT_TOKENS, ANSWER_TOKENS)) for _ in range(args.rounds)
            ]
            own, served = zip(*rounds, strict=True)
            rows.append(
                [
                    count,
                    with_range(own),
                    with_range(served),
                    f"{statistics.median(served) / statistics.median(own):.2f}",
                ]
            )
    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    print_table(["streams", "engine", "HTTP", "ratio"], rows)


if __name__ == "__main__":
    main()
