"""The search for a placement: the size of the KV cache, the tensor-parallel shards and the pipeline stages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from snugfit.config.constants import SNAPSHOTS_PER_CHAT
from snugfit.config.engine_config import GPU_SERVER_NUM_SEQS, EngineConfig
from snugfit.planner.assignment import assign_devices
from snugfit.planner.budgets import CPU, DISK, Budget
from snugfit.planner.cache_sizes import CacheSizes
from snugfit.planner.costs import Costs, KVCacheSize
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import HEAD, Inventory
from snugfit.planner.mtp import NO_MEMORY, as_loaded, mtp_obstacle, without_mtp
from snugfit.planner.sharding import ShardPlan, plan_shards
from snugfit.planner.snapshots import wanted_snapshots, with_snapshots
from snugfit.planner.spare_memory import with_larger_cache
from snugfit.utils.errors import InputError

_REBALANCING_ROUNDS = 4
_MIN_SHARD_FRACTION = 1e-3
_MAX_RESHARDING_GAIN = 0.02  # of all budgets
_MAX_PAGES_FOR_SNAPSHOTS = 1 / 8  # of a cache that had to shrink anyway
# A longer prefill keeps a GPU busier, and holds up the running sequences for longer.
_PREFILL_SIZES = (8192, 4096, 2048, 1024)
_GPU_PREFILL = 2048
_OFFLOADED_PREFILL = 4096  # each step copies the offloaded weights to the GPU again
_LARGE_GPU_PREFILL = 8192
_LARGE_GPU = 70 * 2**30  # as in vLLM, memory stands for speed


@dataclass(frozen=True)
class Placement:
    config: EngineConfig
    ranks: list[DeviceMap]  # the tensor-parallel ranks of the first stage, then those of the second, and so on

    @property
    def fits(self) -> bool:
        return all(rank.fits for rank in self.ranks)

    @property
    def offloaded(self) -> bool:
        return any(rank.offloaded for rank in self.ranks)

    @property
    def has_offloaded_experts(self) -> bool:
        return any(rank.offloaded_experts for rank in self.ranks)

    @property
    def num_host_blocks(self) -> int:
        return sum(len(rank.host_blocks) for rank in self.ranks)

    @property
    def cache_size(self) -> KVCacheSize:
        return self.ranks[0].costs.cache_size

    @property
    def max_num_seqs(self) -> int:
        return self.ranks[0].costs.max_num_seqs

    @property
    def draft(self) -> "Placement | None":
        """The draft model lies whole on the device that computes the target's head."""
        target = self.ranks[0]
        costs = target.costs.draft
        if not costs:
            return None
        device = target.devices[HEAD]
        if device == DISK:
            device = CPU
        return Placement(costs.config, [DeviceMap(costs, target.budget, dict.fromkeys(costs.parts, device))])


