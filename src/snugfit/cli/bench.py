"""Measure prompt, decode and batch speed, beside what the machine can do."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.memory import add_memory_arguments, take_memory_options
from snugfit.cli.terminal import print_json, show

EXAMPLES = """
snugfit bench out
snugfit bench out --prompt-tokens 4096 --max-num-seqs 32
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-tokens", type=int, metavar="N", help="default: 512")
    add("--decode-tokens", type=int, metavar="N", help="default: 64")
    add("--rounds", type=int, metavar="N", help="default: 3")
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    speed = snugfit.bench(**take_memory_options(options), **options)
    if as_json:
        print_json(speed.to_dict())
        return 0
    rows = {
        "prompt_tps": ("prompt", speed.matmul_share, f"{speed.matmul_ops_per_second / 1e9:,.0f} GOP/s"),
        "decode_tps": ("decode", speed.bandwidth_share, f"{speed.bandwidth_bytes_per_second / 1e9:,.1f} GB/s"),
        "batch_tps": (f"{speed.streams} streams", None, ""),
    }
    show(f"Tokens a second with {speed.kernels} kernels: the median, and the range")
    for key, (name, share, peak) in rows.items():
        spread, reached = "{:.1f} to {:.1f}".format(*speed.ranges[key]), f"{share:.0%} of {peak}" if share else ""
        show(f"  {name:<12}{getattr(speed, key):>9.1f}   {spread:<20}{reached}".rstrip())
    return 0
