"""A report's figures as rows of cells, ready to draw."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from statistics import fmean
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.formats.layouts.names import is_vision

_IN_BLOCK = re.compile(r".*?\.(?P<block>\d+)\.(?P<layer>.+)")
_EXPERT = re.compile(r"experts\.(\d+)")

Rows = dict[str, dict[int, float]]  # by label, and then by block. A row may lack some blocks.


@dataclass(frozen=True)
class HeatMap:
    title: str
    caption: str
    rows: Rows
    value_format: str
    num_blocks: int

    @property
    def largest(self) -> float:
        return max(value for row in self.rows.values() for value in row.values())


def heat_maps(report: Mapping[str, Any], written: MetaModel) -> list[HeatMap]:
    num_blocks = len(written.blocks)
    errors = HeatMap(
        title="Error by layer",
        caption="Of each layer's output, on the source's inputs. Of experts, the worst.",
        rows=_rows_by_kind(report["layer_errors"], over_experts=max),
        value_format="{:.1%}",
        num_blocks=num_blocks,
    )
    bits = HeatMap(
        title="Bits by layer",
        caption="For each weight, with its share of the scales.",
        rows=_rows_by_kind(_bits_per_weight(written), over_experts=fmean),
        value_format="{:.2f}",
        num_blocks=num_blocks,
    )
    tokens = HeatMap(
        title="Tokens by expert",
        caption="That the router sent it in calibration.",
        rows=_rows_by_expert(report["expert_tokens"]),
        value_format="{:,.0f}",
        num_blocks=num_blocks,
    )
    return [heat_map for heat_map in (errors, bits, tokens) if heat_map.rows]


def _bits_per_weight(written: MetaModel) -> dict[str, float]:
    """Of each matrix in the language model, scales included."""
    bits = {}
    for name, entry in written.entries.items():
        if len(entry.shape) != 2 or is_vision(name):
            continue
        if written.catalog.holds(entry):  # experts that stay stacked are left out
            bits[name.removesuffix(".weight")] = 8 * entry.nbytes(written.checkpoint) / prod(entry.shape)
    return bits


def _rows_by_kind(values: Mapping[str, float | None], over_experts: Callable[[list[float]], float]) -> Rows:
    """A row for each kind of layer, such as `mlp.up_proj`. A block's experts are reduced to one cell."""
    cells: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, value in values.items():
        match = _IN_BLOCK.fullmatch(name)
        if match and value is not None:
            kind = _EXPERT.sub("experts", match["layer"])
            cells[kind][int(match["block"])].append(value)
    rows = {}
    for kind in sorted(cells):
        rows[kind] = {block: over_experts(cell) for block, cell in cells[kind].items()}
    return rows


def _rows_by_expert(expert_tokens: Mapping[str, Mapping[str, int]]) -> Rows:
    rows: Rows = defaultdict(dict)
    for name, tokens in expert_tokens.items():
        in_block = _IN_BLOCK.fullmatch(name)
        expert = _EXPERT.search(name)
        if in_block and expert:
            rows[f"expert {expert[1]}"][int(in_block["block"])] = tokens["routed"]
    return rows
