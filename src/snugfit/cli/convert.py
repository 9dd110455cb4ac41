"""Repack a checkpoint into another format, exactly where that can be done."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.terminal import print_json, show
from snugfit.utils.units import format_size

EXAMPLES = """
snugfit convert MODEL out --for vllm
snugfit convert MODEL model.gguf --allow-lossy
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder to write, or a file whose name ends in .gguf")
    add("--format", help="compressed-tensors, gptq, awq, fp8, bf16 or gguf")
    add("--for", dest="engine", metavar="ENGINE", help="whatever it loads: vllm, lmdeploy, transformers or llama.cpp")
    add("--allow-lossy", action="store_true", help="go on even if the weights must change")
    add("--bits", type=int, help="4 or 8, for layers that must be rounded again (default: as they are)")
    add("--refresh-from", metavar="SOURCE", help="only renew the tokenizer, template and generation config from it")
    add("--copy", action="append", metavar="PATTERN", help="also copy these files of MODEL, which it does not need")
    add("--overwrite", action="store_true", help="replace the checkpoint in OUT, and keep other files there")


def execute(options: dict[str, Any], as_json: bool) -> int:
    conversion = snugfit.convert(**options)
    if as_json:
        print_json(conversion.to_dict())
    else:
        exactness = "exact" if conversion.lossless else "lossy"
        show(f"{options['out']}: {conversion.format}, {format_size(conversion.bytes)}, {exactness}")
    return 0