@dataclass(frozen=True)
class Planner:
    inventory: Inventory
    config: EngineConfig
    budgets: list[Budget]  # one for each rank

    @classmethod
    def of(cls, inventory: Inventory, config: EngineConfig, budgets: list[Budget]) -> "Planner":
        """Checks the config against the model, and applies --load-in-4bit, --load-in-8bit and --draft-model."""
        spec = inventory.spec
        max_model_len = config.cache.max_model_len
        if max_model_len and max_model_len > spec.max_model_len:
            raise InputError(
                f"--max-model-len {max_model_len} is more than the {spec.max_model_len} tokens "
                "that the model was made for."
            )
        pp_size = config.parallel.pipeline_parallel_size
        if pp_size > spec.num_layers:
            raise InputError(f"--pipeline-parallel-size {pp_size}: there are {spec.num_layers} blocks.")
        if config.model.load_in_bits and not inventory.schemes:
            inventory = inventory.rounded_on_loading(config.model.load_in_bits)
        if pp_size > 1 and spec.pipeline_obstacle:
            raise InputError(f"--pipeline-parallel-size {pp_size} does not suit this model: {spec.pipeline_obstacle}.")
        if config.cache.dtype and spec.general_reason:
            raise InputError(
                "--kv-cache-dtype fp8 would have no effect. This model takes the general path, where transformers "
                f"holds the cache: {spec.general_reason}."
            )
        if inventory.draft:
            inventory = _with_draft(inventory, inventory.draft)
        planner = cls(inventory, config, budgets)
        return planner._with_mtp_if_it_suits() if inventory.draft and inventory.draft.is_mtp else planner

    def _with_mtp_if_it_suits(self) -> "Planner":
        """The layer only saves time, so it may cost no context, no snapshot, and no block its device."""
        inventory = self.inventory
        assert inventory.draft
        if not (inventory.schemes or self.config.scheduler.num_draft_tokens):  # float weights make drafts dear
            return replace(self, inventory=without_mtp(inventory, reason=None))
        reason = mtp_obstacle(inventory, self.config)
        without = replace(self, inventory=without_mtp(inventory, reason or NO_MEMORY))
        if reason:
            return without
        plain = _fill_with_snapshots(without._with_many_sequences() or without._smallest())
        planner = replace(self, inventory=replace(inventory, draft=as_loaded(inventory.draft, inventory)))
        drafting = replace(planner, config=plain.config).at(plain.cache_size, may_offload=plain.offloaded)
        return planner if drafting.fits and drafting.num_host_blocks <= plain.num_host_blocks else without

    def best(self) -> Placement:
        """The placement to run with, whose config has the limits that were chosen.

        Memory that is left goes to a longer prefill, then to snapshots, and then to a server's KV cache. If no
        placement fits, the result shows how much is missing.
        """
        placement = self._with_many_sequences() or self._smallest()
        if not placement.fits:
            return placement
        placement = _fill_with_snapshots(self._with_longer_prefill(placement))
        if self.config.serving:
            return replace(placement, ranks=with_larger_cache(placement.ranks))
        return placement

    def _with_many_sequences(self) -> Placement | None:
        """A server on GPUs admits many sequences, unless their logits would push weights off the GPUs."""
        scheduler = self.config.scheduler
        if not (self.config.serving and scheduler.auto_num_seqs and self.budgets[0].gpus):
            return None
        max_num_seqs = min(GPU_SERVER_NUM_SEQS, scheduler.max_batched_tokens)
        config = replace(self.config, scheduler=replace(scheduler, max_num_seqs=max_num_seqs))
        placement = replace(self, config=config)._smallest()
        return placement if placement.fits and not placement.offloaded else None

    def _with_longer_prefill(self, placement: Placement) -> Placement:
        """The longest prefill that suits the GPUs, and costs no context, no block and no further GPU."""
        scheduler = placement.config.scheduler
        if not scheduler.auto_batched_tokens or not self.budgets[0].gpus:
            return placement
        max_tokens = _OFFLOADED_PREFILL if placement.offloaded else _GPU_PREFILL
        has_large_gpus = all(max(budget.gpus.values()) >= _LARGE_GPU for budget in self.budgets)
        if has_large_gpus and not self.inventory.spec.sliding_window:  # each sequence has a step's sliding pages
            max_tokens = _LARGE_GPU_PREFILL
        for num_tokens in _PREFILL_SIZES:
            if not scheduler.max_batched_tokens < num_tokens <= max_tokens:
                continue
            config = replace(placement.config, scheduler=replace(scheduler, max_batched_tokens=num_tokens))
            longer = replace(self, config=config).at(placement.cache_size, may_offload=placement.offloaded)
            keeps_blocks = longer.num_host_blocks <= placement.num_host_blocks
            if longer.fits and keeps_blocks and _used_devices(longer) <= _used_devices(placement):
                return longer
        return placement

    def _smallest(self) -> Placement:
        """The placement before any spare memory is spent.

        One that had to shrink or offload leaves nothing for snapshots, so it makes room for those of one chat if that
        costs little.
        """
        sizes = CacheSizes(self.inventory.spec, self.config)
        placement = self._search(sizes, num_snapshots=0)
        if not placement.fits or not wanted_snapshots(placement.ranks):
            return placement
        if placement.offloaded or placement.cache_size != sizes.without_offload()[-1]:
            with_one_chat = self._search(sizes, SNAPSHOTS_PER_CHAT)
            if _is_nearly_as_good(with_one_chat, placement):
                placement = with_one_chat
        return placement

    def _search(self, sizes: CacheSizes, num_snapshots: int) -> Placement:
        """The cache shrinks before any weight is offloaded."""
        long_sizes = [replace(size, num_snapshots=num_snapshots) for size in sizes.without_offload()]
        placement = self.largest(long_sizes, may_offload=False)
        if placement:
            return placement
        if self.budgets[0].gpus and any(block.has_experts for block in self.inventory.blocks):
            expert_sizes = [replace(size, num_snapshots=num_snapshots) for size in sizes.with_offloaded_experts()]
            placement = self.largest(expert_sizes, may_offload=True, is_good=_fits_with_blocks_on_gpus)
            if placement:
                return placement
        short_sizes = [replace(size, num_snapshots=num_snapshots) for size in sizes.with_offload()]
        return self.largest(short_sizes, may_offload=True) or self.at(short_sizes[-1], may_offload=True)

    def largest(
        self,
        cache_sizes: Sequence[KVCacheSize],
        may_offload: bool,
        is_good: Callable[[Placement], bool] = lambda placement: placement.fits,
    ) -> Placement | None:
        """Bisects the ascending `cache_sizes` for the largest that fits. Returns its placement, or None."""

        def is_too_large(cache_size: KVCacheSize) -> bool:
            return not is_good(self.at(cache_size, may_offload))

        placement = self.at(cache_sizes[-1], may_offload)
        if is_good(placement):
            return placement
        if len(cache_sizes) == 1 or is_too_large(cache_sizes[0]):
            return None
        first_too_large = bisect_left(cache_sizes, True, lo=1, key=is_too_large)
        return self.at(cache_sizes[first_too_large - 1], may_offload)

    def at(self, cache_size: KVCacheSize, may_offload: bool) -> Placement:
        """The placement for one size of KV cache, whether or not it fits.

        It takes the first sharding that fits without offload. If none does, it takes the one whose fullest rank has
        the most memory free, and offloads from there.
        """
        attempts = []
        for shard_plans in self._shardings(cache_size):
            placement = self._place(cache_size, shard_plans, may_offload=False)
            attempts.append(placement)
            if placement.fits:
                break
            if not may_offload and not self._resharding_could_fit(placement):
                break
        best = max(attempts, key=lambda attempt: (attempt.fits, _min_free_memory(attempt.ranks)))
        if best.fits or not may_offload:
            return best
        first_stage = best.ranks[: self.config.parallel.tensor_parallel_size]
        return self._place(cache_size, [rank.costs.shard_plan for rank in first_stage], may_offload=True)

    def _shardings(self, cache_size: KVCacheSize) -> Iterator[list[ShardPlan]]:
        """Yields the shardings to try, each with a plan for every tensor-parallel rank.

        The first is even, which runs fastest. The second follows the ranks' budgets. Heads come in few and large
        units, so the later ones leave them be, and even out the free memory with the MLP, experts and vocabulary.
        """
        tp_size = self.config.parallel.tensor_parallel_size
        even = [1] * tp_size
        yield plan_shards(self.inventory, even, even)
        if tp_size == 1:
            return
        # All stages are sharded alike, so a tensor-parallel rank counts as its smallest stage.
        head_ratios = [min(map(_primary_budget, self.budgets[tp_rank::tp_size])) for tp_rank in range(tp_size)]
        mlp_ratios = head_ratios
        for _ in range(_REBALANCING_ROUNDS):
            shard_plans = plan_shards(self.inventory, head_ratios, mlp_ratios)
            yield shard_plans
            placement = self._place(cache_size, shard_plans, may_offload=False)
            mlp_ratios = _rebalanced(mlp_ratios, placement.ranks)

    def _resharding_could_fit(self, placement: Placement) -> bool:
        """Resharding moves bytes between ranks. It saves a few only where copies of KV heads fall away."""
        total_free = sum(map(_free_memory, placement.ranks))
        total_budget = sum(map(_primary_budget, self.budgets))
        return total_free > -_MAX_RESHARDING_GAIN * total_budget

    def _place(self, cache_size: KVCacheSize, shard_plans: list[ShardPlan], may_offload: bool) -> Placement:
        ranks = []
        for stage, blocks in enumerate(self._split_into_stages(cache_size, shard_plans)):
            ranks += self._place_stage(cache_size, shard_plans, stage, blocks, may_offload)
        return Placement(self.config, ranks)

    def _place_stage(
        self, cache_size: KVCacheSize, shard_plans: list[ShardPlan], stage: int, blocks: range, may_offload: bool
    ) -> list[DeviceMap]:
        """The device map of each tensor-parallel rank of one pipeline stage."""
        device_maps = []
        for tp_rank, shard_plan in enumerate(shard_plans):
            rank = stage * len(shard_plans) + tp_rank
            costs = Costs(
                inventory=self.inventory,
                config=self.config,
                cache_size=cache_size,
                shard_plan=shard_plan,
                blocks=blocks,
                has_embedding_and_head=stage == 0,
                is_driver=rank == 0,
            )
            device_maps.append(assign_devices(costs, self.budgets[rank], may_offload))
        return device_maps

    def _split_into_stages(self, cache_size: KVCacheSize, shard_plans: list[ShardPlan]) -> list[range]:
        """The blocks of each pipeline stage.

        Stages are equal if that fits, which keeps the ranks' memory alike. Otherwise each starts with one block, and
        every further block goes to the stage with the most memory free.
        """
        pp_size = self.config.parallel.pipeline_parallel_size
        num_layers = self.inventory.spec.num_layers
        if pp_size == 1:
            return [range(num_layers)]

        def free_memory(stage: int, blocks: range) -> float:
            return _min_free_memory(self._place_stage(cache_size, shard_plans, stage, blocks, may_offload=False))

        stages = range(pp_size)
        last_block = range(num_layers - 1, num_layers)
        free_with_one = [free_memory(stage, last_block) for stage in stages]
        free_with_all = free_memory(stages[-1], range(num_layers))
        block_size = (free_with_one[-1] - free_with_all) / (num_layers - 1)
        equal_stages_fit = min(free_with_one) > block_size * num_layers / pp_size

        counts = [1] * pp_size
        for _ in range(num_layers - pp_size):
            if equal_stages_fit:
                chosen = counts.index(min(counts))
            else:
                free = [free_with_one[stage] - block_size * counts[stage] for stage in stages]
                chosen = free.index(max(free))
            counts[chosen] += 1
        borders = accumulate(counts, initial=0)
        return [range(start, stop) for start, stop in pairwise(borders)]


