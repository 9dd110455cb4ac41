"""One rank's parts, each on a tier, and the bytes that this comes to."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations

from snugfit.config.constants import CUBLAS_WORKSPACES, CUDA_CONTEXT, GPU_SLACK
from snugfit.planner.budgets import CPU, DISK, Budget
from snugfit.planner.costs import Costs, PartName
from snugfit.planner.inventory import VISION_ENCODER
from snugfit.utils.units import ceil_div

_LOOSE_PAGES = 4 * 2**20  # the kernel maps more of a file than was touched


@dataclass
class MemoryUsage:
    weights: int = 0
    vision: int = 0
    cache: int = 0
    scratch: int = 0
    overhead: int = 0  # counted in scratch

    @property
    def total(self) -> int:
        return self.weights + self.vision + self.cache + self.scratch


@dataclass(frozen=True)
class DeviceMap:
    """A part on disk is computed on the CPU, and a block's cache lies where it is computed."""

    costs: Costs
    budget: Budget
    devices: dict[PartName, str]

    @cached_property
    def usage(self) -> dict[str, MemoryUsage]:
        uses = {name: self._gpu_use(name) for name in self.budget.gpus} | {CPU: self._host_use(), DISK: MemoryUsage()}
        for part in self._on(DISK):
            size = self.costs.size(part, False)
            _add(uses[DISK], part, size.movable + size.derived)
        return {name: uses[name] for name in self.budget.devices}

    @property
    def fits(self) -> bool:
        return all(use.total <= self.budget.devices[name] for name, use in self.usage.items())

    @property
    def offloaded(self) -> bool:
        lower = (CPU, DISK) if self.budget.gpus else (DISK,)
        return any(part != VISION_ENCODER for part in self._on(*lower))

    @property
    def prefetch_gpu(self) -> str | None:
        """The one that offloaded matrices are brought to, for long steps."""
        return _largest_gpu(self.budget) if _fetching(self.costs, self.budget, self._on(CPU, DISK)) else None

    def _on(self, *tiers: str) -> list[PartName]:
        return [part for part, tier in self.devices.items() if tier in tiers]

    def _gpu_use(self, name: str) -> MemoryUsage:
        costs, parts, use = self.costs, self._on(name), MemoryUsage()
        if parts or name == self.prefetch_gpu:
            use = MemoryUsage(scratch=_working(costs), overhead=CUDA_CONTEXT)
            use.scratch += _fetching(costs, self.budget, self._on(CPU, DISK)) * (name == self.prefetch_gpu)
        for part in parts:
            _add_to_gpu(use, costs, part)
        return use

    def _host_use(self) -> MemoryUsage:
        costs, use = self.costs, MemoryUsage(overhead=self.costs.overhead(bool(self.budget.gpus)))
        use.overhead = max(use.overhead, costs.overhead_from(self.budget.resident))
        here = {part: costs.size(part, False) for part in self._on(CPU, DISK)}
        for part, size in here.items():
            in_memory = self.devices[part] == CPU
            _add(use, part, size.pinned + size.movable * in_memory)
            use.cache += costs.cache(part, False)
            use.scratch += size.derived * in_memory
        # A fused block reads all its matrices in one call.
        fused = costs.is_fused(False)
        mapped = (
            s.movable if fused and isinstance(p, int) else s.largest for p, s in here.items() if self.devices[p] == DISK
        )
        use.scratch += max((size + _LOOSE_PAGES for size in mapped), default=0)

        step = costs.step(False) * bool(here)
        working = step + max((costs.beyond_step(part, False) for part in here if part != VISION_ENCODER), default=0)
        seeing = max(
            costs.image_decoding() + step * fused,
            step + costs.beyond_step(VISION_ENCODER, False) if VISION_ENCODER in here else 0,
        )
        loading = max(costs.size(part, part not in here).loading for part in self.devices)
        loading -= use.cache + costs.tokenizer  # they come later
        use.scratch += use.overhead + max(working, loading)
        use.vision += max(0, seeing - max(working, loading)) + costs.features(False) * (VISION_ENCODER in here)
        return use


def assign_devices(costs: Costs, budget: Budget, may_offload: bool) -> DeviceMap:
    """With as little offloaded as can be. Where nothing fits, the result shows by how much."""
    parts = costs.parts
    down, on_gpus = len(parts), {}
    if budget.gpus:
        choices = range(
            least := _forced_down(costs, len(budget.gpus)), len(parts) + 1 if may_offload and budget.cpu else least + 1
        )
        down = _first(choices, lambda count: _Gpus(costs, budget, count).packed(1.0) is not None)
        on_gpus = _Gpus(costs, budget, down).balanced()

    def with_on_disk(count: int) -> DeviceMap:
        return DeviceMap(
            costs, budget, dict.fromkeys(parts[:count], DISK) | dict.fromkeys(parts[count:down], CPU) | on_gpus
        )

    def host_holds(count: int) -> bool:
        return with_on_disk(count).usage[CPU].total <= budget.cpu

    return with_on_disk(_first(range(down + 1), host_holds) if budget.disk and may_offload else 0)


