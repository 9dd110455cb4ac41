"""Quantize a model, write it, and prove that it still works."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.terminal import print_json, show
from snugfit.cli.verify import show_verdict
from snugfit.machine import format_size


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write")
    add("--scheme", help="W4A16 (default) or W8A16")
    add(
        "--group-size", type=int, metavar="N", help="weights that share a scale: 128 (default), 64, 32, or -1 for a row"
    )
    add("--format", help="compressed-tensors (default), gptq, awq or gguf")
    add("--for", dest="engine", metavar="ENGINE", help="whatever it loads: vllm, lmdeploy, transformers or llama.cpp")
    add("--algorithm", help="auto (default) calibrates; rtn rounds to nearest, which is quick and less exact")
    add("--ignore", action="extend", nargs="+", metavar="PATTERN", help="layers to leave in float: a name, glob or re:")
    add("--quantize-embedding", action="store_true", help="quantize the embedding too, for use in snugfit alone")
    add("--positive-scales", action="store_true", help="needed for vLLM's int8-activation Marlin mode")
    add("--data", help="calibration text: a file or a Hugging Face data set; by default the model writes its own")
    add("--samples", type=int, metavar="N", help="calibration windows (default: 64, more for wide models)")
    add("--seq-len", type=int, metavar="N", help="tokens in a window (default: 512, or 256 with no --data)")
    add("--seed", type=int, metavar="N", help="chooses the windows (default: 0)")
    add("--overwrite", action="store_true", help="replace OUT if it exists")


def execute(options: dict[str, Any], as_json: bool) -> int:
    report = snugfit.compress(**options)
    if as_json:
        print_json(report.to_dict())
    else:
        groups = f"groups of {report.group_size}" if report.group_size > 0 else "one scale a row"
        calibration = (
            f"{report.calibration_tokens:,} calibration tokens" if report.calibration_tokens else "no calibration"
        )
        show(f"{options['out']}: {report.format} {report.scheme}, {groups}, {report.bits_per_weight:.2f} bits a weight")
        show(f"  size             {format_size(report.bytes)}, from {format_size(report.source_bytes)}")
        memory = format_size(report.peak_memory_bytes)
        show(f"  took             {report.seconds:.0f} s, {memory} of memory, {calibration}")
        show_verdict(report)
    return 0 if report.passed else 1
