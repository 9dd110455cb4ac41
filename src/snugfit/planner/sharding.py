"""Tensor parallelism: the rows and columns of each layer that one rank holds."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from snugfit.architectures.spec import Shape
from snugfit.config.constants import PANEL, RUN
from snugfit.planner.inventory import EMBEDDING, HEAD, Inventory
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class Cut:
    rows: tuple[range, ...]  # several where layers are fused
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)


@dataclass(frozen=True)
class Share:
    heads: range
    kv_heads: range
    inner: range
    shared_inner: range
    experts: range
    vocabulary: range

    def cut(self, shape: Shape, layer: str, rows: int, columns: int) -> Cut:
        """Of a layer named from its block. Those that read the residual stream lose rows, and the others columns."""
        owner, _, leaf = layer.rpartition(".")
        inner = self.shared_inner if "shared_experts" in owner else self.inner
        queries, keys = _times(self.heads, shape.head_dim), _times(self.kv_heads, shape.head_dim)
        first_key, first_value = shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim
        by_rows = {
            **dict.fromkeys([EMBEDDING, HEAD], (self.vocabulary,)),
            **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj"], (_times(self.heads, rows // shape.heads),)),
            **dict.fromkeys(["k_proj", "v_proj"], (keys,)),
            **dict.fromkeys(["gate_proj", "up_proj"], (inner,)),
            "qkv_proj": (queries, _after(keys, first_key), _after(keys, first_value)),
            "gate_up_proj": (inner, _after(inner, rows // 2)),
        }
        by_columns = {"o_proj": _times(self.heads, columns // shape.heads), "down_proj": inner}
        whole = Cut((range(rows),), range(columns))
        if ".experts" in layer:  # they are shared out whole
            return whole
        cut = Cut(by_rows.get(leaf, whole.rows), by_columns.get(leaf, whole.columns))
        return whole if cut.shape == whole.shape else cut


def share_out(inventory: Inventory, for_heads: Sequence[float], for_the_rest: Sequence[float]) -> list[Share]:
    """In proportion to these weights, and at the borders of quantization groups wherever there are enough."""
    shape, ranks = inventory.shape, len(for_heads)
    if ranks > (most := min(shape.heads, shape.inner, shape.vocabulary)):
        raise InputError(f"--tensor-parallel-size {ranks}: this model can be cut in {most} at most. Add -pp for more.")
    group = math.lcm(RUN, *(scheme.group_size or 1 for scheme in inventory.schemes))
    heads, sharing = _heads(shape, for_heads, group), shape.heads // shape.kv_heads
    kv_heads = [range(own.start // sharing, ceil_div(own.stop, sharing)) for own in heads]
    inner, shared = (split(size, for_the_rest, group, RUN) for size in (shape.inner, shape.shared_inner))
    experts, vocabulary = split(shape.experts, for_the_rest), split(shape.vocabulary, for_the_rest, PANEL)
    return list(map(Share, heads, kv_heads, inner, shared, experts, vocabulary))


def split(size: int, weights: Sequence[float], *steps: int) -> list[range]:
    """At multiples of the first step that leaves some for each."""
    step = next((step for step in steps if ceil_div(size, step) >= len(weights)), 1)
    borders = accumulate(_apportion(ceil_div(size, step), weights), initial=0)
    return [range(min(start * step, size), min(stop * step, size)) for start, stop in pairwise(borders)]


def _apportion(units: int, weights: Sequence[float]) -> list[int]:
    """One each if there are enough, and the rest so that the most laden has least."""
    least, total = int(units >= len(weights)), sum(weights)
    counts = [max(least, int((units - len(weights)) * weight / total)) for weight in weights]
    queue = sorted(((count + 1) / weights[index], index) for index, count in enumerate(counts))
    for _ in range(units - sum(counts)):
        index = queue[0][1]
        counts[index] += 1
        heapq.heapreplace(queue, ((counts[index] + 1) / weights[index], index))
    return counts


def _heads(shape: Shape, weights: Sequence[float], group: int) -> list[range]:
    sharing = shape.heads // shape.kv_heads
    if shape.kv_heads >= len(weights):
        width = shape.latent.value_dim if shape.latent else shape.head_dim
        return split(shape.heads, weights, math.lcm(sharing, group // math.gcd(group, width)), sharing)
    # Several ranks then hold copies of one key and value head, and share its queries.
    teams = split(len(weights), [1] * shape.kv_heads)
    parts = (split(sharing, weights[team.start : team.stop]) for team in teams)
    return [_after(own, index * sharing) for index, some in enumerate(parts) for own in some]


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _after(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
