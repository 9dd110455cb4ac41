"""The bytes that one rank's share of a part takes once it is loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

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
from snugfit.config.scheme import Scheme
from snugfit.planner.inventory import EMBEDDING, HEAD, Inventory, ParameterInfo, Part
from snugfit.planner.sharding import ShardPlan
from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class ComputeMode:
    """How a device computes."""

    on_gpu: bool
    is_native: bool
    itemsize: int  # bytes of an activation


@dataclass(frozen=True)
class PartSize:
    movable: int = 0  # matrices, which may lie on disk
    pinned: int = 0  # norms, routers and the like, which lie where the part is computed
    derived: int = 0  # a rounded copy of a matrix that is counted elsewhere
    active: int = 0  # read for each token
    largest: int = 0  # of its matrices
    loading: int = 0  # held for a moment while one is read
    dequantizing: int = 0  # held while one is used


@lru_cache(maxsize=4096)
def part_size(inventory: Inventory, part: Part, share: ShardPlan, mode: ComputeMode) -> PartSize:
    shape, sizes = inventory.spec, Counter[PartSize]()
    for item, count in part.items.items():
        if not item.is_linear:
            sizes[PartSize(pinned=prod(item.shape) * mode.itemsize)] += count
            continue
        rows, columns = item.shape
        if part is not inventory.vision_encoder:
            rows, columns = share.shard(shape, item.name.removesuffix(".weight"), rows, columns).shape
        size = _matrix(item, rows, columns, mode)
        if item.name.endswith("kv_b_proj.weight"):  # it is folded into attention, in float
            size = PartSize(
                pinned=rows * columns * mode.itemsize, loading=size.loading + 2 * FLOAT32_BYTES * rows * columns
            )
        elif ".experts." in item.name:
            size = replace(size, active=size.active * shape.num_experts_per_token // shape.num_experts)
            count = ceil_div(count * len(share.experts), shape.num_experts)
        sizes[size] += count
    summed = {key: sum(getattr(size, key) * n for size, n in sizes.items()) for key in ("movable", "pinned", "active")}
    most = {key: max(getattr(size, key) for size in sizes) for key in ("largest", "loading", "dequantizing")}
    return PartSize(**summed, **most)


@lru_cache(maxsize=1024)
def embedding_size(inventory: Inventory, share: ShardPlan, mode: ComputeMode) -> PartSize:
    item = inventory.embedding
    size = _matrix(item, *share.shard(inventory.spec, EMBEDDING, *item.shape).shape, replace(mode, is_native=False))
    if item.scheme:
        return replace(size, active=0, dequantizing=0)
    return PartSize(size.movable, loading=size.loading * mode.on_gpu)


@lru_cache(maxsize=1024)
def head_size(inventory: Inventory, share: ShardPlan, mode: ComputeMode) -> PartSize:
    """With the embedding, if they are one."""
    item = inventory.head or inventory.embedding
    rows, columns = share.shard(inventory.spec, HEAD, *item.shape).shape
    is_rounded = mode.is_native and bool(inventory.schemes) and not item.scheme
    used = replace(item, scheme=scheme_on_loading(8, columns)) if is_rounded else item
    size = replace(_matrix(used, rows, columns, mode), pinned=columns * mode.itemsize)
    if not (item.scheme or mode.on_gpu):
        rows = min(rows, max(PANEL_ROWS, HEAD_CHUNK_ELEMENTS // columns))
        piece = _matrix(replace(used, shape=(rows, columns)), rows, columns, mode)
        size = replace(size, largest=piece.largest, loading=piece.loading)
    if inventory.head:
        return size
    embedding = embedding_size(inventory, share, mode)
    is_copy = mode.is_native and used.scheme is not None and has_native_kernel(used.scheme)
    return replace(size, movable=embedding.movable, derived=size.movable * is_copy)


def _matrix(item: ParameterInfo, rows: int, columns: int, mode: ComputeMode) -> PartSize:
    held, chunk = _held(item, rows, columns, mode), min(rows * columns, chunk_elements(mode.on_gpu))
    stored = DTYPE_BITS[item.dtype] // 8
    if not item.scheme:
        loading = stored * rows * columns + held * (held < stored * rows * columns)
        dequantizing = chunk * mode.itemsize * (stored < mode.itemsize)
    else:  # some layouts are unpacked and packed again, and floats are rounded a chunk at a time
        loading = 3 * prod(item.shape) + 2 * held + 4 * FLOAT32_BYTES * min(rows * columns, chunk_elements(False))
        dequantizing = 0 if mode.is_native and has_native_kernel(item.scheme) else 3 * FLOAT32_BYTES * chunk
    return PartSize(movable=held, active=held, largest=held, loading=loading, dequantizing=dequantizing)


def _held(item: ParameterInfo, rows: int, columns: int, mode: ComputeMode) -> int:
    if not (scheme := item.scheme) or scheme.kind == "float":
        return rows * columns * min(DTYPE_BITS[item.dtype] // 8, mode.itemsize)
    if item.mean_bits:
        return int(rows * columns * item.mean_bits / 8) + 2 * FLOAT32_BYTES * rows
    # A cut through shuffled groups leaves a rank some columns of each.
    groups = scheme.groups(item.shape[1] if scheme.shuffled else columns)
    if scheme.group_size and columns % scheme.group_size and columns < item.shape[1]:
        groups = max(groups, ceil_div(columns, min(ACTIVATION_GROUP_SIZE, scheme.group_size)))
    if mode.is_native and has_native_kernel(scheme):
        return _in_panels(scheme, rows, columns, groups)
    beside = DTYPE_BITS[scheme.scale_dtype] // 8 + (not scheme.symmetric)
    return rows * (4 * ceil_div(columns * scheme.bits, 32) + groups * beside) + 4 * columns * scheme.shuffled


def _in_panels(scheme: Scheme, rows: int, columns: int, groups: int) -> int:
    if scheme.kind == "fp8":
        groups = ceil_div(columns, FP8_GROUP_SIZE)
    width = ceil_div(columns, ACTIVATION_GROUP_SIZE) * ACTIVATION_GROUP_SIZE
    if scheme.shuffled:  # each group is padded to the longest, and a cut leaves them unequal
        longest = min(scheme.group_size or columns, int(columns / groups + 4 * (columns / groups) ** 0.5))
        width = groups * ceil_div(longest, ACTIVATION_GROUP_SIZE) * ACTIVATION_GROUP_SIZE
    row = width * scheme.bits // 8 + 2 * groups * (1 if scheme.symmetric else 2)
    return (rows + -rows % PANEL_ROWS) * row + 2 * FLOAT32_BYTES * rows + 4 * width * scheme.shuffled
