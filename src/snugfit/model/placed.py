"""A rank's parts, each loaded where the plan put it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.config.engine_config import (
    EngineConfig,
)
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.interface import KVCache
from snugfit.model.devices import to_device
from snugfit.model.fused import fuse, fuse_experts
from snugfit.model.offload import DiskStore, MemoryStore
from snugfit.model.prefetch import Prefetcher
from snugfit.model.resident import ResidentLoader
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import EMBEDDING, HEAD, VISION_ENCODER
from snugfit.planner.slow_paths import block_obstacles
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import Weight


@dataclass(frozen=True)
class PlacedModule:
    module: Any
    loader: ResidentLoader

    def to_device(self, value: Any) -> Any:
        return to_device(value, self.loader.device, self.loader.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module(self.to_device(x))


@dataclass(frozen=True)
class PlacedBlock(PlacedModule):
    index: int
    fast: nn.Module  # fused, or else the module itself
    cache: KVCache
    is_sliding: bool  # and so uses a ring of pages


class PlacedModel:
    def __init__(
        self,
        meta_model: MetaModel,
        device_map: DeviceMap,
        config: EngineConfig,
        slow_paths: SlowPathLog,
        exit_stack: ExitStack,
    ) -> None:
        self.config = config
        self.slow_paths = slow_paths
        self.meta_model, self.device_map, self.costs = meta_model, device_map, device_map.costs
        self.dtype = DTYPES.get(self.config.model.dtype or "")  # None is the fast path
        self.disk = None
        if DISK in device_map.devices.values():  # its file is sparse, so room to spare costs nothing
            self.disk = DiskStore(self.config.device.disk_folder, 2 * device_map.usage[DISK].total + 2**30, exit_stack)
        self.loader = cache(self._loader)
        self.prefetcher = None
        if gpu := device_map.prefetch_gpu and self.loader(device_map.prefetch_gpu):
            self.prefetcher = Prefetcher(gpu.kernels, gpu.device, gpu.dtype)
            exit_stack.enter_context(self.prefetcher.courier)

        ends: tuple[PlacedModule | None, ...] = self._ends() if self.costs.has_ends else (None, None, None)
        self.embedding, self.norm, self.head = ends
        self.rotary = self._loader_of(self.costs.blocks[-1]).rotary()
        self.blocks = [self._block(index) for index in self.costs.blocks]
        self.vision_encoder = (
            PlacedModule(self._loader_of(VISION_ENCODER).vision_encoder(), self._loader_of(VISION_ENCODER))
            if VISION_ENCODER in device_map.devices
            else None
        )
        if self.prefetcher:
            self.prefetcher.time_both_ways(self.blocks[0].loader.dtype)
        if self.disk:
            self._read_ahead(self.disk)
        return_freed_memory()

    def _loader_of(self, part: int | str) -> ResidentLoader:
        return self.loader(self.device_map.devices[part])

    def _loader(self, tier: str) -> ResidentLoader:
        on_host = tier in (CPU, DISK)
        dtype = self.dtype or (torch.float32 if on_host else self.meta_model.dtype)
        store = self.disk if tier == DISK else MemoryStore() if on_host else None
        device = torch.device(CPU if on_host else tier)
        kernels = kernels_for(device, dtype, bool(self.dtype), self.slow_paths)
        return ResidentLoader(
            meta_model=self.meta_model,
            kernels=kernels,
            device=device,
            dtype=dtype,
            config=self.config.model,
            inventory=self.costs.inventory,
            shard_plan=self.costs.shard_plan,
            store=store,
            prefetcher=self.prefetcher if on_host else None,
        )

    def _ends(self) -> tuple[PlacedModule, PlacedModule, PlacedModule]:
        first, last = (
            self._loader_of(EMBEDDING if EMBEDDING in self.device_map.devices else HEAD),
            self._loader_of(HEAD),
        )
        embedding, head = first.ends(True, first is last)
        return (
            PlacedModule(embedding, first),
            PlacedModule(last.final_norm(), last),
            PlacedModule(head or last.ends(False, True)[1], last),
        )

    def _block(self, index: int) -> PlacedBlock:
        costs, loader = self.costs, self._loader_of(index)
        block = fast = loader.block(index)
        obstacles = block_obstacles(self.device_map, self.config, index)
        if loader.kernels.can_fuse and not obstacles.fused_experts:
            fuse_experts(block, index, loader, self.slow_paths)
        if loader.kernels.can_fuse and not obstacles.fused_block:
            fast = fuse(block, index, loader, self.rotary, self._cache(index, 1), self.slow_paths)
        if self.disk and loader.store is self.disk:
            self.disk.release_all()
            self.disk.release_after(fast, _weights_of(block) if fast is not block else [])
        return_freed_memory()
        slides = bool(costs.sliding_pages) and costs.inventory.spec.is_sliding[index]
        pages = costs.sliding_pages * costs.cache_size.num_seqs if slides else costs.cache_size.num_pages
        return PlacedBlock(block, loader, index, fast, self._cache(index, pages), slides)

    def _cache(self, index: int, pages: int) -> KVCache:
        shape, loader, stated = self.costs.inventory.spec, self._loader_of(index), self.config.cache.dtype
        dtype = DTYPES[stated] if stated else loader.kernels.cache_dtype
        if latent := shape.mla:
            return KVCache.for_mla(
                pages, latent.kv_lora_rank + latent.qk_rope_head_dim, latent.kv_lora_rank, dtype, loader.device
            )
        empty = KVCache.empty(len(self.costs.shard_plan.kv_heads), pages, shape.head_dim, dtype, loader.device)
        scales = loader.cache_scales(index) if stated else None
        return replace(empty, scales=(float(scales[0].max()), float(scales[1].max()))) if scales else empty

    def _read_ahead(self, disk: DiskStore) -> None:
        """While one block is computed, the kernel reads the next. The first follows the last."""
        on_disk = [block for block in self.blocks if block.loader.store is disk]
        for block, following in pairwise([*on_disk, *on_disk[:1]]):
            for module in {block.module, block.fast}:
                disk.read_ahead_at(module, _weights_of(following.module, experts=False))


def _weights_of(block: nn.Module, experts: bool = True) -> list[Weight]:
    modules = (module for name, module in block.named_modules() if experts or ".experts." not in name)
    return list(dict.fromkeys(weight for module in modules if isinstance(weight := vars(module).get("stored"), Weight)))
