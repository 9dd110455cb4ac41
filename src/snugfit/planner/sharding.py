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
    """One rank's slice of a weight matrix."""

    rows: tuple[range, ...]  # several where layers are fused
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)


@dataclass(frozen=True)
class ShardPlan:
    """One rank's slice of each dimension of the model."""

    heads: range
    kv_heads: range
    intermediate: range
    shared_intermediate: range
    experts: range
    vocab: range

    def shard(self, spec: ModelSpec, layer: str, rows: int, columns: int) -> Shard:
        """This rank's slice of a layer, whose name is relative to its block.

        A layer that reads the residual stream is sharded by rows, and one that writes to it by columns.
        """
        whole = Shard((range(rows),), range(columns))
        if ".experts" in layer:  # a routed expert lies whole on one rank
            return whole
        parent, _, leaf = layer.rpartition(".")
        intermediate = self.shared_intermediate if "shared_experts" in parent else self.intermediate
        if leaf == "o_proj":
            shard = Shard(whole.rows, _scaled(self.heads, columns // spec.num_heads))
        elif leaf == "down_proj":
            shard = Shard(whole.rows, intermediate)
        else:
            shard = Shard(self._rows(spec, leaf, rows, intermediate), whole.columns)
        return whole if shard.shape == whole.shape else shard

    def _rows(self, spec: ModelSpec, leaf: str, rows: int, intermediate: range) -> tuple[range, ...]:
        if leaf in (EMBEDDING, HEAD):
            return (self.vocab,)
        if leaf in ("gate_proj", "up_proj"):
            return (intermediate,)
        if leaf == "gate_up_proj":
            return intermediate, _shifted(intermediate, rows // 2)
        if leaf in ("q_proj", "q_b_proj", "kv_b_proj"):
            return (_scaled(self.heads, rows // spec.num_heads),)
        kv_rows = _scaled(self.kv_heads, spec.head_dim)
        if leaf in ("k_proj", "v_proj"):
            return (kv_rows,)
        if leaf == "qkv_proj":
            query_rows = _scaled(self.heads, spec.head_dim)
            first_key = spec.num_heads * spec.head_dim
            first_value = first_key + spec.num_kv_heads * spec.head_dim
            return query_rows, _shifted(kv_rows, first_key), _shifted(kv_rows, first_value)
        return (range(rows),)


def plan_shards(inventory: Inventory, head_ratios: Sequence[float], mlp_ratios: Sequence[float]) -> list[ShardPlan]:
    """A plan for each tensor-parallel rank.

    Heads are split in proportion to `head_ratios`, and the MLP, experts and vocabulary in proportion to `mlp_ratios`.
    Shards end at the borders of quantization groups wherever there are enough groups.
    """
    spec = inventory.spec
    tp_size = len(head_ratios)
    max_tp_size = min(spec.num_heads, spec.intermediate_size, spec.vocab_size)
    if tp_size > max_tp_size:
        raise InputError(
            f"--tensor-parallel-size {tp_size}: this model can be sharded over {max_tp_size} ranks at most. "
            "Add -pp for more."
        )
    group_sizes = [scheme.group_size or 1 for scheme in inventory.schemes]
    group_size = math.lcm(ACTIVATION_GROUP_SIZE, *group_sizes)
    mlp_alignments = (group_size, ACTIVATION_GROUP_SIZE)

    heads = _split_heads(spec, head_ratios, group_size)
    intermediate = _split(spec.intermediate_size, mlp_ratios, mlp_alignments)
    shared_intermediate = _split(spec.shared_intermediate_size, mlp_ratios, mlp_alignments)
    experts = _split(spec.num_experts, mlp_ratios)
    vocab = _split(spec.vocab_size, mlp_ratios, alignments=(PANEL_ROWS,))
    return [
        ShardPlan(
            heads=heads[rank],
            kv_heads=_kv_heads_of(spec, heads[rank]),
            intermediate=intermediate[rank],
            shared_intermediate=shared_intermediate[rank],
            experts=experts[rank],
            vocab=vocab[rank],
        )
        for rank in range(tp_size)
    ]


def _split_heads(spec: ModelSpec, ratios: Sequence[float], group_size: int) -> list[range]:
    """The query heads of each rank."""
    queries_per_kv = spec.num_heads // spec.num_kv_heads
    if spec.num_kv_heads >= len(ratios):
        # The columns of o_proj follow the heads, and should not end inside a quantization group.
        value_dim = spec.mla.v_head_dim if spec.mla else spec.head_dim
        heads_for_whole_groups = group_size // math.gcd(group_size, value_dim)
        alignments = (math.lcm(queries_per_kv, heads_for_whole_groups), queries_per_kv)
        return _split(spec.num_heads, ratios, alignments)

    # With more ranks than KV heads, several ranks hold copies of one KV head and split its query heads.
    heads = []
    ranks_of_kv_heads = _split(len(ratios), [1] * spec.num_kv_heads)
    for kv_head, ranks in enumerate(ranks_of_kv_heads):
        for queries in _split(queries_per_kv, ratios[ranks.start : ranks.stop]):
            heads.append(_shifted(queries, kv_head * queries_per_kv))
    return heads


def _kv_heads_of(spec: ModelSpec, heads: range) -> range:
    queries_per_kv = spec.num_heads // spec.num_kv_heads
    return range(heads.start // queries_per_kv, ceil_div(heads.stop, queries_per_kv))


def _split(size: int, ratios: Sequence[float], alignments: Sequence[int] = ()) -> list[range]:
    """Splits range(size) in proportion to `ratios`, at multiples of the first alignment that leaves no rank empty."""
    usable = [alignment for alignment in alignments if ceil_div(size, alignment) >= len(ratios)]
    unit = usable[0] if usable else 1
    counts = _apportion(ceil_div(size, unit), ratios)
    borders = [min(num_units * unit, size) for num_units in accumulate(counts, initial=0)]
    return [range(start, stop) for start, stop in pairwise(borders)]


def _apportion(num_units: int, ratios: Sequence[float]) -> list[int]:
    """Deals out whole units, so that the highest load (a rank's count over its ratio) is as low as it can be.

    Each rank gets at least one, if there are enough.
    """
    min_count = 1 if num_units >= len(ratios) else 0
    spare_units = num_units - len(ratios)
    total = sum(ratios)
    counts = [max(min_count, int(spare_units * ratio / total)) for ratio in ratios]

    def load_with_one_more(rank: int) -> tuple[float, int]:
        return (counts[rank] + 1) / ratios[rank], rank

    # Each unit that rounding down has left goes to the rank whose load is then the lowest.
    heap = sorted(load_with_one_more(rank) for rank in range(len(ratios)))
    for _ in range(num_units - sum(counts)):
        _, rank = heap[0]
        counts[rank] += 1
        heapq.heapreplace(heap, load_with_one_more(rank))
    return counts


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
