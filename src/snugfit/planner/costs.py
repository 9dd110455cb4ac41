"""What one rank holds: its parts, and the bytes of their weights and KV cache."""

from dataclasses import dataclass, replace
from functools import cached_property

from snugfit.architectures.spec import AttentionSpec, BlockSpec
from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.config.constants import FLOAT32_BYTES, MTP_BITS, PAGE_SIZE, pages_for
from snugfit.config.engine_config import EngineConfig, ParallelConfig
from snugfit.planner.inventory import EMBEDDING, HEAD, VISION_ENCODER, Inventory, ParameterInfo, Part
from snugfit.planner.obstacles import fused_block_obstacle, fused_experts_obstacle, long_rope_obstacle
from snugfit.planner.sharding import ShardPlan, plan_shards
from snugfit.planner.sizes import ComputeMode, PartSize, experts_size, head_size, part_size, tables_size, with_outer

PartName = int | str  # a block's index, or EMBEDDING, HEAD or VISION_ENCODER

PER_TOKENIZER_BYTE = 19  # bytes of memory for each byte of tokenizer.json, measured by benchmarks/plan.py


@dataclass(frozen=True)
class KVCacheSize:
    """The KV cache has pages for `num_seqs` sequences of `max_model_len` tokens."""

    max_model_len: int
    num_seqs: int
    max_running: int | None = None  # where there is state for fewer sequences than the scheduler would run
    num_snapshots: int = 0  # of sliding-window pages and state, for prefix caching
    total_pages: int | None = None  # where it has grown into spare memory. `num_seqs` then counts sliding windows only.

    @property
    def num_pages(self) -> int:
        return self.total_pages or pages_for(self.max_model_len) * self.num_seqs

    @property
    def num_tokens(self) -> int:
        """What it holds for all running sequences."""
        return self.total_pages * PAGE_SIZE if self.total_pages else self.max_model_len * self.num_seqs

    def sliding_pages(self, window: int, step_tokens: int) -> int:
        """The pages that one sequence reuses in a sliding-window layer, or 0 where reusing them would save nothing."""
        pages = pages_for(window + step_tokens) + 1
        if window and pages < pages_for(self.max_model_len):
            return pages
        return 0


