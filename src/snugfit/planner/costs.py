"""What one rank holds: its parts, and the bytes of their weights and KV cache."""

from dataclasses import dataclass, replace
from functools import cached_property

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.config.constants import FLOAT32_BYTES, PAGE_SIZE, pages_for
from snugfit.config.engine_config import EngineConfig, ParallelConfig
from snugfit.planner.inventory import EMBEDDING, HEAD, VISION_ENCODER, Inventory
from snugfit.planner.obstacles import fused_block_obstacle, prefix_caching_obstacle
from snugfit.planner.sharding import ShardPlan, plan_shards
from snugfit.planner.sizes import ComputeMode, PartSize, embedding_size, head_size, part_size

PartName = int | str  # a block's index, or EMBEDDING, HEAD or VISION_ENCODER

PER_TOKENIZER_BYTE = 19  # bytes of memory for each byte of tokenizer.json, measured by benchmarks/plan.py


@dataclass(frozen=True)
class KVCacheSize:
    """The KV cache has pages for `num_seqs` sequences of `max_model_len` tokens."""

    max_model_len: int
    num_seqs: int

    @property
    def num_pages(self) -> int:
        return pages_for(self.max_model_len) * self.num_seqs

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

    @cached_property
    def parts(self) -> list[PartName]:
        """The rank's parts, in the order in which they are offloaded."""
        parts: list[PartName] = []
        # An embedding is only looked up, so offloading it costs the least speed. A tied one is part of the head.
        if self.has_embedding_and_head and self.inventory.head is not None:
            parts.append(EMBEDDING)
        parts.extend(self.blocks)
        if self.is_driver and self.inventory.vision_encoder is not None:
            parts.append(VISION_ENCODER)
        if self.has_embedding_and_head:
            parts.append(HEAD)
        return parts

    @cached_property
    def draft(self) -> "Costs | None":
        """The costs of the draft model, if this rank runs one. It lies unsharded on the device of the head."""
        inventory = self.inventory.draft
        if not self.is_driver or inventory is None:
            return None
        config = replace(
            self.config,
            model=replace(self.config.model, load_in_bits=None),
            device=replace(self.config.device, disk=False),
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
        )

    @property
    def sliding_pages(self) -> int:
        window = self.inventory.spec.sliding_window
        return self.cache_size.sliding_pages(window, self.config.scheduler.max_batched_tokens)

    @property
    def prefix_caching_obstacle(self) -> str | None:
        return prefix_caching_obstacle(self.inventory.spec, self.cache_size.max_model_len, bool(self.sliding_pages))

    @property
    def tokenizer_memory(self) -> int:
        return PER_TOKENIZER_BYTE * self.inventory.tokenizer_bytes if self.is_driver else 0

    def mode(self, on_gpu: bool) -> ComputeMode:
        dtype = self.config.model.dtype
        if dtype is None and not on_gpu:
            return ComputeMode(on_gpu=False, is_native=True, itemsize=FLOAT32_BYTES)
        itemsize = DTYPE_BITS[dtype or self.inventory.dtype] // 8
        return ComputeMode(on_gpu=on_gpu, is_native=False, itemsize=itemsize)

    def is_fused(self, on_gpu: bool) -> bool:
        """Whether each block runs as one native call, which needs a native kernel for every layer of it."""
        if not self.mode(on_gpu).is_native:
            return False
        spec = self.inventory.spec
        may_offload = self.config.device.disk or self.config.device.gpu_memory
        if any(spec.is_moe) and may_offload:  # offloaded experts run one by one
            return False
        last_block = self.inventory.blocks[self.blocks[-1]]
        return not fused_block_obstacle(spec, last_block, self.config, on_gpu)

    def size(self, part: PartName, on_gpu: bool) -> PartSize:
        """The size of a part's weights. That of the head includes the draft model."""
        inventory = self.inventory
        mode = self.mode(on_gpu)
        if isinstance(part, int):
            return part_size(inventory, inventory.blocks[part], self.shard_plan, mode)
        if part == VISION_ENCODER and inventory.vision_encoder:
            return part_size(inventory, inventory.vision_encoder, self.shard_plan, mode)
        if part != HEAD:
            return embedding_size(inventory, self.shard_plan, mode)

        head = head_size(inventory, self.shard_plan, mode)
        if not self.draft:
            return head
        draft_sizes = [self.draft.size(draft_part, on_gpu) for draft_part in self.draft.parts]
        draft_weights = sum(size.movable + size.pinned + size.derived for size in draft_sizes)
        loading = max(size.loading for size in [head, *draft_sizes])
        return replace(head, pinned=head.pinned + draft_weights, loading=loading)

    def kv_cache(self, part: PartName, on_gpu: bool) -> int:
        """The bytes of a block's KV cache. Those of the draft model are counted with the head."""
        if part == HEAD and self.draft:
            return sum(self.draft.kv_cache(block, on_gpu) for block in self.draft.blocks)
        if not isinstance(part, int):
            return 0
        num_pages = self.cache_size.num_pages
        if self.inventory.spec.is_sliding[part] and self.sliding_pages:
            num_pages = self.sliding_pages * self.cache_size.num_seqs
        return num_pages * PAGE_SIZE * self.kv_elements_per_token * self.kv_itemsize(on_gpu)

    @cached_property
    def kv_elements_per_token(self) -> int:
        """The numbers that one block caches for each token."""
        spec = self.inventory.spec
        if spec.mla:
            return spec.mla.kv_lora_rank + spec.mla.qk_rope_head_dim
        padded_value_dim = spec.head_dim + -spec.head_dim % PAGE_SIZE
        return len(self.shard_plan.kv_heads) * (spec.head_dim + padded_value_dim)

    def kv_itemsize(self, on_gpu: bool) -> int:
        if self.config.cache.dtype:  # FP8
            return 1
        mode = self.mode(on_gpu)
        return 2 if mode.is_native else mode.itemsize
