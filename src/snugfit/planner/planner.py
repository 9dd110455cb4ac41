"""The search for a placement: the context, the shares of the ranks, and the stages of a pipeline."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from snugfit.config.engine_config import (
    EngineConfig,
)
from snugfit.planner.budgets import Budget
from snugfit.planner.costs import Costs, KVCacheSize
from snugfit.planner.device_map import DeviceMap, assign_devices
from snugfit.planner.inventory import Inventory, inventory_of
from snugfit.planner.sharding import ShardPlan, plan_shards
from snugfit.utils.errors import InputError

_CONTEXT_STEP = 256
_USEFUL_CONTEXT = 2048  # rather than go below this, weights are offloaded
_REBALANCINGS = 4


@dataclass(frozen=True)
class Placement:
    config: EngineConfig
    ranks: list[DeviceMap]  # stage after stage

    @property
    def fits(self) -> bool:
        return all(rank.fits for rank in self.ranks)

    @property
    def offloaded(self) -> bool:
        return any(rank.offloaded for rank in self.ranks)

    @property
    def cache_size(self) -> KVCacheSize:
        return self.ranks[0].costs.cache_size


@dataclass(frozen=True)
class Planner:
    inventory: Inventory
    config: EngineConfig
    budgets: list[Budget]  # for each rank

    @classmethod
    def of(cls, inventory: Inventory, config: EngineConfig, budgets: list[Budget]) -> "Planner":
        shape = inventory.spec
        if config.cache.max_model_len and config.cache.max_model_len > shape.max_model_len:
            raise InputError(
                f"--max-model-len {config.cache.max_model_len} is more than the {shape.max_model_len} tokens "
                "that the model was made for."
            )
        if config.parallel.pipeline_parallel_size > shape.num_layers:
            raise InputError(
                f"--pipeline-parallel-size {config.parallel.pipeline_parallel_size}: "
                f"there are {shape.num_layers} blocks."
            )
        if config.model.load_in_bits and not inventory.schemes:
            inventory = inventory.rounded_on_loading(config.model.load_in_bits)
        if config.draft_model:
            inventory = replace(
                inventory, draft=_suited(inventory.draft or inventory_of(config.draft_model), inventory)
            )
        return cls(inventory, config, budgets)

    def best(self) -> Placement:
        """An unstated context gives way, first in number and then in length, before any weight is offloaded."""
        shape, wanted = self.inventory.spec, self.config.cache.num_seqs
        if context := self.config.cache.max_model_len:
            return self.at(KVCacheSize(context, wanted), may_offload=True)
        useful = min(shape.max_model_len, max(_USEFUL_CONTEXT, shape.image_tokens + 2 * _CONTEXT_STEP))
        least = min(useful, shape.image_tokens + _CONTEXT_STEP)
        rooms = [KVCacheSize(length, 1) for length in context_lengths(useful, shape.max_model_len)]
        rooms += [KVCacheSize(shape.max_model_len, count) for count in range(2, wanted + 1)]
        if found := self.largest(rooms, may_offload=False):
            return found
        shorter = [KVCacheSize(length, 1) for length in context_lengths(least, useful)]
        return self.largest(shorter, may_offload=True) or self.at(KVCacheSize(useful, 1), may_offload=True)

    def largest(self, rooms: Sequence[KVCacheSize], may_offload: bool) -> Placement | None:
        """The last of these that fits."""

        def placed(room: KVCacheSize) -> Placement:
            return self.at(room, may_offload)

        if (whole := placed(rooms[-1])).fits:
            return whole
        if len(rooms) == 1 or not placed(rooms[0]).fits:
            return None
        return placed(rooms[bisect_left(rooms, True, 1, key=lambda room: not placed(room).fits) - 1])

    def at(self, room: KVCacheSize, may_offload: bool) -> Placement:
        attempts = []
        for shares in self._ways_to_share(room):
            attempts.append(placement := self._seated(room, shares, may_offload=False))
            if placement.fits or not (may_offload or self._could_fit(placement)):
                break
        best = max(attempts, key=lambda attempt: (attempt.fits, min(map(_slack, attempt.ranks))))
        if best.fits or not may_offload:
            return best
        shares = [rank.costs.shard_plan for rank in best.ranks[: self.config.parallel.tensor_parallel_size]]
        return self._seated(room, shares, may_offload=True)

    def _ways_to_share(self, room: KVCacheSize) -> Iterator[list[ShardPlan]]:
        """Evenly, which is fastest; then by budget; then with what is easily cut making up for the heads."""
        count = self.config.parallel.tensor_parallel_size
        yield plan_shards(self.inventory, [1] * count, [1] * count)
        if count == 1:
            return
        for_heads = for_the_rest = [min(map(_top_budget, self.budgets[index::count])) for index in range(count)]
        for _ in range(_REBALANCINGS):
            yield (shares := plan_shards(self.inventory, for_heads, for_the_rest))
            ranks = self._seated(room, shares, may_offload=False).ranks
            slack = [min(map(_slack, ranks[index::count])) for index in range(count)]
            weights = sum(use.weights for rank in ranks for use in rank.usage.values()) * count / len(ranks)
            parts = (
                w / sum(for_the_rest) + (s - sum(slack) / count) / weights
                for w, s in zip(for_the_rest, slack, strict=True)
            )
            for_the_rest = [max(part, 1e-3) for part in parts]

    def _could_fit(self, placement: Placement) -> bool:
        """Sharing differently moves bytes between ranks. It saves a few only where copies of heads fall away."""
        return sum(map(_slack, placement.ranks)) > -0.02 * sum(map(_top_budget, self.budgets))

    def _seated(self, room: KVCacheSize, shares: list[ShardPlan], may_offload: bool) -> Placement:
        def stage(index: int, blocks: range, offload: bool = False) -> list[DeviceMap]:
            budgets = self.budgets[index * len(shares) :]
            return [
                assign_devices(
                    Costs(self.inventory, self.config, room, share, blocks, not index, not index + n),
                    budgets[n],
                    offload,
                )
                for n, share in enumerate(shares)
            ]

        stages = self._stages(stage)
        return Placement(
            self.config, [rank for index, blocks in enumerate(stages) for rank in stage(index, blocks, may_offload)]
        )

    def _stages(self, stage: Callable[[int, range], list[DeviceMap]]) -> list[range]:
        """Each further block goes to the stage with the most room left."""
        count, layers = self.config.parallel.pipeline_parallel_size, self.inventory.spec.num_layers
        if count == 1:
            return [range(layers)]
        slack = [float(min(map(_slack, stage(index, range(layers - 1, layers))))) for index in range(count)]
        each = (slack[-1] - min(map(_slack, stage(count - 1, range(layers))))) / (layers - 1)
        is_roomy = min(slack) > each * layers / count  # then equal stages fit, and keep the ranks' memory alike
        counts = [1] * count
        for _ in range(layers - count):
            counts[max(range(count), key=lambda n: -counts[n] if is_roomy else slack[n] - each * counts[n])] += 1
        return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _suited(draft: Inventory, target: Inventory) -> Inventory:
    own, wanted = draft.spec.vocab_size, target.spec.vocab_size
    if abs(own - wanted) > wanted // 100:  # one family pads its sizes differently
        raise InputError(f"--draft-model has {own:,} tokens and the model {wanted:,}. They need the same tokenizer.")
    return replace(draft, spec=replace(draft.spec, sliding_window=0))  # it uses the model's pages, and so no ring


def context_lengths(least: int, most: int) -> list[int]:
    step = _CONTEXT_STEP * max(1, most // 2**18)
    return sorted({least, *range(least + -least % step, most, step), most})


def _top_budget(budget: Budget) -> float:
    return sum(budget.gpus.values()) or budget.cpu


def _slack(rank: DeviceMap) -> float:
    """On its fastest tier."""
    return _top_budget(rank.budget) - sum(rank.usage[name].total for name in rank.budget.gpus or ["cpu"])
