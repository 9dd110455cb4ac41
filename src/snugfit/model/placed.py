"""A rank's parts, each loaded where the plan put it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import Skeleton
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.interface import LayerCache
from snugfit.model.devices import moved
from snugfit.model.fused import fuse, fuse_experts
from snugfit.model.offload import Disk, Memory
from snugfit.model.prefetch import Fetcher
from snugfit.model.resident import ResidentLoader
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.device_map import Seating
from snugfit.planner.inventory import EMBEDDING, HEAD, TOWER
from snugfit.utils.machine import return_freed_memory
from snugfit.weights import Weight


@dataclass(frozen=True)
class Placed:
    module: Any
    loader: ResidentLoader

    def here(self, value: Any) -> Any:
        return moved(value, self.loader.device, self.loader.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module(self.here(x))


@dataclass(frozen=True)
class PlacedBlock(Placed):
    index: int
    fast: nn.Module  # fused, or else the module itself
    cache: LayerCache
    slides: bool  # and so uses a ring of pages


class PlacedParts:
    def __init__(self, skeleton: Skeleton, seating: Seating, afterwards: ExitStack) -> None:
        self.skeleton, self.seating, self.costs = skeleton, seating, seating.costs
        self.dtype = DTYPES.get(self.costs.settings.compute_dtype or "")  # None is the fast path
        self.disk = None
        if DISK in seating.tiers.values():  # its file is sparse, so room to spare costs nothing
            self.disk = Disk(self.costs.settings.disk_folder, 2 * seating.uses[DISK].total + 2**30, afterwards)
        self.loader = cache(self._loader)
        self.fetcher = None
        if gpu := seating.fetching_gpu and self.loader(seating.fetching_gpu):
            self.fetcher = Fetcher(gpu.kernels, gpu.device, gpu.dtype)
            afterwards.enter_context(self.fetcher.courier)

        ends: tuple[Placed | None, ...] = self._ends() if self.costs.has_ends else (None, None, None)
        self.embedding, self.norm, self.head = ends
        self.rotary = self._loader_of(self.costs.blocks[-1]).rotary()
        self.blocks = [self._block(index) for index in self.costs.blocks]
        self.tower = Placed(self._loader_of(TOWER).tower(), self._loader_of(TOWER)) if TOWER in seating.tiers else None
        if self.fetcher:
            self.fetcher.time_both_ways(self.blocks[0].loader.dtype)
        if self.disk:
            self._read_ahead(self.disk)
        return_freed_memory()

    def _loader_of(self, part: int | str) -> ResidentLoader:
        return self.loader(self.seating.tiers[part])

    def _loader(self, tier: str) -> ResidentLoader:
        on_host = tier in (CPU, DISK)
        dtype = self.dtype or (torch.float32 if on_host else self.skeleton.dtype)
        store = self.disk if tier == DISK else Memory() if on_host else None
        device = torch.device(CPU if on_host else tier)
        kernels = kernels_for(device, dtype, is_stated=bool(self.dtype))
        return ResidentLoader(
            self.skeleton, kernels, device, dtype, self.costs, store, self.fetcher if on_host else None
        )

    def _ends(self) -> tuple[Placed, Placed, Placed]:
        first, last = self._loader_of(EMBEDDING if EMBEDDING in self.seating.tiers else HEAD), self._loader_of(HEAD)
        embedding, head = first.ends(True, first is last)
        return (
            Placed(embedding, first),
            Placed(last.final_norm(), last),
            Placed(head or last.ends(False, True)[1], last),
        )

    def _block(self, index: int) -> PlacedBlock:
        costs, loader = self.costs, self._loader_of(index)
        block = fast = loader.block(index)
        if not (isinstance(loader.store, Disk) or loader.fetcher):  # those give back, or send, one expert at a time
            fuse_experts(block, index, loader)
        if costs.settings.may_fuse:
            fast = fuse(block, index, loader, self.rotary, self._cache(index, 1))
        if self.disk and loader.store is self.disk:
            self.disk.release_all()
            self.disk.release_after(fast, _weights_of(block) if fast is not block else [])
        return_freed_memory()
        slides = bool(costs.ring) and costs.inventory.shape.slides[index]
        pages = costs.ring * costs.room.contexts if slides else costs.room.pages
        return PlacedBlock(block, loader, index, fast, self._cache(index, pages), slides)

    def _cache(self, index: int, pages: int) -> LayerCache:
        shape, loader, stated = self.costs.inventory.shape, self._loader_of(index), self.costs.settings.cache_dtype
        dtype = DTYPES[stated] if stated else loader.kernels.cache_dtype
        if latent := shape.latent:
            return LayerCache.latent(pages, latent.rank + latent.rope_dim, latent.rank, dtype, loader.device)
        empty = LayerCache.empty(len(self.costs.share.kv_heads), pages, shape.head_dim, dtype, loader.device)
        scales = loader.cache_scales(index) if stated else None
        return replace(empty, scales=(float(scales[0].max()), float(scales[1].max()))) if scales else empty

    def _read_ahead(self, disk: Disk) -> None:
        """While one block is computed, the kernel reads the next. The first follows the last."""
        on_disk = [block for block in self.blocks if block.loader.store is disk]
        for block, following in pairwise([*on_disk, *on_disk[:1]]):
            for module in {block.module, block.fast}:
                disk.read_ahead_at(module, _weights_of(following.module, experts=False))


def _weights_of(block: nn.Module, experts: bool = True) -> list[Weight]:
    modules = (module for name, module in block.named_modules() if experts or ".experts." not in name)
    return list(dict.fromkeys(weight for module in modules if isinstance(weight := vars(module).get("stored"), Weight)))
