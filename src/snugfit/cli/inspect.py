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
    inspection = snugfit.inspect(**options)
    if as_json:
        print_json(inspection.to_dict())
    else:
        _show_inspection(inspection)
    return 1 if inspection.problems else 0


def _show_inspection(inspection: "snugfit.Inspection") -> None:
    show(f"{inspection.architecture}, {inspection.parameters:,} parameters, {format_size(inspection.bytes)}")
    show(f"{inspection.format}, {inspection.bits_per_weight:.2f} bits a weight")
    for scheme, num_layers in inspection.schemes.items():
        show(f"  {num_layers} layers: {scheme}")
    for problem in inspection.problems:
        show(f"problem: {problem}")
    for warning in inspection.warnings:
        show(f"warning: {warning}")
    for name, engine in inspection.engines.items():
        loads = "yes" if engine["ok"] else "NO"
        show(f"\n{name} ({engine['version']}): {loads}. {engine['reason']}")
        if engine["fix"]:
            show(f"  {engine['fix']}")
