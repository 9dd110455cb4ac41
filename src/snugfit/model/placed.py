"""Loads a rank's parts of the model, each on the device that the plan chose for it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.config.engine_config import EngineConfig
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
    """A module with the loader of its device. A call first moves the input to that device."""

    module: Any
    loader: ResidentLoader

    def to_device(self, value: Any) -> Any:
        return to_device(value, self.loader.device, self.loader.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module(self.to_device(x))


@dataclass(frozen=True)
class PlacedBlock(PlacedModule):
    index: int
    fast: nn.Module  # the fused block, or `module` if it could not be fused
    cache: KVCache
    is_sliding: bool  # whether its KV cache holds only the sliding-window pages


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
        self.meta_model = meta_model
        self.device_map = device_map
        self.costs = device_map.costs
        self.dtype = DTYPES[config.model.dtype] if config.model.dtype else None  # None is the fast path
        self._loader_on = cache(self._make_loader)  # one for each device

        self.disk = None
        if DISK in device_map.devices.values():
            capacity = 2 * device_map.usage[DISK].total + 2**30  # the file is sparse, so spare capacity costs nothing
            self.disk = DiskStore(config.device.disk_folder, capacity, exit_stack)
        self.prefetcher = None
        if device_map.prefetch_gpu:
            gpu_loader = self._loader_on(device_map.prefetch_gpu)
            self.prefetcher = Prefetcher(gpu_loader.kernels, gpu_loader.device, gpu_loader.dtype)
            exit_stack.enter_context(self.prefetcher.executor)

        self.embedding: PlacedModule | None = None
        self.norm: PlacedModule | None = None
        self.head: PlacedModule | None = None
        if self.costs.has_embedding_and_head:
            self._load_embedding_and_head()
        self.rotary = self._loader_of(self.costs.blocks[-1]).rotary()
        self.blocks = [self._load_block(index) for index in self.costs.blocks]
        self.vision_encoder = None
        if VISION_ENCODER in device_map.devices:
            vision_loader = self._loader_of(VISION_ENCODER)
            self.vision_encoder = PlacedModule(vision_loader.vision_encoder(), vision_loader)

        if self.prefetcher:
            self.prefetcher.measure_min_tokens(self.blocks[0].loader.dtype)
        if self.disk:
            self._read_ahead(self.disk)
        return_freed_memory()

    def _loader_of(self, part: int | str) -> ResidentLoader:
        return self._loader_on(self.device_map.devices[part])

    def _make_loader(self, device_name: str) -> ResidentLoader:
        on_host = device_name in (CPU, DISK)
        device = torch.device(CPU if on_host else device_name)
        default_dtype = torch.float32 if on_host else self.meta_model.dtype
        dtype = self.dtype or default_dtype
        store: MemoryStore | DiskStore | None = None
        if device_name == DISK:
            store = self.disk
        elif on_host:
            store = MemoryStore()
        return ResidentLoader(
            meta_model=self.meta_model,
            kernels=kernels_for(device, dtype, self.dtype is not None, self.slow_paths),
            device=device,
            dtype=dtype,
            config=self.config.model,
            inventory=self.costs.inventory,
            shard_plan=self.costs.shard_plan,
            store=store,
            prefetcher=self.prefetcher if on_host else None,
        )

    def _load_embedding_and_head(self) -> None:
        """The final norm goes with the head. So does the embedding, unless the plan gave it a device."""
        embedding_loader = self._loader_of(EMBEDDING if EMBEDDING in self.device_map.devices else HEAD)
        head_loader = self._loader_of(HEAD)
        embedding = embedding_loader.embedding()
        head = head_loader.head(embedding if embedding_loader is head_loader else None)
        self.embedding = PlacedModule(embedding, embedding_loader)
        self.head = PlacedModule(head, head_loader)
        self.norm = PlacedModule(head_loader.final_norm(), head_loader)

    def _load_block(self, index: int) -> PlacedBlock:
        loader = self._loader_of(index)
        block = loader.block(index)
        fast = block
        obstacles = block_obstacles(self.device_map, self.config, index)
        if loader.kernels.can_fuse and not obstacles.fused_experts:
            fuse_experts(block, index, loader, self.slow_paths)
        if loader.kernels.can_fuse and not obstacles.fused_block:
            fast = fuse(block, index, loader, self.rotary, self._make_cache(index, num_pages=1), self.slow_paths)
        if self.disk and loader.store is self.disk:
            self.disk.release_all()
            # A fused block does not call its layers, so their hooks cannot release their weights.
            self.disk.release_after(fast, _weights_of(block) if fast is not block else [])
        return_freed_memory()

        costs = self.costs
        is_sliding = costs.sliding_pages > 0 and costs.inventory.spec.is_sliding[index]
        num_pages = costs.sliding_pages * costs.cache_size.num_seqs if is_sliding else costs.cache_size.num_pages
        kv_cache = self._make_cache(index, num_pages)
        return PlacedBlock(module=block, loader=loader, index=index, fast=fast, cache=kv_cache, is_sliding=is_sliding)

    def _make_cache(self, index: int, num_pages: int) -> KVCache:
        spec = self.costs.inventory.spec
        loader = self._loader_of(index)
        requested_dtype = self.config.cache.dtype
        dtype = DTYPES[requested_dtype] if requested_dtype else loader.kernels.cache_dtype
        if spec.mla:
            key_dim = spec.mla.kv_lora_rank + spec.mla.qk_rope_head_dim
            return KVCache.for_mla(num_pages, key_dim, spec.mla.kv_lora_rank, dtype, loader.device)

        num_kv_heads = len(self.costs.shard_plan.kv_heads)
        kv_cache = KVCache.empty(num_kv_heads, num_pages, spec.head_dim, dtype, loader.device)
        scales = loader.cache_scales(index) if requested_dtype else None
        if not scales:
            return kv_cache
        k_scale, v_scale = scales
        return replace(kv_cache, scales=(float(k_scale.max()), float(v_scale.max())))

    def _read_ahead(self, disk: DiskStore) -> None:
        """While one block on disk is computed, the operating system reads the next. The first follows the last."""
        on_disk = [block for block in self.blocks if block.loader.store is disk]
        for block, next_block in pairwise(on_disk + on_disk[:1]):
            for module in {block.module, block.fast}:
                disk.read_ahead_at(module, _weights_of(next_block.module, experts=False))


def _weights_of(block: nn.Module, experts: bool = True) -> list[Weight]:
    """Returns each packed weight of the block once."""
    weights = []
    for name, module in block.named_modules():
        if ".experts." in name and not experts:
            continue
        weight = vars(module).get("stored")
        if isinstance(weight, Weight):
            weights.append(weight)
    return list(dict.fromkeys(weights))
