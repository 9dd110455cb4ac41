"""Say whether a model fits and where each part goes, from its config."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.memory import add_lora_arguments, add_memory_arguments
from snugfit.cli.terminal import print_json, show
from snugfit.utils.units import format_size

_MARKS = {"weights": "█", "vision": "▓", "cache": "▒", "scratch": "░"}
_BAR_WIDTH = 40
_MIN_NAME_WIDTH = 7
_PART_LABELS = {"tower": "vision encoder"}

EXAMPLES = """
snugfit plan MODEL --scheme W4A16 --gpu-memory 12
snugfit plan MODEL --gpu-memory 80,80 -tp 2 --for vllm
snugfit plan MODEL --gpu-memory 80,80,80,80 --nnodes 2 --for vllm
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--scheme", help="plan for the model as compress would leave it, such as W4A16")
    add("--group-size", type=int, metavar="N")
    add("--bits", type=float, help="the same for mixed precision with this mean")
    add("--for", dest="engine", metavar="ENGINE", help="vllm prints the `vllm serve` line; serve counts our server")
    add("--nnodes", type=int, metavar="N", help="plan for N machines, each with the memory that the flags state")
    add_lora_arguments(parser)
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    plan = snugfit.plan(**options)
    if as_json:
        print_json(plan.to_dict())
    else:
        _show_memory(plan)
        _show_conclusion(plan)
    return 0 if plan.fits else 1


def _show_memory(plan: "snugfit.Plan") -> None:
    images = f", of which the largest image takes {plan.image_tokens:,}" if plan.image_tokens else ""
    show(f"{plan.parameters:,} parameters; a context of {plan.max_model_len:,} tokens{images}")
    show(f"{plan.max_num_seqs} sequences share a KV cache of {plan.cache_tokens:,} tokens")
    show(f"A step takes up to {plan.max_num_batched_tokens:,} tokens\n")
    name_width = max(_MIN_NAME_WIDTH, *(len(device["name"]) for device in plan.devices))
    for device in plan.devices:
        _show_device(device, name_width)
    show("")


def _show_conclusion(plan: "snugfit.Plan") -> None:
    from snugfit.planner.report import describe_paths, shortage

    if not plan.fits:
        show(shortage(plan))
        return
    offload = ", with offload" if plan.offloaded else ""
    speed = float(f"{plan.tokens_per_second:.2g}")  # two significant digits
    show(f"It fits{offload}. Very roughly {speed:,.10g} tokens a second.")
    if plan.vllm_command:
        show(plan.vllm_command)
        return
    show(describe_paths(plan))
    for sentence in plan.slow_paths:
        show(f"  {sentence}")


def _show_device(device: dict[str, Any], name_width: int) -> None:
    indent = " " * (name_width + 1)
    sizes = {name: device[f"{name}_bytes"] for name in _MARKS}
    total = device["total_bytes"]
    budget = device["budget_bytes"]
    bar = _bar(sizes, full_size=max(total, budget))
    excess = "  TOO MUCH" if total > budget else ""
    show(f"{device['name']:<{name_width}} {bar} {format_size(total)} of {format_size(budget)}{excess}")
    if total:
        legend = [f"{_MARKS[name]} {name} {format_size(size)}" for name, size in sizes.items() if size]
        show(indent + "  ".join(legend))
    contents = [_PART_LABELS.get(part, part) for part in device["parts"]]
    num_blocks = len(device["blocks"])
    if num_blocks:
        contents.insert(0, "1 block" if num_blocks == 1 else f"{num_blocks} blocks")
    if device["experts"]:
        contents.append(f"routed experts: {device['experts']:,} ({format_size(device['experts_bytes'])})")
    if contents:
        show(indent + ", ".join(contents))


def _bar(sizes: dict[str, int], full_size: int) -> str:
    """The ends of the segments are rounded rather than their lengths, so that errors do not add up."""
    bar = ""
    end = 0
    for name, size in sizes.items():
        end += size
        bar = bar.ljust(round(_BAR_WIDTH * end / full_size), _MARKS[name])
    return bar.ljust(_BAR_WIDTH, "·")
