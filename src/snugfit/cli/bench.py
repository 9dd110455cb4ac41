"""Measure prefill, decode and batch speed, beside what the machine can do."""

from argparse import ArgumentParser
from collections.abc import Sequence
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
    else:
        _show_speed(speed)
    return 0


def _show_speed(speed: "snugfit.Speed") -> None:
    of_matmul = _of_peak(speed.matmul_share, f"{speed.matmul_ops_per_second / 1e9:,.0f} GOP/s")
    of_bandwidth = _of_peak(speed.bandwidth_share, f"{speed.bandwidth_bytes_per_second / 1e9:,.1f} GB/s")
    show(f"Tokens a second with {speed.kernels} kernels: the median, and the range")
    _show_row("prefill", speed.prompt_tps, speed.ranges["prompt_tps"], of_matmul)
    _show_row("decode", speed.decode_tps, speed.ranges["decode_tps"], of_bandwidth)
    _show_row(f"{speed.streams} streams", speed.batch_tps, speed.ranges["batch_tps"])


def _of_peak(fraction: float | None, peak: str) -> str:
    return f"{fraction:.0%} of {peak}" if fraction else ""


def _show_row(name: str, median: float, extremes: Sequence[float], of_peak: str = "") -> None:
    low, high = extremes
    spread = f"{low:.1f} to {high:.1f}"
    show(f"  {name:<12}{median:>9.1f}   {spread:<20}{of_peak}".rstrip())
