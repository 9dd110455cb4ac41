"""Tensor parallelism: the rows and columns of each layer that one rank holds."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

from snugfit.architectures.spec import COLWISE, COLWISE_GATHER_OUTPUT, ROWWISE, TP_STYLES, AttentionSpec, BlockSpec
from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PANEL_ROWS
from snugfit.config.gguf_types import GgufScheme
from snugfit.planner.inventory import Inventory
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class Shard:
    """One rank's slice of a weight matrix."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)


@dataclass(frozen=True)
class ShardPlan:
    """One rank's slice of each dimension of the model. Shards end at the borders of groups if there are enough."""

    rank: int
    head_ratios: tuple[float, ...]  # of each rank's part of the attention heads
    mlp_ratios: tuple[float, ...]  # of its part of all else: the MLP, the experts and the vocabulary
    group_size: int

    @property
    def tp_size(self) -> int:
        return len(self.head_ratios)

    def all_ranks(self) -> list["ShardPlan"]:
        return [replace(self, rank=rank) for rank in range(self.tp_size)]

    def vocab(self, size: int) -> range:
        return _split(size, self.mlp_ratios, alignments=(PANEL_ROWS,))[self.rank]

    def experts(self, count: int) -> range:
        """A routed expert lies whole on one rank."""
        return _split(count, self.mlp_ratios)[self.rank]

    def heads(self, block: BlockSpec, attention: AttentionSpec) -> range:
        if not has_sharded_heads(block, attention):
            return range(attention.num_heads)
        return _split_heads(attention, self.head_ratios, self.group_size)[self.rank]

    def kv_heads(self, block: BlockSpec, attention: AttentionSpec) -> range:
        heads = self.heads(block, attention)
        queries_per_kv = attention.num_heads // attention.num_kv_heads
        return range(heads.start // queries_per_kv, ceil_div(heads.stop, queries_per_kv))

    def style(self, block: BlockSpec, layer: str, rows: int, columns: int) -> str | None:
        """How a layer is sharded, or None if every rank holds it whole. Its name is relative to its block."""
        style = dict(block.tp_styles).get(layer)
        if self.tp_size == 1 or style is None:
            return None
        sharded_size = rows if style in (COLWISE, COLWISE_GATHER_OUTPUT) else columns
        return style if sharded_size >= self.tp_size else None

    def shard(self, block: BlockSpec, layer: str, rows: int, columns: int) -> Shard:
        style = self.style(block, layer, rows, columns)
        if style is None:
            return Shard(range(rows), range(columns))
        is_by_rows = style in (COLWISE, COLWISE_GATHER_OUTPUT)
        size = rows if is_by_rows else columns
        part = _split(size, self.mlp_ratios, (self.group_size, ACTIVATION_GROUP_SIZE))[self.rank]
        for attention in block.attentions:
            if style not in (COLWISE, ROWWISE) or not layer.startswith(f"{attention.name}."):
                continue
            if is_by_rows and attention.is_kv_projection(rows):
                part = _scaled(self.kv_heads(block, attention), size // attention.num_kv_heads)
            else:
                part = _scaled(self.heads(block, attention), size // attention.num_heads)
        return Shard(part, range(columns)) if is_by_rows else Shard(range(rows), part)


def plan_shards(inventory: Inventory, head_ratios: Sequence[float], mlp_ratios: Sequence[float]) -> list[ShardPlan]:
    """A plan for each tensor-parallel rank."""
    tp_size = len(head_ratios)
    if tp_size > 1:
        _check_can_shard(inventory, tp_size)
    group_sizes = [scheme.group_size or 1 for scheme in inventory.schemes]
    superblock_sizes = [scheme.superblock_size or 1 for scheme in inventory.schemes if isinstance(scheme, GgufScheme)]
    group_size = math.lcm(ACTIVATION_GROUP_SIZE, *group_sizes, *superblock_sizes)
    return ShardPlan(0, tuple(head_ratios), tuple(mlp_ratios), group_size).all_ranks()


def _check_can_shard(inventory: Inventory, tp_size: int) -> None:
    max_tp_size = inventory.spec.vocab_size
    for block in set(inventory.spec.blocks):
        for layer, style in block.tp_styles:
            if style not in TP_STYLES:
                raise InputError(
                    f"--tensor-parallel-size {tp_size}: the model's tp_plan gives {layer} the style {style!r}, "
                    "which snugfit does not know. Use -pp."
                )
        for attention in block.attentions:
            if has_sharded_heads(block, attention):
                max_tp_size = min(max_tp_size, attention.num_heads)
    if tp_size > max_tp_size:
        raise InputError(
            f"--tensor-parallel-size {tp_size}: this model can be sharded over {max_tp_size} ranks at most. "
            "Add -pp for more."
        )


def has_sharded_heads(block: BlockSpec, attention: AttentionSpec) -> bool:
    return any(style == ROWWISE and layer.startswith(f"{attention.name}.") for layer, style in block.tp_styles)


@lru_cache(maxsize=1024)
def _split_heads(attention: AttentionSpec, ratios: tuple[float, ...], group_size: int) -> list[range]:
    """The query heads of each rank."""
    queries_per_kv = attention.num_heads // attention.num_kv_heads
    if attention.num_kv_heads >= len(ratios):
        # The columns of o_proj follow the heads, and should not end inside a quantization group.
        alignments = []
        for columns in (group_size, ACTIVATION_GROUP_SIZE, 1):
            heads_for_whole_groups = columns // math.gcd(columns, attention.value_dim)
            alignments.append(math.lcm(queries_per_kv, heads_for_whole_groups))
        return _split(attention.num_heads, ratios, tuple(alignments))

    # With more ranks than KV heads, several ranks hold copies of one KV head and split its query heads.
    heads = []
    ranks_of_kv_heads = _split(len(ratios), (1,) * attention.num_kv_heads)
    for kv_head, ranks in enumerate(ranks_of_kv_heads):
        for queries in _split(queries_per_kv, ratios[ranks.start : ranks.stop]):
            heads.append(_shifted(queries, kv_head * queries_per_kv))
    return heads


@lru_cache(maxsize=4096)
def _split(size: int, ratios: tuple[float, ...], alignments: tuple[int, ...] = ()) -> list[range]:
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