class _Gpus:
    """Blocks fill the GPUs in order. The few other parts may go to any, and every way of that is tried."""

    def __init__(self, costs: Costs, budget: Budget, down: int) -> None:
        self.budgets, parts = budget.gpus, costs.parts[down:]
        self.blocks = [part for part in parts if isinstance(part, int)]
        self.ends = list(accumulate((_on_gpu(costs, block) for block in self.blocks), initial=0))
        self.others = {part: _on_gpu(costs, part) for part in parts if isinstance(part, str)}
        self.fixed = dict.fromkeys(self.budgets, _working(costs))
        if fetching := _fetching(costs, budget, costs.parts[:down]):
            self.fixed[_largest_gpu(budget)] += fetching

    def balanced(self) -> dict[PartName, str]:
        """On one GPU if it holds everything, and else with each filled to the same share."""
        need = self.ends[-1] + sum(self.others.values())
        for name, size in self.budgets.items():
            if self.fixed[name] + need <= size:
                return dict.fromkeys([*self.blocks, *self.others], name)
        low, high = 0.0, 1.0
        while (best := self.packed(high)) is None:
            low, high = high, 2 * high
        for _ in range(10):
            if (tiers := self.packed(middle := (low + high) / 2)) is None:
                low = middle
            else:
                high, best = middle, tiers
        return best

    def packed(self, share: float) -> dict[PartName, str] | None:
        # For each set of the other parts: the most blocks that the GPUs so far hold beside it, and how.
        reached: dict[frozenset[str], tuple[int, list[tuple[str, tuple[str, ...], int]]]] = {frozenset(): (0, [])}
        for name, size in self.budgets.items():
            for placed, (start, steps) in list(reached.items()):
                left = [part for part in self.others if part not in placed]
                for own in (some for count in range(len(left) + 1) for some in combinations(left, count)):
                    if (room := size * share - self.fixed[name] - sum(self.others[part] for part in own)) >= 0:
                        stop = bisect_right(self.ends, self.ends[start] + room) - 1
                        if stop > reached.get(key := placed.union(own), (-1,))[0]:
                            reached[key] = stop, [*steps, (name, own, stop)]
        stop, steps = reached.get(frozenset(self.others), (-1, []))
        if stop < len(self.blocks):
            return None
        tiers: dict[PartName, str] = {}
        for name, own, stop in reversed(steps):
            tiers |= dict.fromkeys([*own, *self.blocks[:stop]], name)
        return tiers


def _first(choices: Sequence[int], is_enough: Callable[[int], bool]) -> int:
    """Or else the last. The first two are tried apart, since offloading at all has a cost of its own."""
    early = next(filter(is_enough, choices[:2]), None) if len(choices) > 1 else choices[0]
    return choices[min(bisect_left(choices, True, 2, key=is_enough), len(choices) - 1)] if early is None else early


def _forced_down(costs: Costs, gpus: int) -> int:
    """The parts that --gpu-layers and --cpu-offload-gb send to the host, whatever would fit."""
    config, layers = costs.config, costs.inventory.spec.num_layers
    most = layers if config.device.max_gpu_blocks is None else config.device.max_gpu_blocks
    by_count = ceil_div(max(0, layers - most) * len(costs.blocks), layers)
    sizes = list(accumulate((costs.size(block, True).movable for block in costs.blocks), initial=0))
    blocks = min(len(costs.blocks), max(by_count, bisect_left(sizes, config.device.cpu_offload_gb * gpus * 2**30)))
    return blocks and costs.parts.index(costs.blocks[blocks - 1]) + 1


def _working(costs: Costs) -> int:
    joining = 2 * costs.size(costs.blocks[-1], True).largest  # gate and up are held twice as their block is fused
    return CUDA_CONTEXT + CUBLAS_WORKSPACES + int(GPU_SLACK * max(costs.step(True), joining))


def _fetching(costs: Costs, budget: Budget, offloaded: list[PartName]) -> int:
    """One matrix in use and the next on its way. Nothing is fetched if no GPU has room for that."""
    size = 2 * max((costs.size(part, False).largest for part in offloaded if isinstance(part, int)), default=0)
    return size if size + _working(costs) <= max(budget.gpus.values(), default=0) else 0


def _largest_gpu(budget: Budget) -> str:
    return max(budget.gpus, key=budget.gpus.__getitem__)


def _on_gpu(costs: Costs, part: PartName) -> int:
    _add_to_gpu(use := MemoryUsage(), costs, part)
    return use.total


def _add_to_gpu(use: MemoryUsage, costs: Costs, part: PartName) -> None:
    size, scratch = costs.size(part, True), int(GPU_SLACK * costs.beyond_step(part, True))
    _add(use, part, size.movable + size.pinned)
    use.cache += costs.cache(part, True)
    if part == VISION_ENCODER:
        use.vision += scratch + costs.features(True)
    else:
        use.scratch += scratch


def _add(use: MemoryUsage, part: PartName, size: int) -> None:
    if part == VISION_ENCODER:
        use.vision += size
    else:
        use.weights += size