def _fits_with_blocks_on_gpus(placement: Placement) -> bool:
    return placement.fits and not placement.num_host_blocks


def _used_devices(placement: Placement) -> set[str]:
    return {name for rank in placement.ranks for name, usage in rank.usage.items() if usage.total}


def _is_nearly_as_good(placement: Placement, other: Placement) -> bool:
    return (
        placement.fits
        and placement.offloaded == other.offloaded
        and placement.cache_size.num_pages >= (1 - _MAX_PAGES_FOR_SNAPSHOTS) * other.cache_size.num_pages
        and 2 * placement.max_num_seqs >= other.max_num_seqs
    )


def _fill_with_snapshots(placement: Placement) -> Placement:
    """Gives it as many of the wanted snapshots as fit. No part moves for them."""

    def with_count(count: int) -> Placement:
        return replace(placement, ranks=[with_snapshots(rank, count) for rank in placement.ranks])

    counts = range(wanted_snapshots(placement.ranks) + 1)
    first_too_many = bisect_left(counts, True, lo=1, key=lambda count: not with_count(count).fits)
    return with_count(first_too_many - 1)


def _with_draft(target: Inventory, draft: Inventory) -> Inventory:
    draft_vocab = draft.spec.vocab_size
    target_vocab = target.spec.vocab_size
    if abs(draft_vocab - target_vocab) > target_vocab // 100:  # models of one family pad their vocabulary differently
        raise InputError(
            f"--draft-model has {draft_vocab:,} tokens and the model {target_vocab:,}. They need the same tokenizer."
        )
    if draft.spec.has_state:
        raise InputError("--draft-model keeps state outside pages, which cannot be rewound when a token is rejected.")
    # The draft model uses the target's page tables, and so has no sliding-window pages.
    draft_spec = replace(draft.spec, sliding_window=0)
    return replace(target, draft=replace(draft, spec=draft_spec))


