"""Chooses a device for each of a rank's parts: the GPUs if they hold it, then CPU memory, then disk."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations
from typing import NamedTuple

from snugfit.planner.budgets import CPU, DISK, Budget
from snugfit.planner.costs import Costs, PartName
from snugfit.planner.device_map import DeviceMap, MemoryUsage, gpu_base_scratch, prefetch_buffers, streaming_buffers
from snugfit.planner.experts import OffloadedExperts, forced_experts, spread_evenly
from snugfit.planner.inventory import EMBEDDING
from snugfit.utils.units import ceil_div

_BISECTION_STEPS = 10


def assign_devices(costs: Costs, budget: Budget, may_offload: bool) -> DeviceMap:
    """Places a rank's parts with as few of them offloaded as possible.

    `costs.parts` is split in three runs: the first lies on disk, the second in CPU memory and the third on the GPUs.
    A block on a GPU may leave routed experts on the host, where they follow the parts to disk.
    If no split fits, the result is over its budget, and so shows how much is missing.
    """
    parts = costs.parts
    num_on_host = len(parts)  # in CPU memory or on disk
    on_gpus: dict[PartName, str] = {}
    expert_counts: dict[int, int] = {}
    if budget.gpus:
        num_on_host = _num_on_host(costs, budget, may_offload)
        packer = _GpuPacker(costs, budget, num_on_host)
        expert_counts = _experts_to_offload(packer, may_offload and bool(budget.cpu))
        packer.offload_experts(expert_counts)
        on_gpus = packer.balance()

    def device_map(num_on_disk: int) -> DeviceMap:
        devices = {}
        for position, part in enumerate(parts[:num_on_host]):
            devices[part] = DISK if position < num_on_disk else CPU
        experts = {}
        for position, (index, count) in enumerate(sorted(expert_counts.items()), start=num_on_host):
            experts[index] = OffloadedExperts(count, DISK if position < num_on_disk else CPU)
        return DeviceMap(costs, budget, devices | on_gpus, experts)

    def cpu_fits(num_on_disk: int) -> bool:
        return device_map(num_on_disk).usage[CPU].total <= budget.cpu

    if not (budget.disk and may_offload):
        return device_map(num_on_disk=0)
    return device_map(_min_to_offload(range(num_on_host + len(expert_counts) + 1), cpu_fits))


def _num_on_host(costs: Costs, budget: Budget, may_offload: bool) -> int:
    """How many of the first parts must leave the GPUs. Experts leave after the embedding, and before any block."""
    forced = _num_forced_to_host(costs, num_gpus=len(budget.gpus))
    if not (may_offload and budget.cpu):
        return forced

    def gpus_fit(num_on_host: int) -> bool:
        packer = _GpuPacker(costs, budget, num_on_host)
        if EMBEDDING not in packer.other_sizes:
            packer.offload_experts(packer.experts_by_block)
        return packer.pack(fill=1.0) is not None

    return _min_to_offload(range(forced, len(costs.parts) + 1), gpus_fit)


def _experts_to_offload(packer: "_GpuPacker", may_offload: bool) -> dict[int, int]:
    """How many experts leave each block: those that flags send away, and as few others as make the rest fit."""
    forced = forced_experts(packer.costs, packer.blocks)
    others = {index: count for index, count in packer.experts_by_block.items() if index not in forced}
    if not (may_offload and others):
        return forced

    def gpus_fit(num_offloaded: int) -> bool:
        packer.offload_experts(forced | spread_evenly(num_offloaded, others))
        return packer.pack(fill=1.0) is not None

    num_offloaded = _min_to_offload(range(sum(others.values()) + 1), gpus_fit)
    return forced | spread_evenly(num_offloaded, others)


def _num_forced_to_host(costs: Costs, num_gpus: int) -> int:
    """How many of the first parts --gpu-layers and --cpu-offload-gb send to the host, whatever would fit."""
    config = costs.config.device
    num_layers = costs.inventory.spec.num_layers
    max_gpu_blocks = num_layers if config.max_gpu_blocks is None else config.max_gpu_blocks
    # Each pipeline stage offloads in proportion to its blocks.
    by_count = ceil_div(max(0, num_layers - max_gpu_blocks) * len(costs.blocks), num_layers)

    block_sizes = [costs.size(block, on_gpu=True).movable for block in costs.blocks]
    cumulative_sizes = list(accumulate(block_sizes, initial=0))
    by_size = bisect_left(cumulative_sizes, config.cpu_offload_gb * num_gpus * 2**30)

    num_blocks = min(len(costs.blocks), max(by_count, by_size))
    if num_blocks == 0:
        return 0
    last_offloaded = costs.blocks[num_blocks - 1]
    return costs.parts.index(last_offloaded) + 1


def _min_to_offload(counts: Sequence[int], fits: Callable[[int], bool]) -> int:
    """The smallest of the ascending `counts` that fits, or the largest if none does.

    Offloading at all needs buffers, so the first counts may fit where later ones do not. The first two are therefore
    tried directly, and only the others by bisection.
    """
    if len(counts) == 1:
        return counts[0]
    for count in counts[:2]:
        if fits(count):
            return count
    index = bisect_left(counts, True, lo=2, key=fits)
    return counts[min(index, len(counts) - 1)]


class _GpuContents(NamedTuple):
    gpu: str
    other_parts: tuple[str, ...]
    block_stop: int  # it holds the blocks before this one that no earlier GPU holds


class _Packing(NamedTuple):
    num_blocks: int  # that the GPUs hold together
    gpus: list[_GpuContents]


class _GpuPacker:
    """Spreads the parts that are not offloaded over a rank's GPUs.

    Blocks fill the GPUs in order. The other parts (the embedding, the vision encoder and the head) may go to any.
    """

    def __init__(self, costs: Costs, budget: Budget, num_on_host: int) -> None:
        parts = costs.parts[num_on_host:]
        self.costs = costs
        self.budgets = budget.gpus
        self.blocks = [part for part in parts if isinstance(part, int)]
        self.block_sizes = {block: _size_on_gpu(costs, block) for block in self.blocks}
        self.experts_by_block = {block: len(costs.experts(block)) for block in self.blocks if costs.experts(block)}
        self.other_sizes = {part: _size_on_gpu(costs, part) for part in parts if isinstance(part, str)}
        self.scratch = dict.fromkeys(self.budgets, gpu_base_scratch(costs))
        self.scratch[budget.largest_gpu] += prefetch_buffers(costs, budget, offloaded=costs.parts[:num_on_host])
        # Any GPU may get blocks that read shared KV without its source, unless one holds all the blocks.
        self.shared_kv = costs.shared_kv_bytes(on_gpu=True)
        self.has_all_blocks = len(self.blocks) == costs.inventory.spec.num_layers
        self.offload_experts(forced_experts(costs, self.blocks))

    def offload_experts(self, counts: Mapping[int, int]) -> None:
        """From now on, each block is packed without this many of its experts."""
        sizes = []
        for block, size in self.block_sizes.items():
            sizes.append(size - self.costs.freed_on_gpu(block, counts.get(block, 0)))
        self.cumulative_sizes = list(accumulate(sizes, initial=0))
        buffers = streaming_buffers(self.costs, counts)
        self.reserved = {gpu: scratch + buffers for gpu, scratch in self.scratch.items()}

    def balance(self) -> dict[PartName, str]:
        """Takes one GPU if it holds everything, and otherwise fills each to about the same fraction of its budget.

        That fraction is the lowest at which `pack` succeeds. It is above 1 if the parts do not fit.
        """
        on_one_gpu = self._pack_on_one(fill=1.0)
        if on_one_gpu is not None:
            return on_one_gpu

        low = 0.0
        high = 1.0
        best = self.pack(high)
        while best is None:
            low = high
            high *= 2
            best = self.pack(high)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            devices = self.pack(middle)
            if devices is None:
                low = middle
            else:
                high = middle
                best = devices
        return best

    def pack(self, fill: float) -> dict[PartName, str] | None:
        """The GPU of each part, such that none uses more than `fill` times its budget, or None if that cannot be.

        This is dynamic programming over the GPUs. For each set of the other parts, it keeps the packing in which the
        GPUs so far hold that set and the most blocks.
        """
        best: dict[frozenset[str], _Packing] = {frozenset(): _Packing(num_blocks=0, gpus=[])}
        for gpu, budget in self.budgets.items():
            capacity = budget * fill - self.reserved[gpu] - self.shared_kv
            for placed, packing in list(best.items()):
                unplaced = [part for part in self.other_sizes if part not in placed]
                for other_parts in _subsets(unplaced):
                    free = capacity - sum(self.other_sizes[part] for part in other_parts)
                    if free < 0:
                        continue
                    block_stop = self._block_stop(packing.num_blocks, free)
                    now_placed = placed.union(other_parts)
                    if now_placed not in best or block_stop > best[now_placed].num_blocks:
                        contents = _GpuContents(gpu, other_parts, block_stop)
                        best[now_placed] = _Packing(block_stop, [*packing.gpus, contents])

        complete = best.get(frozenset(self.other_sizes))
        if complete is None or complete.num_blocks < len(self.blocks):
            return self._pack_on_one(fill)
        devices: dict[PartName, str] = {}
        for gpu, other_parts, block_stop in reversed(complete.gpus):  # earlier GPUs overwrite the blocks they hold
            devices |= dict.fromkeys([*other_parts, *self.blocks[:block_stop]], gpu)
        return devices

    def _pack_on_one(self, fill: float) -> dict[PartName, str] | None:
        total = self.cumulative_sizes[-1] + sum(self.other_sizes.values())
        if not self.has_all_blocks:
            total += self.shared_kv
        for gpu, budget in self.budgets.items():
            if self.reserved[gpu] + total <= budget * fill:
                return dict.fromkeys([*self.blocks, *self.other_sizes], gpu)
        return None

    def _block_stop(self, start: int, free: float) -> int:
        """Where the longest run of blocks ends that begins at `start` and takes at most `free` bytes."""
        return bisect_right(self.cumulative_sizes, self.cumulative_sizes[start] + free) - 1


def _subsets(parts: list[str]) -> Iterator[tuple[str, ...]]:
    for size in range(len(parts) + 1):
        yield from combinations(parts, size)


def _size_on_gpu(costs: Costs, part: PartName) -> int:
    usage = MemoryUsage()
    usage.add_gpu_part(costs, part)
    return usage.total
