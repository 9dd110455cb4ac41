"""The bytes that one rank's shard of a part takes once it is loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.config.constants import (
    ACTIVATION_GROUP_SIZE,
    FLOAT32_BYTES,
    FP8_GROUP_SIZE,
    HEAD_CHUNK_ELEMENTS,
    PANEL_ROWS,
    chunk_elements,
    has_native_kernel,
    scheme_on_loading,
)
from snugfit.config.gguf_types import GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.planner.inventory import EXPERT, TABLE, Inventory, ParameterInfo, Part
from snugfit.planner.sharding import ShardPlan
from snugfit.utils.units import ceil_div

_INT32_BYTES = 4
_PANEL_SCALE_BYTES = 2  # of a group's scale in a panel, and again of its zero point
_SUPER_SCALE_BYTES = 2
# The bits of a group's scale, and of its min, in the panels of each type that has superblocks.
_SUBSCALE_BITS = {"Q4_1": 0, "Q5_1": 0, "Q2_K": 4, "Q3_K": 6, "Q4_K": 6, "Q5_K": 6, "Q6_K": 8, "IQ4_XS": 6}


@dataclass(frozen=True)
class ComputeMode:
    """How a device computes."""

    on_gpu: bool
    is_native: bool  # whether it uses snugfit's CPU kernels
    itemsize: int  # the bytes of one activation


@dataclass(frozen=True)
class PartSize:
    """The bytes of a part's weights, and of the temporaries that they need."""

    movable: int = 0  # matrices, which may lie on disk
    pinned: int = 0  # norms, routers and the like, which lie where the part is computed
    derived: int = 0  # a quantized copy of a matrix that is counted elsewhere
    active: int = 0  # what decoding reads for each token
    largest: int = 0  # the largest matrix
    loading: int = 0  # the peak of temporaries while one matrix is loaded
    dequantizing: int = 0  # the peak of temporaries while one matrix is used


