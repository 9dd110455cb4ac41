"""All that one rank needs beside its weights: the cache, scratch, pictures and the process itself."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.config.constants import (
    FLOAT32_BYTES,
    MAX_IMAGE_SIDE,
    MIB,
    PAGE_SIZE,
    REQUEST_BYTES,
    chunk_elements,
    logit_rows,
    pages_for,
)
from snugfit.config.engine_config import (
    EngineConfig,
    ParallelConfig,
)
from snugfit.planner.inventory import EMBEDDING, HEAD, VISION_ENCODER, Inventory
from snugfit.planner.obstacles import fused_block_obstacle, native_attention_obstacle, prefix_caching_obstacle
from snugfit.planner.sharding import ShardPlan, plan_shards
from snugfit.planner.sizes import ComputeMode, PartSize, embedding_size, head_size, part_size

PartName = int | str  # a block's index, or one of the parts around the blocks

# Measured by benchmarks/plan.py, but for those of CUDA.
_IMPORTED = 352 * MIB  # Python, torch and transformers
_TOUCHED_LATER = 34 * MIB  # their code that a run reaches, and freed memory that the allocator keeps
_CUDA_LIBRARIES, _CUDA_ON_HOST = 400 * MIB, 640 * MIB
_PER_LAYER = 6 * 2**10  # the Python objects of one layer, in the skeleton and again in the model
_LINKS = 20 * MIB  # to other ranks
_IMAGE_CODE = 16 * MIB
_SERVER, _PER_GRAMMAR = 40 * MIB, 4 * MIB  # its libraries, and the state of an answer under a schema
PER_TOKENIZER_BYTE = 19
_PER_PIXEL = 8  # a decoded picture, and one copy


@dataclass(frozen=True)
class KVCacheSize:
    """What the cache holds."""

    max_model_len: int
    num_seqs: int

    @property
    def num_pages(self) -> int:
        return pages_for(self.max_model_len) * self.num_seqs

    def sliding_pages(self, window: int, step_tokens: int) -> int:
        """The pages that one sequence uses in turn in a sliding layer, or 0 where that would save nothing."""
        pages = pages_for(window + step_tokens) + 1
        return pages if window and pages < pages_for(self.max_model_len) else 0


@dataclass(frozen=True)
class Costs:
    inventory: Inventory
    config: EngineConfig
    cache_size: KVCacheSize
    shard_plan: ShardPlan
    blocks: range
    has_ends: bool  # the embedding and the head
    is_first: bool  # the rank that reads text and pictures

    @cached_property
    def parts(self) -> list[PartName]:
        """In the order in which they leave a full device. An embedding is only looked up, and loses least."""
        embedding = [EMBEDDING] * (self.has_ends and self.inventory.head is not None)
        vision_encoder = [VISION_ENCODER] * (self.is_first and self.inventory.vision_encoder is not None)
        return [*embedding, *self.blocks, *vision_encoder, *[HEAD] * self.has_ends]

    @cached_property
    def draft(self) -> "Costs | None":
        if not (self.is_first and (own := self.inventory.draft)):
            return None
        alone = replace(
            self.config,
            model=replace(self.config.model, load_in_bits=None),
            device=replace(self.config.device, disk=False),
            parallel=ParallelConfig(),
            draft_model=None,
        )
        return Costs(
            own, alone, self.cache_size, plan_shards(own, [1], [1])[0], range(own.spec.num_layers), True, False
        )

    @property
    def sliding_pages(self) -> int:
        return self.cache_size.sliding_pages(
            self.inventory.spec.sliding_window, self.config.scheduler.max_batched_tokens
        )

    @property
    def prefix_caching_obstacle(self) -> str | None:
        return prefix_caching_obstacle(self.inventory.spec, self.cache_size.max_model_len, bool(self.sliding_pages))

    def mode(self, on_gpu: bool) -> ComputeMode:
        dtype = self.config.model.dtype
        if dtype is None and not on_gpu:
            return ComputeMode(on_gpu, True, FLOAT32_BYTES)
        return ComputeMode(on_gpu, False, DTYPE_BITS[dtype or self.inventory.dtype] // 8)

    def size(self, part: PartName, on_gpu: bool) -> PartSize:
        inventory, mode = self.inventory, self.mode(on_gpu)
        if isinstance(part, int):
            return part_size(inventory, inventory.blocks[part], self.shard_plan, mode)
        if part == VISION_ENCODER and inventory.vision_encoder:
            return part_size(inventory, inventory.vision_encoder, self.shard_plan, mode)
        size = (head_size if part == HEAD else embedding_size)(inventory, self.shard_plan, mode)
        if part != HEAD or not self.draft:
            return size
        drafts = [self.draft.size(own, on_gpu) for own in self.draft.parts]
        held, loading = sum(s.movable + s.pinned + s.derived for s in drafts), max(s.loading for s in [size, *drafts])
        return replace(size, pinned=size.pinned + held, loading=loading)

    def cache(self, part: PartName, on_gpu: bool) -> int:
        if not isinstance(part, int):
            return sum(self.draft.cache(own, on_gpu) for own in self.draft.blocks) if self.draft and part == HEAD else 0
        ring = self.inventory.spec.is_sliding[part] and self.sliding_pages
        return (
            (ring * self.cache_size.num_seqs or self.cache_size.num_pages)
            * PAGE_SIZE
            * self._cached_width
            * self._cached_number(on_gpu)
        )

    def is_fused(self, on_gpu: bool) -> bool:
        """Whether blocks run as one native call. They do not, if one of their layers has no native kernel."""
        spec = self.inventory.spec
        if not self.mode(on_gpu).is_native:
            return False
        if any(spec.is_moe) and (self.config.device.disk or self.config.device.gpu_memory):  # experts may be offloaded
            return False
        return not fused_block_obstacle(spec, self.inventory.blocks[self.blocks[-1]], self.config, on_gpu)

    def step(self, on_gpu: bool) -> int:
        """The activations of a full step, at their widest."""
        shape, share, number = self.inventory.spec, self.shard_plan, self.mode(on_gpu).itemsize
        tokens = min(self.config.scheduler.max_batched_tokens, self.cache_size.num_pages * PAGE_SIZE)
        qkv = (len(share.heads) + 2 * len(share.kv_heads)) * shape.head_dim
        if shape.mla:
            qkv = len(share.heads) * (self._cached_width + shape.head_dim)
        inner = max(
            len(share.intermediate) * (not all(shape.is_moe)),
            len(share.shared_intermediate),
            shape.moe_intermediate_size * any(shape.is_moe),
        )
        if self.is_fused(on_gpu):
            routed = (2 * inner + 2 * shape.hidden_size) * any(shape.is_moe)
            return int(
                tokens * FLOAT32_BYTES * (max(2 * inner, qkv) + 0.4 * inner + qkv + 4 * shape.hidden_size + routed)
            )
        widest = max(4 * qkv * number, 4 * inner * number, 4 * shape.hidden_size * FLOAT32_BYTES)
        dequantizing = max(self.size(part, on_gpu).dequantizing for part in {self.blocks[0], self.blocks[-1]})
        return tokens * (widest + 5 * shape.hidden_size * number) + max(dequantizing, self._attending(on_gpu))

    def beyond_step(self, part: PartName, on_gpu: bool) -> int:
        """Scratch that the head or the tower needs, where that of a step is not enough."""
        if part not in (HEAD, VISION_ENCODER):
            return 0
        own = (self._logits if part == HEAD else self._seeing)(on_gpu) + self.size(part, on_gpu).dequantizing
        own += self.draft.step(on_gpu) if self.draft and part == HEAD else 0
        return own if self.is_fused(on_gpu) else max(0, own - self.step(on_gpu))  # native buffers are never freed

    def features(self, on_gpu: bool) -> int:
        """Of the pictures that one step reaches."""
        tokens = min(
            self.cache_size.num_pages * PAGE_SIZE,
            2 * (self.inventory.spec.image_tokens + self.config.scheduler.max_batched_tokens),
        )
        return tokens * self.inventory.spec.hidden_size * self.mode(on_gpu).itemsize

    def image_decoding(self) -> int:
        """Decoding the largest, or cutting it into tiles."""
        if not (self.is_first and (vision_encoder := self.inventory.spec.vision)):
            return 0
        shrunk = min(self.config.model.max_image_pixels, MAX_IMAGE_SIDE**2)
        tiling = 3 * vision_encoder.max_tiles * vision_encoder.image_size**2 * 3 * FLOAT32_BYTES + 16 * shrunk
        return max(_PER_PIXEL * self.config.model.max_image_pixels, tiling)

    def overhead(self, has_gpu: bool) -> int:
        """Of the process, on the host."""
        cuda = _CUDA_LIBRARIES * (has_gpu or _torch_has_cuda()) + _CUDA_ON_HOST * has_gpu
        return self.overhead_from(_IMPORTED + cuda + _PER_LAYER * self._layers)

    def overhead_from(self, resident: int) -> int:
        """Of a process that holds this much as it starts to load."""
        for_images = _IMAGE_CODE * (VISION_ENCODER in self.parts)
        grammars = _PER_GRAMMAR * self.config.scheduler.max_num_seqs + self.tokenizer  # they hold the vocabulary again
        serving = (_SERVER + REQUEST_BYTES + grammars) * (self.is_first and self.config.serving)
        linked = _LINKS * (self.config.parallel.world_size > 1)
        return resident + linked + serving + _TOUCHED_LATER + for_images + _PER_LAYER * self._layers + self.tokenizer

    @property
    def tokenizer(self) -> int:
        return PER_TOKENIZER_BYTE * self.inventory.tokenizer_bytes * self.is_first

    @cached_property
    def _layers(self) -> int:
        return sum(self.inventory.blocks[index].items.total() for index in self.blocks)

    @cached_property
    def _cached_width(self) -> int:
        shape = self.inventory.spec
        if shape.mla:
            return shape.mla.kv_lora_rank + shape.mla.qk_rope_head_dim
        return len(self.shard_plan.kv_heads) * (2 * shape.head_dim + -shape.head_dim % PAGE_SIZE)

    def _cached_number(self, on_gpu: bool) -> int:
        mode = self.mode(on_gpu)
        return 1 if self.config.cache.dtype else 2 if mode.is_native else mode.itemsize

    def _attending(self, on_gpu: bool) -> int:
        """The reference path gathers a sequence's keys and values, and makes its scores a chunk at a time."""
        shape = self.inventory.spec
        if self.mode(on_gpu).is_native and not native_attention_obstacle(shape, self.config.cache):
            return 0
        seen = (
            self.sliding_pages * PAGE_SIZE
            if all(shape.is_sliding) and self.sliding_pages
            else self.cache_size.max_model_len
        )
        chunk, heads = chunk_elements(on_gpu), len(self.shard_plan.heads)
        scores = max(heads * seen, min(chunk, heads * seen * self.config.scheduler.max_batched_tokens))
        gathered = seen * self._cached_width * (2 if shape.mla else 1)
        return 3 * FLOAT32_BYTES * scores + (self._cached_number(on_gpu) + 2 * FLOAT32_BYTES) * gathered

    def _logits(self, on_gpu: bool) -> int:
        vocabulary = self.inventory.spec.vocab_size
        rows = max(
            self.config.scheduler.max_logit_rows, min(logit_rows(vocabulary, on_gpu), self.cache_size.max_model_len)
        )
        return FLOAT32_BYTES * vocabulary * (2 * rows + 8)  # and sorting one row for top-p

    def _seeing(self, on_gpu: bool) -> int:
        if not (vision_encoder := self.inventory.spec.vision):
            return 0
        # LLaVA takes all tiles together, and keeps every layer's output.
        tiles, kept = (1, 0) if vision_encoder.pooling else (vision_encoder.max_tiles, vision_encoder.num_layers)
        widths = (
            max(4 * vision_encoder.intermediate_size, 3 * self.inventory.spec.hidden_size)
            + (8 + kept) * vision_encoder.hidden_size
        )
        return self.mode(on_gpu).itemsize * (
            tiles * (vision_encoder.patches + 1) * widths + 3 * vision_encoder.max_tiles * vision_encoder.image_size**2
        )


@cache
def _torch_has_cuda() -> bool:
    """Such a build maps its libraries whether or not there is a GPU."""
    spec = PathFinder.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())
