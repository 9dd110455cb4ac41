"""Put checkpoints side by side: perplexity, distance from the first, and lm-eval's tasks."""

from argparse import ArgumentParser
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
    add("--tasks", action="append", metavar="NAME,...", help="tasks of lm-eval, such as gsm8k")
    add("--limit", type=int, metavar="N", help="problems of each task (default: all)")
    add("--num-fewshot", type=int, metavar="N", help="examples before each problem (default: the task's own)")
    add("--apply-chat-template", action="store_true", help="put each problem as a chat")
    add("--include-path", metavar="FOLDER", help="a folder of your own tasks")
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    comparison = snugfit.eval(options.pop("model"), **take_memory_options(options), **options)
    if as_json:
        print_json(comparison.to_dict())
    else:
        _show_table(_summary_rows(comparison.models) + _task_rows(comparison.models))
    return 0


def _summary_rows(models: list["snugfit.Scores"]) -> list[list[str]]:
    """Each row has a title, and then a cell for each model."""
    rows = {
        "": [model.name for model in models],
        "size": [format_size(model.bytes) for model in models],
        "bits a weight": [f"{model.bits_per_weight:.2f}" for model in models],
        "tokens": [f"{model.tokens:,}" for model in models],
        "perplexity": [_cell(model.perplexity, model.perplexity_stderr, ".2f") for model in models],
        "KL to the first": [_cell(model.kl, model.kl_stderr, ".4f") for model in models],
        "  99th percentile": [_cell(model.kl_p99, None, ".3f") for model in models],
        "top-1 agreement": [_cell(model.top1, model.top1_stderr, ".1%") for model in models],
    }
    return [[title, *cells] for title, cells in rows.items()]


def _task_rows(models: list["snugfit.Scores"]) -> list[list[str]]:
    rows = []
    for task, metrics in models[0].tasks.items():
        for metric in metrics:
            results = [model.tasks[task][metric] for model in models]
            metric_name = metric.removesuffix(",none").replace(",", ", ")
            scores = [_cell(result["score"], result["stderr"], ".3f") for result in results]
            rows.append([f"{task} {metric_name}", *scores])
            if len(models) > 1:
                kept = [_cell(result["kept"], result["kept_stderr"], ".1%") for result in results]
                rows.append(["  kept", *kept])
    return rows


def _cell(value: float | None, stderr: float | None, format_spec: str) -> str:
    if value is None:
        return "-"
    if not stderr:
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} ± {stderr:{format_spec}}"


def _show_table(rows: list[list[str]]) -> None:
    column_lengths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(length) for cell, length in zip(row, column_lengths, strict=True)]
        show("   ".join(cells).rstrip())
