"""Tensor parallelism: the rows and columns of each layer that one rank holds."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from snugfit.architectures.spec import ModelSpec
from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PANEL_ROWS
from snugfit.planner.inventory import EMBEDDING, HEAD, Inventory
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class Shard:
    rows: tuple[range, ...]  # several where layers are fused
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)


@dataclass(frozen=True)
class ShardPlan:
    heads: range
    kv_heads: range
    intermediate: range
    shared_intermediate: range
    experts: range
    vocab: range

    def shard(self, shape: ModelSpec, layer: str, rows: int, columns: int) -> Shard:
        """Of a layer named from its block. Those that read the residual stream lose rows, and the others columns."""
        owner, _, leaf = layer.rpartition(".")
        inner = self.shared_intermediate if "shared_experts" in owner else self.intermediate
        queries, keys = _times(self.heads, shape.head_dim), _times(self.kv_heads, shape.head_dim)
        first_key, first_value = (
            shape.num_heads * shape.head_dim,
            (shape.num_heads + shape.num_kv_heads) * shape.head_dim,
        )
        by_rows = {
            **dict.fromkeys([EMBEDDING, HEAD], (self.vocab,)),
            **dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj"], (_times(self.heads, rows // shape.num_heads),)),
            **dict.fromkeys(["k_proj", "v_proj"], (keys,)),
            **dict.fromkeys(["gate_proj", "up_proj"], (inner,)),
            "qkv_proj": (queries, _after(keys, first_key), _after(keys, first_value)),
            "gate_up_proj": (inner, _after(inner, rows // 2)),
        }
        by_columns = {"o_proj": _times(self.heads, columns // shape.num_heads), "down_proj": inner}
        whole = Shard((range(rows),), range(columns))
        if ".experts" in layer:  # they are shared out whole
            return whole
        cut = Shard(by_rows.get(leaf, whole.rows), by_columns.get(leaf, whole.columns))
        return whole if cut.shape == whole.shape else cut


def plan_shards(inventory: Inventory, for_heads: Sequence[float], for_the_rest: Sequence[float]) -> list[ShardPlan]:
    """In proportion to these weights, and at the borders of quantization groups wherever there are enough."""
    shape, ranks = inventory.spec, len(for_heads)
    if ranks > (most := min(shape.num_heads, shape.intermediate_size, shape.vocab_size)):
        raise InputError(f"--tensor-parallel-size {ranks}: this model can be cut in {most} at most. Add -pp for more.")
    group = math.lcm(ACTIVATION_GROUP_SIZE, *(scheme.group_size or 1 for scheme in inventory.schemes))
    heads, sharing = _heads(shape, for_heads, group), shape.num_heads // shape.num_kv_heads
    kv_heads = [range(own.start // sharing, ceil_div(own.stop, sharing)) for own in heads]
    inner, shared = (
        split(size, for_the_rest, group, ACTIVATION_GROUP_SIZE)
        for size in (shape.intermediate_size, shape.shared_intermediate_size)
    )
    experts, vocabulary = split(shape.num_experts, for_the_rest), split(shape.vocab_size, for_the_rest, PANEL_ROWS)
    return list(map(ShardPlan, heads, kv_heads, inner, shared, experts, vocabulary))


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


def _heads(shape: ModelSpec, weights: Sequence[float], group: int) -> list[range]:
    sharing = shape.num_heads // shape.num_kv_heads
    if shape.num_kv_heads >= len(weights):
        width = shape.mla.v_head_dim if shape.mla else shape.head_dim
        return split(shape.num_heads, weights, math.lcm(sharing, group // math.gcd(group, width)), sharing)
    # Several ranks then hold copies of one key and value head, and share its queries.
    teams = split(len(weights), [1] * shape.num_kv_heads)
    parts = (split(sharing, weights[team.start : team.stop]) for team in teams)
    return [_after(own, index * sharing) for index, some in enumerate(parts) for own in some]


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _after(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
