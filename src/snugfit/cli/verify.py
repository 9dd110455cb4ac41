"""Check that a checkpoint is sound, and measure how far it is from its source."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.terminal import print_json, say, show

_PROBLEMS_SHOWN = 10
_SPARKS = "▁▂▃▄▅▆▇█"

EXAMPLES = """
snugfit verify out
snugfit verify out --against ORIGINAL --data articles.jsonl
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--against", metavar="ORIGINAL", help="the model that it was made from")
    parser.add_argument(
        "--data", metavar="FILE", help="text to compare on: a file or a Hugging Face data set (default: built in)"
    )


def execute(options: dict[str, Any], as_json: bool) -> int:
    verdict = snugfit.verify(**options)
    if as_json:
        print_json(verdict.to_dict())
    else:
        show_verdict(verdict)
    return 0 if verdict.passed else 1


def show_verdict(verdict: "snugfit.Verdict") -> None:
    outcome = "PASSED" if verdict.passed else "FAILED"
    show(f"{outcome} on {verdict.tokens:,} tokens")
    if verdict.kl is not None:
        show(f"  KL to source     {verdict.kl:.4f}")
        show(f"  top-1 agreement  {verdict.top1:.1%}")
    if verdict.perplexity is not None:
        source = f", source {verdict.source_perplexity:.2f}" if verdict.source_perplexity else ""
        show(f"  perplexity       {verdict.perplexity:.2f}{source}")
    errors = {index: error for index, error in enumerate(verdict.block_errors) if error is not None}
    if errors:
        worst = max(errors, key=lambda index: errors[index])
        show(f"  error by block   {_sparkline(list(errors.values()))} at most {errors[worst]:.1%}, after block {worst}")
    if verdict.fp16_headroom is not None:
        show(f"  float16 headroom {verdict.fp16_headroom:,.2f} times")
    if verdict.answers:
        ending = [answer for answer in verdict.answers if answer["ends"]]
        looping = [answer for answer in verdict.answers if answer["loops"]]
        show(f"  greedy answers   {len(ending)} of {len(verdict.answers)} end, {len(looping)} loop")
    for problem in verdict.problems[:_PROBLEMS_SHOWN]:
        show(f"  problem: {problem}")
    if len(verdict.problems) > _PROBLEMS_SHOWN:
        show(f"  and {len(verdict.problems) - _PROBLEMS_SHOWN} more problems, which --json lists")
    for warning in verdict.warnings:
        say(f"note: {warning}")


def _sparkline(values: list[float]) -> str:
    highest = max(values) or 1
    levels = [round((len(_SPARKS) - 1) * value / highest) for value in values]
    return "".join(_SPARKS[level] for level in levels)
