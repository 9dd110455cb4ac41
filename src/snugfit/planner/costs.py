"""All that one rank needs beside its weights: the cache, scratch, pictures and the process itself."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.config.constants import (
    FLOAT,
    LONGEST_IMAGE_SIDE,
    MIB,
    PAGE,
    REQUEST_BYTES,
    STEP_TOKENS,
    chunk_elements,
    logit_rows,
    pages_for,
)
from snugfit.config.settings import Settings
from snugfit.planner.inventory import EMBEDDING, HEAD, TOWER, Inventory
from snugfit.planner.sharding import Share, share_out
from snugfit.planner.sizes import Mode, Size, embedding_size, head_size, part_size

PartName = int | str  # a block's index, or one of the parts around the blocks

# Measured by benchmarks/plan.py, but for those of CUDA.
_IMPORTED = 352 * MIB  # Python, torch and transformers
_TOUCHED_LATER = 34 * MIB  # their code that a run reaches, and freed memory that the allocator keeps
_CUDA_LIBRARIES, _CUDA_ON_HOST = 400 * MIB, 640 * MIB
_PER_LAYER = 6 * 2**10  # the Python objects of one layer, in the skeleton and again in the model
_LINKS = 20 * MIB  # to other ranks
_PICTURE_CODE = 16 * MIB
_SERVER, _PER_GRAMMAR = 40 * MIB, 4 * MIB  # its libraries, and the state of an answer under a schema
PER_TOKENIZER_BYTE = 19
_PER_PIXEL = 8  # a decoded picture, and one copy


@dataclass(frozen=True)
class Room:
    """What the cache holds."""

    context: int
    contexts: int

    @property
    def pages(self) -> int:
        return pages_for(self.context) * self.contexts

    def ring(self, window: int, step_tokens: int) -> int:
        """The pages that one sequence uses in turn in a sliding layer, or 0 where that would save nothing."""
        pages = pages_for(window + step_tokens) + 1
        return pages if window and pages < pages_for(self.context) else 0


@dataclass(frozen=True)
class Costs:
    inventory: Inventory
    settings: Settings
    room: Room
    share: Share
    blocks: range
    has_ends: bool  # the embedding and the head
    is_first: bool  # the rank that reads text and pictures

    @cached_property
    def parts(self) -> list[PartName]:
        """In the order in which they leave a full device. An embedding is only looked up, and loses least."""
        embedding = [EMBEDDING] * (self.has_ends and self.inventory.head is not None)
        tower = [TOWER] * (self.is_first and self.inventory.tower is not None)
        return [*embedding, *self.blocks, *tower, *[HEAD] * self.has_ends]

    @cached_property
    def draft(self) -> "Costs | None":
        if not (self.is_first and (own := self.inventory.draft)):
            return None
        alone = replace(self.settings, tensor_parallel_size=1, pipeline_parallel_size=1, disk=False, draft_model=None)
        alone = replace(alone, load_in_4bit=False, load_in_8bit=False)
        return Costs(own, alone, self.room, share_out(own, [1], [1])[0], range(own.shape.layers), True, False)

    @property
    def logit_rows(self) -> int:
        """That a step may make."""
        return max(self.settings.sequences, 1 + self.settings.guesses)

    @property
    def step_tokens(self) -> int:
        return max(STEP_TOKENS, self.settings.sequences)

    @property
    def ring(self) -> int:
        return self.room.ring(self.inventory.shape.window, self.step_tokens)

    def mode(self, on_gpu: bool) -> Mode:
        dtype = self.settings.compute_dtype
        if dtype is None and not on_gpu:
            return Mode(on_gpu, True, FLOAT)
        return Mode(on_gpu, False, DTYPE_BITS[dtype or self.inventory.dtype] // 8)

    def size(self, part: PartName, on_gpu: bool) -> Size:
        inventory, mode = self.inventory, self.mode(on_gpu)
        if isinstance(part, int):
            return part_size(inventory, inventory.blocks[part], self.share, mode)
        if part == TOWER and inventory.tower:
            return part_size(inventory, inventory.tower, self.share, mode)
        size = (head_size if part == HEAD else embedding_size)(inventory, self.share, mode)
        if part != HEAD or not self.draft:
            return size
        drafts = [self.draft.size(own, on_gpu) for own in self.draft.parts]
        held, loading = sum(s.movable + s.pinned + s.derived for s in drafts), max(s.loading for s in [size, *drafts])
        return replace(size, pinned=size.pinned + held, loading=loading)

    def cache(self, part: PartName, on_gpu: bool) -> int:
        if not isinstance(part, int):
            return sum(self.draft.cache(own, on_gpu) for own in self.draft.blocks) if self.draft and part == HEAD else 0
        ring = self.inventory.shape.slides[part] and self.ring
        return (ring * self.room.contexts or self.room.pages) * PAGE * self._cached_width * self._cached_number(on_gpu)

    def is_fused(self, on_gpu: bool) -> bool:
        """Whether blocks run as one native call. They do not, if one of their layers has no native kernel."""
        inventory, settings = self.inventory, self.settings
        is_whole = settings.may_fuse
        is_packed = inventory.schemes and not self.size(self.blocks[-1], on_gpu).dequantizing
        is_whole &= not (settings.round_activations and any(scheme.activations for scheme in inventory.schemes))
        is_whole &= not (any(inventory.shape.routes) and (settings.disk or settings.gpu_memory))
        return bool(self.mode(on_gpu).is_native and inventory.shape.family.plain_block and is_whole and is_packed)

    def step(self, on_gpu: bool) -> int:
        """The activations of a full step, at their widest."""
        shape, share, number = self.inventory.shape, self.share, self.mode(on_gpu).number
        tokens = min(self.step_tokens, self.room.pages * PAGE)
        qkv = (len(share.heads) + 2 * len(share.kv_heads)) * shape.head_dim
        if shape.latent:
            qkv = len(share.heads) * (self._cached_width + shape.head_dim)
        inner = max(
            len(share.inner) * (not all(shape.routes)), len(share.shared_inner), shape.expert_inner * any(shape.routes)
        )
        if self.is_fused(on_gpu):
            routed = (2 * inner + 2 * shape.hidden) * any(shape.routes)
            return int(tokens * FLOAT * (max(2 * inner, qkv) + 0.4 * inner + qkv + 4 * shape.hidden + routed))
        widest = max(4 * qkv * number, 4 * inner * number, 4 * shape.hidden * FLOAT)
        dequantizing = max(self.size(part, on_gpu).dequantizing for part in {self.blocks[0], self.blocks[-1]})
        return tokens * (widest + 5 * shape.hidden * number) + max(dequantizing, self._attending(on_gpu))

    def beyond_step(self, part: PartName, on_gpu: bool) -> int:
        """Scratch that the head or the tower needs, where that of a step is not enough."""
        if part not in (HEAD, TOWER):
            return 0
        own = (self._logits if part == HEAD else self._seeing)(on_gpu) + self.size(part, on_gpu).dequantizing
        own += self.draft.step(on_gpu) if self.draft and part == HEAD else 0
        return own if self.is_fused(on_gpu) else max(0, own - self.step(on_gpu))  # native buffers are never freed

    def features(self, on_gpu: bool) -> int:
        """Of the pictures that one step reaches."""
        tokens = min(self.room.pages * PAGE, 2 * (self.inventory.shape.image_tokens + self.step_tokens))
        return tokens * self.inventory.shape.hidden * self.mode(on_gpu).number

    def picture(self) -> int:
        """Decoding the largest, or cutting it into tiles."""
        if not (self.is_first and (tower := self.inventory.shape.tower)):
            return 0
        shrunk = min(self.settings.max_image_pixels, LONGEST_IMAGE_SIDE**2)
        tiling = 3 * tower.tiles * tower.side**2 * 3 * FLOAT + 16 * shrunk
        return max(_PER_PIXEL * self.settings.max_image_pixels, tiling)

    def overhead(self, has_gpu: bool) -> int:
        """Of the process, on the host."""
        cuda = _CUDA_LIBRARIES * (has_gpu or _torch_has_cuda()) + _CUDA_ON_HOST * has_gpu
        return self.overhead_from(_IMPORTED + cuda + _PER_LAYER * self._layers)

    def overhead_from(self, resident: int) -> int:
        """Of a process that holds this much as it starts to load."""
        for_pictures = _PICTURE_CODE * (TOWER in self.parts)
        grammars = _PER_GRAMMAR * self.settings.sequences + self.tokenizer  # they hold the vocabulary again
        serving = (_SERVER + REQUEST_BYTES + grammars) * (self.is_first and self.settings.serving)
        linked = _LINKS * (self.settings.ranks > 1)
        return resident + linked + serving + _TOUCHED_LATER + for_pictures + _PER_LAYER * self._layers + self.tokenizer

    @property
    def tokenizer(self) -> int:
        return PER_TOKENIZER_BYTE * self.inventory.tokenizer_bytes * self.is_first

    @cached_property
    def _layers(self) -> int:
        return sum(self.inventory.blocks[index].items.total() for index in self.blocks)

    @cached_property
    def _cached_width(self) -> int:
        shape = self.inventory.shape
        if shape.latent:
            return shape.latent.rank + shape.latent.rope_dim
        return len(self.share.kv_heads) * (2 * shape.head_dim + -shape.head_dim % PAGE)

    def _cached_number(self, on_gpu: bool) -> int:
        mode = self.mode(on_gpu)
        return 1 if self.settings.cache_dtype else 2 if mode.is_native else mode.number

    def _attending(self, on_gpu: bool) -> int:
        """The reference path gathers a sequence's keys and values, and makes its scores a chunk at a time."""
        shape = self.inventory.shape
        if self.mode(on_gpu).is_native and not (shape.latent or self.settings.cache_dtype):
            return 0
        seen = self.ring * PAGE if all(shape.slides) and self.ring else self.room.context
        chunk, heads = chunk_elements(on_gpu), len(self.share.heads)
        scores = max(heads * seen, min(chunk, heads * seen * self.step_tokens))
        gathered = seen * self._cached_width * (2 if shape.latent else 1)
        return 3 * FLOAT * scores + (self._cached_number(on_gpu) + 2 * FLOAT) * gathered

    def _logits(self, on_gpu: bool) -> int:
        vocabulary = self.inventory.shape.vocabulary
        rows = max(self.logit_rows, min(logit_rows(vocabulary, on_gpu), self.room.context))
        return FLOAT * vocabulary * (2 * rows + 8)  # and sorting one row for top-p

    def _seeing(self, on_gpu: bool) -> int:
        if not (tower := self.inventory.shape.tower):
            return 0
        # LLaVA takes all tiles together, and keeps every layer's output.
        tiles, kept = (1, 0) if tower.pooling else (tower.tiles, tower.layers)
        widths = max(4 * tower.inner, 3 * self.inventory.shape.hidden) + (8 + kept) * tower.hidden
        return self.mode(on_gpu).number * (tiles * (tower.patches + 1) * widths + 3 * tower.tiles * tower.side**2)


@cache
def _torch_has_cuda() -> bool:
    """Such a build maps its libraries whether or not there is a GPU."""
    spec = PathFinder.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())