def _rebalanced(ratios: list[float], ranks: list[DeviceMap]) -> list[float]:
    """New ratios for the tensor-parallel ranks, which give more to those with more than the mean memory free."""
    tp_size = len(ratios)
    free = [_min_free_memory(ranks[tp_rank::tp_size]) for tp_rank in range(tp_size)]
    mean_free = sum(free) / tp_size
    total_weights = sum(usage.weights for rank in ranks for usage in rank.usage.values())
    stage_weights = total_weights * tp_size / len(ranks)

    fractions = []
    for ratio, rank_free in zip(ratios, free, strict=True):
        fraction = ratio / sum(ratios) + (rank_free - mean_free) / stage_weights
        fractions.append(max(fraction, _MIN_SHARD_FRACTION))
    return fractions


def _primary_budget(budget: Budget) -> float:
    """The budget of a rank's GPUs together, or that of the CPU if it has none."""
    return sum(budget.gpus.values()) or budget.cpu


def _free_memory(rank: DeviceMap) -> float:
    """What is left of a rank's primary budget. It is negative if the rank is over it."""
    devices = rank.budget.gpus or [CPU]
    return _primary_budget(rank.budget) - sum(rank.usage[name].total for name in devices)


def _min_free_memory(ranks: list[DeviceMap]) -> float:
    return min(map(_free_memory, ranks))