@dataclass(frozen=True)
class Costs:
    """One rank's slice of a model. Sizes are in bytes, and depend on whether a GPU or the CPU computes a part."""

    inventory: Inventory
    config: EngineConfig
    cache_size: KVCacheSize
    shard_plan: ShardPlan
    blocks: range  # those of the rank's pipeline stage
    has_embedding_and_head: bool  # whether it holds the embedding and the head
    is_driver: bool  # the first rank, which tokenizes, encodes images and runs the draft model
    shares_vocabulary: bool = False  # whether it is a draft that uses its model's embedding and head

    @cached_property
    def parts(self) -> list[PartName]:
        """The rank's parts, in the order in which they are offloaded."""
        parts: list[PartName] = []
        # An embedding is only looked up, so offloading it costs the least speed. A tied one is part of the head.
        if self.has_embedding_and_head and self._tables:
            parts.append(EMBEDDING)
        parts.extend(self.blocks)
        if self.is_driver and self.inventory.vision_encoder is not None:
            parts.append(VISION_ENCODER)
        if self.has_embedding_and_head:
            parts.append(HEAD)
        return parts

    @property
    def _tables(self) -> tuple[ParameterInfo, ...]:
        inventory = self.inventory
        if self.shares_vocabulary:
            return ()
        return (inventory.embedding, *inventory.other_tables) if inventory.head else inventory.other_tables

    @cached_property
    def draft(self) -> "Costs | None":
        """The costs of the draft model, if this rank runs one. It lies unsharded on the device of the head."""
        inventory = self.inventory.draft
        if not self.is_driver or inventory is None:
            return None
        is_rounded = inventory.is_mtp and self.inventory.schemes
        config = replace(
            self.config,
            model=replace(self.config.model, load_in_bits=MTP_BITS if is_rounded else None),
            device=replace(self.config.device, disk=False, cpu_moe=False, n_cpu_moe=0),
            parallel=ParallelConfig(),
            draft_model=None,
        )
        return Costs(
            inventory=inventory,
            config=config,
            cache_size=self.cache_size,
            shard_plan=plan_shards(inventory, [1], [1])[0],
            blocks=range(inventory.spec.num_layers),
            has_embedding_and_head=True,
            is_driver=False,
            shares_vocabulary=inventory.is_mtp and self.shard_plan.tp_size == 1,
        )

    @cached_property
    def distinct_blocks(self) -> set[Part]:
        return set(self.inventory.blocks[self.blocks.start : self.blocks.stop])

    @property
    def max_num_seqs(self) -> int:
        return self.cache_size.max_running or self.config.scheduler.max_num_seqs

    @cached_property
    def sliding_pages(self) -> int:
        spec = self.inventory.spec
        # A step goes on to the end of an image whose tokens see each other.
        step_tokens = self.config.scheduler.max_batched_tokens
        if spec.vision and spec.vision.is_two_way:
            step_tokens += spec.image_tokens
        return self.cache_size.sliding_pages(spec.sliding_window, step_tokens)

    def is_sliding(self, attention: AttentionSpec) -> bool:
        """Whether its KV cache has only the sliding-window pages."""
        return bool(attention.reach and self.sliding_pages)

    def num_pages(self, attention: AttentionSpec) -> int:
        size = self.cache_size
        if not self.is_sliding(attention):
            return size.num_pages
        return self.sliding_pages * size.num_seqs + self.snapshot_pages * size.num_snapshots

    @property
    def snapshot_pages(self) -> int:
        """The pages of one snapshot in a sliding-window layer."""
        return pages_for(self.inventory.spec.sliding_window) if self.sliding_pages else 0

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence overwrites some of what a later one would need to reuse its prefix."""
        return self.inventory.spec.has_state or bool(self.sliding_pages)

    @property
    def prefix_caching_obstacle(self) -> str | None:
        obstacle = long_rope_obstacle(self.inventory.spec, self.cache_size.max_model_len)
        if not obstacle and self.needs_snapshots and not self.cache_size.num_snapshots:
            return "no memory is left for a snapshot of the model's sliding windows or state"
        return obstacle

    @property
    def tokenizer_memory(self) -> int:
        return PER_TOKENIZER_BYTE * self.inventory.tokenizer_bytes if self.is_driver else 0

    def mode(self, on_gpu: bool) -> ComputeMode:
        dtype = self.config.model.dtype
        if dtype is None and not on_gpu:
            return ComputeMode(on_gpu=False, is_native=True, itemsize=FLOAT32_BYTES)
        itemsize = DTYPE_BITS[dtype or self.inventory.dtype] // 8
        return ComputeMode(on_gpu=on_gpu, is_native=False, itemsize=itemsize)

    def is_fused(self, block: Part, on_gpu: bool) -> bool:
        """Whether it is sure to run as one native call, which needs a native kernel for every layer of it."""
        if not self.mode(on_gpu).is_native or fused_block_obstacle(block, self.config, on_gpu):
            return False
        if not (block.block and block.block.moe):
            return True
        may_offload = self.config.device.disk or self.config.device.gpu_memory  # offloaded experts run one by one
        return not may_offload and not fused_experts_obstacle(block.block.moe, block, self.config.model, on_gpu)

    def is_all_fused(self, on_gpu: bool) -> bool:
        return all(self.is_fused(block, on_gpu) for block in self.distinct_blocks)

    def size(self, part: PartName, on_gpu: bool) -> PartSize:
        """The size of a part's weights. That of the head includes the draft model.

        What is around the blocks lies with the head, or on a later stage with its last block.
        """
        inventory = self.inventory
        mode = self.mode(on_gpu)
        if isinstance(part, int):
            size = part_size(inventory.blocks[part], self.shard_plan, mode)
            has_outer = part == self.blocks[-1] and not self.has_embedding_and_head
            return with_outer(size, inventory, self.shard_plan, mode) if has_outer else size
        if part == VISION_ENCODER and inventory.vision_encoder:
            return part_size(inventory.vision_encoder, self.shard_plan, mode)
        if part != HEAD:
            return tables_size(self._tables, self.shard_plan, mode)

        head = PartSize() if self.shares_vocabulary else head_size(inventory, self.shard_plan, mode)
        head = with_outer(head, inventory, self.shard_plan, mode)
        if not self.draft:
            return head
        draft_sizes = [self.draft.size(draft_part, on_gpu) for draft_part in self.draft.parts]
        draft_weights = sum(size.movable + size.pinned + size.derived for size in draft_sizes)
        loading = max(size.loading for size in [head, *draft_sizes])
        return replace(head, pinned=head.pinned + draft_weights, loading=loading)

    def experts(self, part: PartName) -> range:
        """The routed experts that this rank holds of a part."""
        if not isinstance(part, int):
            return range(0)
        moe = self.inventory.spec.blocks[part].moe
        if not (moe and self.inventory.blocks[part].has_experts):
            return range(0)
        return self.shard_plan.experts(moe.num_experts)

    def experts_size(self, part: PartName, count: int, on_gpu: bool) -> PartSize:
        """The size of `count` of them."""
        if not (count and isinstance(part, int)):
            return PartSize()
        return experts_size(self.inventory.blocks[part], self.shard_plan, self.mode(on_gpu), count)

    def freed_on_gpu(self, part: PartName, num_offloaded: int) -> int:
        """The bytes that a GPU saves when this many of a part's experts leave it."""
        num_experts = len(self.experts(part))
        whole = self.experts_size(part, num_experts, on_gpu=True)
        kept = self.experts_size(part, num_experts - num_offloaded, on_gpu=True)
        return whole.movable - kept.movable

    def kv_cache(self, part: PartName, on_gpu: bool) -> int:
        """The bytes of a block's KV cache. Those of the draft model are counted with the head."""
        if part == HEAD and self.draft:
            return sum(self.draft.kv_cache(block, on_gpu) for block in self.draft.blocks)
        if not isinstance(part, int):
            return 0
        block = self.inventory.spec.blocks[part]
        pages = sum(self.page_bytes(block, found, on_gpu) for found in block.attentions if found.kv_source is None)
        size = self.cache_size
        running = self._outside_pages(block, on_gpu, self.max_num_seqs, size.num_pages * PAGE_SIZE)
        snapshot = self._outside_pages(block, on_gpu, num_seqs=1, num_tokens=size.max_model_len)
        return pages + running + size.num_snapshots * snapshot

    def shared_kv_bytes(self, on_gpu: bool) -> int:
        """The most that one device needs for pages of shared KV whose source lies elsewhere."""
        by_source = {}
        for index in self.blocks:
            block = self.inventory.spec.blocks[index]
            for attention in block.attentions:
                if attention.kv_source is not None:
                    by_source[attention.kv_source, attention.name] = self.page_bytes(block, attention, on_gpu)
        return sum(by_source.values())

    def page_bytes(self, block: BlockSpec, attention: AttentionSpec, on_gpu: bool) -> int:
        num_tokens = self.num_pages(attention) * PAGE_SIZE
        return num_tokens * self.kv_elements_per_token(block, attention) * self.kv_itemsize(on_gpu)

    def _outside_pages(self, block: BlockSpec, on_gpu: bool, num_seqs: int, num_tokens: int) -> int:
        """What transformers' cache holds for a block: each sequence's state, and on the general path its KV."""
        cache = block.cache
        window_tokens = min(num_tokens, num_seqs * (cache.window + self.config.scheduler.max_batched_tokens))
        elements = num_tokens * cache.elements_per_token + window_tokens * cache.window_elements_per_token
        elements += num_seqs * self.inventory.spec.cross_attention_elements(block)
        return num_seqs * cache.state_bytes + elements * self.mode(on_gpu).itemsize

    def kv_elements_per_token(self, block: BlockSpec, attention: AttentionSpec) -> int:
        if attention.mla:
            return attention.mla.kv_lora_rank + attention.mla.qk_rope_head_dim
        padded_value_dim = attention.head_dim + -attention.head_dim % PAGE_SIZE
        return len(self.shard_plan.kv_heads(block, attention)) * (attention.head_dim + padded_value_dim)

    def kv_itemsize(self, on_gpu: bool) -> int:
        if self.config.cache.dtype:  # FP8
            return 1
        mode = self.mode(on_gpu)
        return 2 if mode.is_native else mode.itemsize
