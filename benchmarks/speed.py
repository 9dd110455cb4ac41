"""Prompt and decode speed beside llama.cpp's Q4_0, in alternating rounds with the same threads."""

import argparse
import json
import random
import statistics
import subprocess
from pathlib import Path

import torch

import snugfit
from common import describe_machine, print_table
from snugfit.engine.sequence import Sequence

PROMPT_TOKENS, DECODE_TOKENS = 512, 64
MEASURES = (f"prompt of {PROMPT_TOKENS}", f"decode of {DECODE_TOKENS}", f"decode after {PROMPT_TOKENS}")


def time_snugfit(model: snugfit.Model) -> list[float]:
    """Through the whole engine, with scheduling and sampling, which llama-bench leaves out."""

    def run(prompt_tokens: int) -> tuple[float, float]:
        sequence = Sequence(random.choices(range(100, 10_000), k=prompt_tokens), DECODE_TOKENS + 1)
        model._engine.complete([sequence])
        return (
            prompt_tokens / (sequence.first_token_at - sequence.created_at),
            DECODE_TOKENS / (sequence.last_token_at - sequence.first_token_at),
        )

    (prompt, deep), (_, shallow) = run(PROMPT_TOKENS), run(1)
    return [prompt, shallow, deep]


def time_llama_cpp(bench: Path, gguf: Path, flash_attention: str) -> list[float]:
    def run(*options: object) -> list[float]:
        command = [bench, "-m", gguf, "-t", torch.get_num_threads(), "-r", 1, "-fa", flash_attention, "-o", "json"]
        output = subprocess.check_output([str(word) for word in (*command, *options)], stderr=subprocess.DEVNULL)
        return [test["avg_ts"] for test in json.loads(output)]

    return run("-p", PROMPT_TOKENS, "-n", DECODE_TOKENS) + run("-p", 0, "-n", DECODE_TOKENS, "-d", PROMPT_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a W4A16 checkpoint with groups of 32")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model as Q4_0")
    parser.add_argument("--llama-bench", type=Path, required=True, help="built for this CPU")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = snugfit.load(args.model, device="cpu")
    model.generate("Warm up.", max_tokens=4)
    engines = {
        f"snugfit, {model.kernels}": lambda: time_snugfit(model),
        "llama.cpp Q4_0, flash attention": lambda: time_llama_cpp(args.llama_bench, args.gguf, "on"),
        "llama.cpp Q4_0, plain attention": lambda: time_llama_cpp(args.llama_bench, args.gguf, "off"),
    }
    rounds = [{name: run() for name, run in engines.items()} for _ in range(args.rounds)]
    speeds = {name: list(zip(*(one[name] for one in rounds), strict=True)) for name in engines}

    print(f"{describe_machine()}. Tokens a second: the median of {args.rounds} rounds, and their range.")
    rows = [
        [name, *(f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})" for values in measures)]
        for name, measures in speeds.items()
    ]
    ours, *peers = ([statistics.median(values) for values in measures] for measures in speeds.values())
    ratios = [f"{own / max(theirs):.2f}" for own, *theirs in zip(ours, *peers, strict=True)]
    print_table(["", *MEASURES], [*rows, ["ratio to the faster llama.cpp", *ratios]])


if __name__ == "__main__":
    main()
