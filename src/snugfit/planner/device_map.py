"""The device of each of a rank's parts, and the memory that each device then uses."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from snugfit.architectures.spec import AttentionSpec
from snugfit.config.constants import CUBLAS_WORKSPACES, CUDA_CONTEXT, GPU_SLACK, MIB
from snugfit.planner.budgets import CPU, DISK, Budget
from snugfit.planner.costs import Costs, KVCacheSize, PartName
from snugfit.planner.experts import OffloadedExperts
from snugfit.planner.inventory import EMBEDDING, VISION_ENCODER
from snugfit.planner.overhead import dry_pass_peak, process_overhead
from snugfit.planner.scratch import (
    extra_scratch,
    host_experts_scratch,
    host_lookup_scratch,
    image_features,
    image_preprocessing,
    step_scratch,
)
from snugfit.planner.sizes import PartSize

_READ_AHEAD = 4 * MIB  # the operating system maps more of a file than was touched


@dataclass
class MemoryUsage:
    """The bytes in use on one device."""

    weights: int = 0
    vision: int = 0
    cache: int = 0
    scratch: int = 0
    overhead: int = 0  # already counted in scratch

    @property
    def total(self) -> int:
        return self.weights + self.vision + self.cache + self.scratch

    def add_weights(self, part: PartName, size: int) -> None:
        if part == VISION_ENCODER:
            self.vision += size
        else:
            self.weights += size

    def add_gpu_part(self, costs: Costs, part: PartName) -> None:
        """Counts all that a part brings to a GPU: its weights, its KV cache and its extra scratch."""
        size = costs.size(part, on_gpu=True)
        self.add_weights(part, size.movable + size.pinned)
        self.cache += costs.kv_cache(part, on_gpu=True)
        scratch = int(GPU_SLACK * extra_scratch(costs, part, on_gpu=True))
        if part == VISION_ENCODER:
            self.vision += scratch + image_features(costs, on_gpu=True)
        else:
            self.scratch += scratch


@dataclass(frozen=True)
class DeviceMap:
    """A part on disk is computed on the CPU, and a block's KV cache lies where the block is computed."""

    costs: Costs
    budget: Budget
    devices: dict[PartName, str]
    offloaded_experts: dict[int, OffloadedExperts] = field(default_factory=dict)  # by block, of those on GPUs

    def with_cache_size(self, cache_size: KVCacheSize) -> "DeviceMap":
        return replace(self, costs=replace(self.costs, cache_size=cache_size))

    @cached_property
    def usage(self) -> dict[str, MemoryUsage]:
        """The usage of each device that has a budget."""
        usage = {name: self._gpu_usage(name) for name in self.budget.gpus}
        usage[CPU] = self._host_usage()
        usage[DISK] = self._disk_usage()
        return {name: usage[name] for name in self.budget.devices}

    @property
    def fits(self) -> bool:
        return all(usage.total <= self.budget.devices[name] for name, usage in self.usage.items())

    @property
    def offloaded(self) -> bool:
        """Whether a part of the language model lies below the fastest device that has a budget."""
        slower_devices = (CPU, DISK) if self.budget.gpus else (DISK,)
        return bool(self.offloaded_experts) or any(part != VISION_ENCODER for part in self._parts_on(*slower_devices))

    @property
    def uses_disk(self) -> bool:
        return bool(self._parts_on(DISK) or self._offloaded_sizes(DISK))

    @property
    def host_blocks(self) -> list[int]:
        """The blocks that the CPU computes whole, with their KV cache."""
        return [part for part in self._parts_on(CPU, DISK) if isinstance(part, int)]

    def experts_on(self, device: str) -> dict[int, int]:
        """How many of each block's routed experts lie on a device."""
        counts = {}
        for index in self.costs.blocks:
            count = 0
            if self.devices[index] == device:
                count = len(self.costs.experts(index)) - self._num_offloaded(index)
            elif index in self.offloaded_experts and self.offloaded_experts[index].device == device:
                count = self._num_offloaded(index)
            if count:
                counts[index] = count
        return counts

    def _num_offloaded(self, part: PartName) -> int:
        if isinstance(part, int) and part in self.offloaded_experts:
            return self.offloaded_experts[part].num_experts
        return 0

    def _offloaded_sizes(self, *devices: str) -> list[PartSize]:
        """The size of each block's offloaded experts, of those that lie on these devices."""
        sizes = []
        for index, (num_experts, device) in self.offloaded_experts.items():
            if device in devices:
                sizes.append(self.costs.experts_size(index, num_experts, on_gpu=False))
        return sizes

    @property
    def prefetch_gpu(self) -> str | None:
        """The GPU that offloaded matrices are copied to for steps of many tokens, if any is."""
        return self.budget.largest_gpu if self._prefetch_buffers() else None

    def kv_owner(self, index: int, attention: AttentionSpec) -> int:
        """The block whose pages an attention reads. Shared KV has pages again on each device that its source is not."""
        if attention.kv_source is None:
            return index
        for other in self.costs.blocks:
            attentions = self.costs.inventory.spec.blocks[other].attentions
            shares = other == attention.kv_source or any(found.kv_source == attention.kv_source for found in attentions)
            if shares and self.devices[other] == self.devices[index]:
                return other
        return index

    def _copied_kv(self, parts: list[PartName], on_gpu: bool) -> int:
        """The pages of shared KV that these parts hold, since its source lies elsewhere."""
        total = 0
        for index in parts:
            if not isinstance(index, int):
                continue
            block = self.costs.inventory.spec.blocks[index]
            for attention in block.attentions:
                if attention.kv_source is not None and self.kv_owner(index, attention) == index:
                    total += self.costs.page_bytes(block, attention, on_gpu)
        return total

    def _parts_on(self, *devices: str) -> list[PartName]:
        return [part for part, device in self.devices.items() if device in devices]

    def _prefetch_buffers(self) -> int:
        return prefetch_buffers(self.costs, self.budget, offloaded=self._parts_on(CPU, DISK))

    def _gpu_usage(self, name: str) -> MemoryUsage:
        parts = self._parts_on(name)
        is_prefetch_gpu = name == self.prefetch_gpu
        if not parts and not is_prefetch_gpu:
            return MemoryUsage()
        usage = MemoryUsage(scratch=gpu_base_scratch(self.costs), overhead=CUDA_CONTEXT)
        if is_prefetch_gpu:
            usage.scratch += self._prefetch_buffers()
        for part in parts:
            usage.add_gpu_part(self.costs, part)
            usage.weights -= self.costs.freed_on_gpu(part, self._num_offloaded(part))
        usage.scratch += streaming_buffers(self.costs, [index for index in self.offloaded_experts if index in parts])
        usage.cache += self._copied_kv(parts, on_gpu=True)
        return usage

    def _disk_usage(self) -> MemoryUsage:
        usage = MemoryUsage(weights=sum(size.movable for size in self._offloaded_sizes(DISK)))
        for part in self._parts_on(DISK):
            size = self.costs.size(part, on_gpu=False)
            usage.add_weights(part, size.movable + size.derived)
        return usage

    def _host_usage(self) -> MemoryUsage:
        costs = self.costs
        parts = self._parts_on(CPU, DISK)
        usage = MemoryUsage(cache=self._copied_kv(parts, on_gpu=False), overhead=process_overhead(costs, self.budget))
        for part in parts:
            size = costs.size(part, on_gpu=False)
            usage.add_weights(part, size.pinned)
            usage.cache += costs.kv_cache(part, on_gpu=False)
            if self.devices[part] == CPU:
                usage.add_weights(part, size.movable)
                usage.scratch += size.derived
        usage.weights += sum(size.movable for size in self._offloaded_sizes(CPU))

        # The dry pass, loading, running text and taking in an image never happen at once, so the highest peak counts.
        loading = self._host_loading_peak() - usage.cache - costs.tokenizer_memory  # those two are allocated later
        tracing = dry_pass_peak(costs.inventory) - usage.total - costs.tokenizer_memory
        text_peak = max(self._host_text_peak(parts) + self._host_experts_peak(), loading, tracing)
        usage.scratch += usage.overhead + self._mapped_from_disk() + text_peak
        usage.vision += max(0, self._host_image_peak(parts) - text_peak)
        if VISION_ENCODER in parts:
            usage.vision += image_features(costs, on_gpu=False)
        return usage

    def _host_loading_peak(self) -> int:
        """Every part passes through host memory as it loads, also one that goes to a GPU."""
        sizes = [self.costs.size(part, on_gpu=device not in (CPU, DISK)) for part, device in self.devices.items()]
        return max(size.loading for size in sizes + self._offloaded_sizes(CPU, DISK))

    def _host_experts_peak(self) -> int:
        sizes = self._offloaded_sizes(CPU, DISK)
        if not sizes:
            return 0
        return host_experts_scratch(self.costs) + max(size.dequantizing for size in sizes)

    def _host_text_peak(self, parts: list[PartName]) -> int:
        if not parts:
            return 0
        if parts == [EMBEDDING]:  # the CPU only looks rows up
            return host_lookup_scratch(self.costs)
        extras = [extra_scratch(self.costs, part, on_gpu=False) for part in parts if part != VISION_ENCODER]
        return step_scratch(self.costs, on_gpu=False) + max(extras, default=0)

    def _host_image_peak(self, parts: list[PartName]) -> int:
        costs = self.costs
        preprocessing = image_preprocessing(costs)
        if parts and costs.is_all_fused(on_gpu=False):  # native buffers are never freed
            preprocessing += step_scratch(costs, on_gpu=False)
        if VISION_ENCODER not in parts:
            return preprocessing
        encoding = step_scratch(costs, on_gpu=False) + extra_scratch(costs, VISION_ENCODER, on_gpu=False)
        return max(preprocessing, encoding)

    def _mapped_from_disk(self) -> int:
        """The most bytes of the weights on disk that are in memory at one time."""
        # One matrix of an expert is in use, and the next may be on its way to a GPU.
        peak = max((2 * size.largest + _READ_AHEAD for size in self._offloaded_sizes(DISK)), default=0)
        for part in self._parts_on(DISK):
            size = self.costs.size(part, on_gpu=False)
            # A fused block reads all its matrices in one call.
            is_fused = isinstance(part, int) and self.costs.is_fused(self.costs.inventory.blocks[part], on_gpu=False)
            mapped = size.movable if is_fused else size.largest
            peak = max(peak, mapped + _READ_AHEAD)
        return peak


def gpu_base_scratch(costs: Costs) -> int:
    """The scratch that a GPU needs as soon as it is used, whichever parts it holds."""
    step = step_scratch(costs, on_gpu=True)
    fusing = 2 * costs.size(costs.blocks[-1], on_gpu=True).largest  # gate and up are held twice as their block is fused
    return CUDA_CONTEXT + CUBLAS_WORKSPACES + int(GPU_SLACK * max(step, fusing))


def streaming_buffers(costs: Costs, blocks: Iterable[int]) -> int:
    """The GPU memory for one matrix of these blocks' offloaded experts in use, and the next on its way."""
    return 2 * max((costs.experts_size(index, 1, on_gpu=False).largest for index in blocks), default=0)


def prefetch_buffers(costs: Costs, budget: Budget, offloaded: list[PartName]) -> int:
    """The GPU memory for one offloaded matrix in use and the next on its way, or 0 if no GPU has that much."""
    matrices = [costs.size(part, on_gpu=False).largest for part in offloaded if isinstance(part, int)]
    buffers = 2 * max(matrices, default=0)
    if buffers + gpu_base_scratch(costs) > max(budget.gpus.values(), default=0):
        return 0
    return buffers