@lru_cache(maxsize=4096)
def part_size(part: Part, shard_plan: ShardPlan, mode: ComputeMode) -> PartSize:
    """Only a block is sharded."""
    block = part.block
    counts = Counter[PartSize]()
    for parameter, count in part.items.items():
        if parameter.role == TABLE:
            counts[_table_size(parameter, parameter.shape[0], mode)] += count
            continue
        if not parameter.is_linear:
            counts[_pinned_size(parameter, mode)] += count
            continue
        layer = parameter.name.removesuffix(".weight")
        rows, columns = shard_plan.shard(block, layer, *parameter.shape).shape if block else parameter.shape
        size = _matrix_size(parameter, rows, columns, mode)
        if block and any(attention.mla and layer == f"{attention.name}.kv_b_proj" for attention in block.attentions):
            float32_copies = 2 * FLOAT32_BYTES * rows * columns  # MLA absorbs it into attention, in float
            size = PartSize(pinned=rows * columns * mode.itemsize, loading=size.loading + float32_copies)
        elif block and block.moe and parameter.role == EXPERT:
            size = replace(size, active=size.active * block.moe.top_k // block.moe.num_experts)
            count = ceil_div(count * len(shard_plan.experts(block.moe.num_experts)), block.moe.num_experts)
        counts[size] += count
    return combined(counts)


@lru_cache(maxsize=4096)
def experts_size(part: Part, shard_plan: ShardPlan, mode: ComputeMode, count: int) -> PartSize:
    """The size of `count` of a rank's routed experts in a block. If they differ, each counts as the largest."""
    assert part.block and part.block.moe
    layers = Counter({layer: copies for layer, copies in part.items.items() if layer.role == EXPERT})
    size = part_size(Part(layers, part.block), shard_plan, mode)
    num_experts = len(shard_plan.experts(part.block.moe.num_experts))
    largest_by_name: dict[str, int] = {}
    for layer in layers:
        held = _held_bytes(layer, layer.shape[0], layer.shape[1], mode)
        largest_by_name[layer.name] = max(held, largest_by_name.get(layer.name, 0))
    one_expert = max(sum(largest_by_name.values()), ceil_div(size.movable, num_experts))
    return replace(size, movable=min(size.movable, count * one_expert), active=size.active * count // num_experts)


def _pinned_size(parameter: ParameterInfo, mode: ComputeMode) -> PartSize:
    numel = prod(parameter.shape)
    stored = numel * DTYPE_BITS[parameter.dtype] // 8
    return PartSize(pinned=stored if parameter.keeps_dtype else numel * mode.itemsize, loading=stored)


def with_outer(size: PartSize, inventory: Inventory, shard_plan: ShardPlan, mode: ComputeMode) -> PartSize:
    """Adds the final norm and all else around the blocks to the part that they lie with."""
    outer = part_size(inventory.outer, shard_plan, mode)
    return replace(
        size,
        pinned=size.pinned + outer.movable + outer.pinned,
        loading=max(size.loading, outer.loading),
        dequantizing=max(size.dequantizing, outer.dequantizing),
    )


@lru_cache(maxsize=1024)
def tables_size(tables: tuple[ParameterInfo, ...], shard_plan: ShardPlan, mode: ComputeMode) -> PartSize:
    return combined(Counter(_table_size(table, len(shard_plan.vocab(table.shape[0])), mode) for table in tables))


def _table_size(table: ParameterInfo, rows: int, mode: ComputeMode) -> PartSize:
    lookup_mode = replace(mode, is_native=False)  # it is only looked up, and so never packed into panels
    size = _matrix_size(table, rows, table.shape[1], lookup_mode)
    if table.scheme:
        return replace(size, active=0, dequantizing=0)
    return PartSize(movable=size.movable, loading=size.loading if mode.on_gpu else 0)


@lru_cache(maxsize=1024)
def head_size(inventory: Inventory, shard_plan: ShardPlan, mode: ComputeMode) -> PartSize:
    """The size of the output layer. It includes the embedding, if that is tied."""
    stored = inventory.head or inventory.embedding
    rows = len(shard_plan.vocab(stored.shape[0]))
    columns = stored.shape[1]
    loaded = stored
    if mode.is_native and inventory.schemes and not stored.scheme:  # a quantized model's float head runs in 8 bits
        loaded = replace(stored, scheme=scheme_on_loading(8, columns))
    size = _matrix_size(loaded, rows, columns, mode)

    if not stored.scheme and not mode.on_gpu:  # the CPU takes a float head a chunk of rows at a time
        chunk_rows = min(rows, max(PANEL_ROWS, HEAD_CHUNK_ELEMENTS // columns))
        chunk = replace(loaded, shape=(chunk_rows, columns))
        chunk_size = _matrix_size(chunk, chunk_rows, columns, mode)
        size = replace(size, largest=chunk_size.largest, loading=chunk_size.loading)
    if inventory.head:
        return size

    # A tied head is the embedding itself, unless the native kernels need a copy in panels.
    has_copy = loaded.scheme is not None and _is_in_panels(loaded.scheme, mode)
    embedding = tables_size((inventory.embedding,), shard_plan, mode)
    return replace(size, movable=embedding.movable, derived=size.movable if has_copy else 0)


def combined(counts: Counter[PartSize]) -> PartSize:
    """Weights add up. Matrices are loaded and used one at a time, so only the largest temporaries count."""
    return PartSize(
        movable=sum(size.movable * count for size, count in counts.items()),
        pinned=sum(size.pinned * count for size, count in counts.items()),
        active=sum(size.active * count for size, count in counts.items()),
        largest=max((size.largest for size in counts), default=0),
        loading=max((size.loading for size in counts), default=0),
        dequantizing=max((size.dequantizing for size in counts), default=0),
    )


def _matrix_size(parameter: ParameterInfo, rows: int, columns: int, mode: ComputeMode) -> PartSize:
    """The size of a shard of `rows` by `columns` of one matrix."""
    numel = rows * columns
    held = _held_bytes(parameter, rows, columns, mode)
    chunk_numel = min(numel, chunk_elements(mode.on_gpu))
    if parameter.scheme:
        # Some layouts are unpacked whole and packed again, and floats are quantized a chunk at a time.
        unpacking = 3 * prod(parameter.shape)
        packing = 2 * held
        quantizing = 4 * FLOAT32_BYTES * min(numel, chunk_elements(on_gpu=False))
        loading = unpacking + packing + quantizing
        dequantizing = 0 if _is_in_panels(parameter.scheme, mode) else 3 * FLOAT32_BYTES * chunk_numel
    else:
        stored_itemsize = DTYPE_BITS[parameter.dtype] // 8
        stored = stored_itemsize * numel
        # A matrix is narrowed as it loads, but widened only a chunk at a time as it is used.
        loading = stored + held if held < stored else stored
        dequantizing = chunk_numel * mode.itemsize if stored_itemsize < mode.itemsize else 0
    return PartSize(movable=held, active=held, largest=held, loading=loading, dequantizing=dequantizing)


def _is_in_panels(scheme: Scheme, mode: ComputeMode) -> bool:
    return mode.is_native and has_native_kernel(scheme)


def _held_bytes(parameter: ParameterInfo, rows: int, columns: int, mode: ComputeMode) -> int:
    """The bytes of a shard of one matrix, in the form in which it stays in memory."""
    scheme = parameter.scheme
    if scheme is None or scheme.kind == "float":
        stored_itemsize = DTYPE_BITS[parameter.dtype] // 8
        return rows * columns * min(stored_itemsize, mode.itemsize)
    if parameter.mean_bits:
        return int(rows * columns * parameter.mean_bits / 8) + _multiplier_and_bias_bytes(rows)
    if isinstance(scheme, GgufScheme) and scheme.superblock_size:
        return _superblock_bytes(scheme, rows, columns, _is_in_panels(scheme, mode))
    num_groups = _num_groups(scheme, columns, total_columns=parameter.shape[1])
    if _is_in_panels(scheme, mode):
        return _panel_bytes(scheme, rows, columns, num_groups)
    return _packed_bytes(scheme, rows, columns, num_groups)


def _num_groups(scheme: Scheme, columns: int, total_columns: int) -> int:
    """The quantization groups in one row of a shard."""
    # With shuffled columns (act-order), a shard has some columns of every group.
    num_groups = scheme.groups(total_columns if scheme.shuffled else columns)
    if scheme.group_size and columns % scheme.group_size and columns < total_columns:
        # A shard that ends inside a group is held in smaller groups.
        smaller_group_size = min(ACTIVATION_GROUP_SIZE, scheme.group_size)
        num_groups = max(num_groups, ceil_div(columns, smaller_group_size))
    return num_groups


def _packed_bytes(scheme: Scheme, rows: int, columns: int, num_groups: int) -> int:
    """The bytes of a matrix that is packed into int32, as the reference path and GPUs hold it."""
    values = _INT32_BYTES * ceil_div(columns * scheme.bits, 32)
    scales = num_groups * (DTYPE_BITS[scheme.scale_dtype] // 8)
    zero_points = 0 if scheme.symmetric else num_groups
    group_index = _INT32_BYTES * columns if scheme.shuffled else 0
    return rows * (values + scales + zero_points) + group_index


def _panel_bytes(scheme: Scheme, rows: int, columns: int, num_groups: int) -> int:
    """The bytes of a matrix in the panels of the native kernels."""
    if scheme.kind == "fp8":
        num_groups = ceil_div(columns, FP8_GROUP_SIZE)
    if scheme.shuffled:
        # Sharding leaves the groups unequal, and each is padded to the longest: at most four standard deviations more.
        mean_group = columns / num_groups
        longest_group = min(scheme.group_size or columns, int(mean_group + 4 * mean_group**0.5))
        padded_columns = num_groups * _round_up(longest_group, ACTIVATION_GROUP_SIZE)
        permutation = _INT32_BYTES * padded_columns
    else:
        padded_columns = _round_up(columns, ACTIVATION_GROUP_SIZE)
        permutation = 0

    values = padded_columns * scheme.bits // 8
    scales = _PANEL_SCALE_BYTES * num_groups
    zero_points = 0 if scheme.symmetric else _PANEL_SCALE_BYTES * num_groups
    panels = _round_up(rows, PANEL_ROWS) * (values + scales + zero_points)
    return panels + _multiplier_and_bias_bytes(rows) + permutation


def _superblock_bytes(scheme: GgufScheme, rows: int, columns: int, is_in_panels: bool) -> int:
    """A group's scale takes a byte, except in panels. Mins take as much as scales."""
    assert scheme.superblock_size
    assert scheme.group_size
    # A shard that ends inside a superblock is held in smaller ones.
    superblock_size = gcd(scheme.superblock_size, columns)
    kinds = 1 if scheme.symmetric else 2
    subscales = kinds * ceil_div(superblock_size, scheme.group_size)
    subscale_bytes = subscales
    if is_in_panels:
        subscale_bytes = _INT32_BYTES * ceil_div(subscales * _SUBSCALE_BITS[scheme.type_name], 32)
    values = _INT32_BYTES * ceil_div(columns * scheme.bits, 32)
    row_bytes = values + columns // superblock_size * (kinds * _SUPER_SCALE_BYTES + subscale_bytes)
    if is_in_panels:
        return _round_up(rows, PANEL_ROWS) * row_bytes + _multiplier_and_bias_bytes(rows)
    return rows * row_bytes


def _multiplier_and_bias_bytes(rows: int) -> int:
    """The native kernels keep two float32 numbers for each row."""
    return 2 * FLOAT32_BYTES * rows


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
