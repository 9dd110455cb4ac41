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

_IN_BLOCK = re.compile(r".*?\.(\d+)\.(.+)")
_EXPERT = re.compile(r"experts\.(\d+)")


@dataclass(frozen=True)
class HeatMap:
    title: str
    caption: str
    rows: dict[str, dict[int, float]]  # each has a value for some blocks
    form: str  # of a value
    blocks: int

    @property
    def largest(self) -> float:
        return max(value for row in self.rows.values() for value in row.values())


def heat_maps(report: Mapping[str, Any], written: MetaModel) -> list[HeatMap]:
    blocks, tensors = len(written.blocks), written.checkpoint.tensors
    bits = {
        name.removesuffix(".weight"): 8 * sum(tensors[own].nbytes for own in entry.tensors) / prod(entry.shape)
        for name, entry in written.entries.items()
        if len(entry.shape) == 2
        and not is_vision(name)
        and (entry.scheme or tensors[entry.tensors[0]].shape == entry.shape)
    }
    routed: dict[str, dict[int, float]] = defaultdict(dict)
    for name, tokens in report["expert_tokens"].items():
        if (place := _IN_BLOCK.fullmatch(name)) and (expert := _EXPERT.search(name)):
            routed[f"expert {expert[1]}"][int(place[1])] = tokens["routed"]
    maps = [
        HeatMap(
            "Error by layer",
            "Of each layer's output, on the source's inputs. Of experts, the worst.",
            _by_kind(report["layer_errors"], max),
            "{:.1%}",
            blocks,
        ),
        HeatMap(
            "Bits by layer", "For each weight, with its share of the scales.", _by_kind(bits, fmean), "{:.2f}", blocks
        ),
        HeatMap("Tokens by expert", "That the router sent it in calibration.", routed, "{:,.0f}", blocks),
    ]
    return [own for own in maps if own.rows]


def _by_kind(
    values: Mapping[str, float | None], summary: Callable[[list[float]], float]
) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, value in values.items():
        if (place := _IN_BLOCK.fullmatch(name)) and value is not None:
            found[_EXPERT.sub("experts", place[2])][int(place[1])].append(value)
    return {kind: {block: summary(own) for block, own in row.items()} for kind, row in sorted(found.items())}
