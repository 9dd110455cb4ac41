"""Say whether a model fits and where each part goes, from its config."""

from argparse import ArgumentParser
from itertools import accumulate, pairwise
from typing import Any

import snugfit
from snugfit.cli.memory import add_memory_arguments
from snugfit.cli.terminal import print_json, show
from snugfit.utils.units import format_size

_MARKS = {"weights": "█", "vision": "▓", "cache": "▒", "scratch": "░"}
_WIDTH = 40

EXAMPLES = """
snugfit plan MODEL --scheme W4A16 --gpu-memory 12
snugfit plan MODEL --gpu-memory 80,80 -tp 2 --for vllm
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheme", help="plan for the model as compress would leave it, such as W4A16")
    add("--group-size", type=int, metavar="N")
    add("--bits", type=float, help="the same for mixed widths with this mean")
    add("--for", dest="engine", metavar="ENGINE", help="vllm prints the `vllm serve` line; serve counts our server")
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    from snugfit.planner.report import shortage

    plan = snugfit.plan(**options)
    if as_json:
        print_json(plan.to_dict())
        return 0 if plan.fits else 1
    images = f", of which the largest image takes {plan.image_tokens:,}" * bool(plan.image_tokens)
    show(f"{plan.parameters:,} parameters; a context of {plan.max_model_len:,} tokens{images}")
    show(f"{plan.max_num_seqs} sequences share a cache of {plan.cache_tokens:,} tokens\n")
    for device in plan.devices:
        _show_device(device)
    show("")
    if not plan.fits:
        show(shortage(plan))
        return 1
    speed = float(f"{plan.tokens_per_second:.2g}")
    show(f"It fits{', with offload' * plan.offloaded}. Very roughly {speed:,.10g} tokens a second.")
    if plan.vllm_command:
        show(plan.vllm_command)
        return 0
    for sentence in plan.slow_paths:
        show(f"  {sentence}")
    return 0


def _show_device(device: dict[str, Any]) -> None:
    sizes = {name: device[f"{name}_bytes"] for name in _MARKS}
    total, budget = device["total_bytes"], device["budget_bytes"]
    borders = (round(_WIDTH * end / max(total, budget)) for end in accumulate(sizes.values(), initial=0))
    bar = "".join(mark * (stop - start) for mark, (start, stop) in zip(_MARKS.values(), pairwise(borders), strict=True))
    verdict = "  TOO MUCH" * (total > budget)
    show(f"{device['name']:<7} {bar:·<{_WIDTH}} {format_size(total)} of {format_size(budget)}{verdict}")
    if total:
        show(" " * 8 + "  ".join(f"{_MARKS[name]} {name} {format_size(size)}" for name, size in sizes.items() if size))
    if held := [f"{len(device['blocks'])} blocks"] * bool(device["blocks"]) + device["parts"]:
        show(" " * 8 + ", ".join(held))
