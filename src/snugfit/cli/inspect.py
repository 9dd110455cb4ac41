"""Say what a checkpoint is and which engines load it, from its headers."""

from argparse import ArgumentParser
from typing import Any

import snugfit
from snugfit.cli.terminal import print_json, show
from snugfit.utils.units import format_size

EXAMPLES = """
snugfit inspect out
snugfit inspect HuggingFaceTB/SmolLM2-135M-Instruct --json
"""


def add_arguments(parser: ArgumentParser) -> None:
    pass


def execute(options: dict[str, Any], as_json: bool) -> int:
    found = snugfit.inspect(**options)
    if as_json:
        print_json(found.to_dict())
    else:
        show(f"{found.architecture}, {found.parameters:,} parameters, {format_size(found.bytes)}")
        show(f"{found.format}, {found.bits_per_weight:.2f} bits a weight")
        for scheme, layers in found.schemes.items():
            show(f"  {layers} layers: {scheme}")
        for problem in found.problems:
            show(f"problem: {problem}")
        for warning in found.warnings:
            show(f"warning: {warning}")
        for name, engine in found.engines.items():
            show(f"\n{name} ({engine['version']}): {'yes' if engine['ok'] else 'NO'}. {engine['reason']}")
            if engine["fix"]:
                show(f"  {engine['fix']}")
    return 1 if found.problems else 0
