"""Put checkpoints side by side: perplexity, distance from the first, and lm-eval's tasks."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

import snugfit
from snugfit.cli.memory import add_memory_arguments, take_memory_options
from snugfit.cli.terminal import print_json, show
from snugfit.utils.units import format_size

EXAMPLES = """
snugfit eval ORIGINAL w4a16 w8a8 --data articles.jsonl
snugfit eval ORIGINAL w4a16 --tasks gsm8k --limit 250 --apply-chat-template
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", help="text to compare on, or a Hugging Face data set (default: built in)")
    add("--samples", type=int, metavar="N", help="it reads this many times --seq-len tokens (default: 32)")
    add("--seq-len", type=int, metavar="N", help="tokens in a window (default: 512)")
    add("--tasks", action="append", metavar="NAME,...", help="of lm-eval, such as gsm8k")
    add("--limit", type=int, metavar="N", help="problems of each task (default: all)")
    add("--num-fewshot", type=int, metavar="N", help="examples before each problem (default: the task's own)")
    add("--apply-chat-template", action="store_true", help="put each problem as a chat")
    add("--include-path", metavar="FOLDER", help="of your own tasks")
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    comparison = snugfit.eval(options.pop("model"), **take_memory_options(options), **options)
    if as_json:
        print_json(comparison.to_dict())
        return 0
    rows: dict[str, Callable[[snugfit.Scores], str]] = {
        "": lambda model: model.name,
        "size": lambda model: format_size(model.bytes),
        "bits a weight": lambda model: f"{model.bits_per_weight:.2f}",
        "tokens": lambda model: f"{model.tokens:,}",
        "perplexity": lambda model: _figure(model.perplexity, model.perplexity_stderr, ".2f"),
        "KL to the first": lambda model: _figure(model.kl, model.kl_stderr, ".4f"),
        "  99th percentile": lambda model: _figure(model.kl_p99, None, ".3f"),
        "top-1 agreement": lambda model: _figure(model.top1, model.top1_stderr, ".1%"),
    }
    table = [[title, *map(cell, comparison.models)] for title, cell in rows.items()]
    for task, metrics in comparison.models[0].tasks.items():
        for metric in metrics:
            scores = [model.tasks[task][metric] for model in comparison.models]
            title = f"{task} {metric.removesuffix(',none').replace(',', ', ')}"
            table.append([title, *(_figure(own["score"], own["stderr"], ".3f") for own in scores)])
            if len(scores) > 1:
                table.append(["  kept", *(_figure(own["kept"], own["kept_stderr"], ".1%") for own in scores)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        show("   ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _figure(value: float | None, stderr: float | None, form: str) -> str:
    return "-" if value is None else f"{value:{form}}" + (f" ± {stderr:{form}}" if stderr else "")
