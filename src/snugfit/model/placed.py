"""Loads a rank's parts of the model, each on the device that the plan chose for it."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from snugfit.architectures.attention import set_handler
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.spec import AttentionSpec
from snugfit.config.engine_config import EngineConfig
from snugfit.distributed.group import ProcessGroup
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.kernels.bfloat16 import dtype_without_bfloat16, lacks_bfloat16
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.interface import KVCache
from snugfit.model.adapters.loading import AdapterLoader
from snugfit.model.attention import PagedAttention
from snugfit.model.blocks import FusedModule, PlacedBlock
from snugfit.model.forward_context import ForwardContext
from snugfit.model.fused import FusedBlock, fuse, fuse_experts
from snugfit.model.loader import LookUp
from snugfit.model.mixers import MixerInstaller
from snugfit.model.mla import keep_kv_compressed
from snugfit.model.offload import DiskStore, MemoryStore
from snugfit.model.parallel import Collectives
from snugfit.model.prefetch import PrefetchedLinear, Prefetcher
from snugfit.model.resident import ResidentLoader
from snugfit.model.snapshots import SnapshotStore
from snugfit.model.split_experts import SplitExperts, can_stream
from snugfit.model.vision import ImageEncoder
from snugfit.planner.budgets import CPU, DISK
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import EMBEDDING, HEAD, VISION_ENCODER
from snugfit.planner.slow_paths import block_obstacles, host_experts_obstacle
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.slow_path_log import SlowPathLog
from snugfit.weights import Weight


class PlacedModel:
    def __init__(
        self,
        meta_model: MetaModel,
        device_map: DeviceMap,
        config: EngineConfig,
        group: ProcessGroup,
        slow_paths: SlowPathLog,
        exit_stack: ExitStack,
        vocabulary_of: "PlacedModel | None" = None,
    ) -> None:
        """It takes its embedding and its output layer from `vocabulary_of`, if that is given."""
        self.config = config
        self.slow_paths = slow_paths
        self.meta_model = meta_model
        self.device_map = device_map
        self.costs = device_map.costs
        self.spec = self.costs.inventory.spec
        self.context = ForwardContext(meta_model.model.config)
        self.dtype = DTYPES[config.model.dtype] if config.model.dtype else None  # None is the fast path
        self.gpu_dtype = self.dtype or self._default_gpu_dtype(group)
        self.collectives = Collectives(group, self.gpu_dtype, self.dtype or torch.float32)
        self._loader_on = cache(self._make_loader)  # one for each device

        self.disk = None
        if device_map.uses_disk:
            capacity = 2 * device_map.usage[DISK].total + 2**30  # the file is sparse, so spare capacity costs nothing
            self.disk = DiskStore(config.device.disk_folder, capacity, exit_stack)
        self.prefetcher = None
        if device_map.prefetch_gpu:
            self.prefetcher = self._make_prefetcher(device_map.prefetch_gpu, exit_stack)
        # Offloaded experts are streamed to the GPU of their block.
        gpus = {device_map.devices[index] for index in device_map.offloaded_experts}
        self.expert_prefetchers = {gpu: self._make_prefetcher(gpu, exit_stack) for gpu in gpus}

        # The code around the blocks runs with the output layer, or on a later stage with its last block.
        self.home = self._loader_of(HEAD if self.costs.has_embedding_and_head else self.costs.blocks[-1])
        self.tables: dict[str, LookUp] = {}  # this rank's rows of those outside the blocks
        self.head: nn.Module | None = None
        if vocabulary_of:
            self.tables[meta_model.embedding_name] = vocabulary_of.tables[vocabulary_of.meta_model.embedding_name]
            self.head = vocabulary_of.head
        elif self.costs.has_embedding_and_head:
            self._load_tables_and_head()
        self.can_rewind = not self.spec.general_reason
        self._kv_caches: dict[tuple[int, str], KVCache] = {}  # by block and attention module
        self._mixer_installer = MixerInstaller(self.context, slow_paths)
        self.blocks = [self._load_block(index) for index in self.costs.blocks]
        self.snapshots = SnapshotStore(self.costs, self._sliding_caches(), self.context)
        self.image_encoder = None
        if VISION_ENCODER in device_map.devices:
            self.image_encoder = ImageEncoder(self._loader_of(VISION_ENCODER))

        for prefetcher in (self.prefetcher, *self.expert_prefetchers.values()):
            if prefetcher and prefetcher.layers:
                prefetcher.measure_min_tokens(self._loader_on(CPU).dtype)
        if self.disk:
            self._read_ahead(self.disk)
        return_freed_memory()

    def _default_gpu_dtype(self, group: ProcessGroup) -> torch.dtype:
        """All ranks choose alike, since they exchange hidden states."""
        if self.meta_model.dtype != torch.bfloat16:
            return self.meta_model.dtype
        names = {self.device_map.prefetch_gpu or CPU, *self.device_map.devices.values()} - {DISK}
        if not any(group.all_gather_object(any(lacks_bfloat16(torch.device(name)) for name in names))):
            return torch.bfloat16
        return dtype_without_bfloat16(self.meta_model.checkpoint.folder, self.slow_paths)

    def _sliding_caches(self) -> list[KVCache]:
        """Each once, though blocks with shared KV have the same."""
        attentions = [attention for block in self.blocks for attention in block.attentions if attention.is_sliding]
        return list({id(attention.cache): attention.cache for attention in attentions}.values())

    def _loader_of(self, part: int | str) -> ResidentLoader:
        return self._loader_on(self.device_map.devices[part])

    def _make_prefetcher(self, gpu: str, exit_stack: ExitStack) -> Prefetcher:
        loader = self._loader_on(gpu)
        prefetcher = Prefetcher(loader.kernels, loader.device, loader.dtype)
        exit_stack.enter_context(prefetcher.executor)
        return prefetcher

    def _make_loader(self, device_name: str) -> ResidentLoader:
        on_host = device_name in (CPU, DISK)
        device = torch.device(CPU if on_host else device_name)
        default_dtype = torch.float32 if on_host else self.gpu_dtype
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
            collectives=self.collectives,
            store=store,
            adapters=AdapterLoader(self.meta_model, device, dtype, self.context.adapters),
            prefetcher=self.prefetcher if on_host else None,
        )

    def _load_tables_and_head(self) -> None:
        """An embedding that is tied to the head lies with it."""
        meta_model = self.meta_model
        is_tied = self.costs.inventory.head is None
        for name in meta_model.outer_tables:
            loader = self._loader_of(HEAD if is_tied and name == meta_model.embedding_name else EMBEDDING)
            num_rows = meta_model.entries[f"{name}.weight"].shape[0]
            self.tables[name] = loader.table(name, self.costs.shard_plan.vocab(num_rows))
        self.head = self.home.head(self.tables[meta_model.embedding_name])

    def _load_block(self, index: int) -> PlacedBlock:
        loader = self._loader_of(index)
        spec = self.spec.blocks[index]
        offloaded = self.device_map.offloaded_experts.get(index)
        block = loader.block(index, offloaded.num_experts if offloaded else 0)
        attentions = [self._add_paged_attention(block, index, attention) for attention in spec.attentions]
        scans = [self._mixer_installer.install(block, index, mixer, loader) for mixer in spec.mixers]
        if any(mixer.has_state and not found for mixer, found in zip(spec.mixers, scans, strict=True)):
            self.can_rewind = False

        fused: FusedBlock | FusedModule | None = None
        obstacles = block_obstacles(self.device_map, self.config, index)
        if loader.kernels.can_fuse and not obstacles.fused_experts:
            fuse_experts(block, index, loader, self.slow_paths)
        if loader.kernels.can_fuse and not obstacles.fused_block and all(scans):
            fused = self._fuse(block, index, (attentions or scans)[0], loader)
        if offloaded:  # only now, since the check of a fused block knows the GPU's experts alone
            self._add_offloaded_experts(block, index)
        loader.kernels.finish(block)
        if self.disk and loader.store is self.disk:
            self.disk.release_all()
            if isinstance(fused, FusedBlock):  # it does not call its layers, so their hooks cannot release weights
                fused = FusedModule(fused)
                self.disk.release_after(fused, _weights_of(block))
        return_freed_memory()

        loaders = [self.home, *map(self._loader_of, self.costs.blocks)]
        is_at_home = all(other.device == loader.device for other in loaders) and loader.dtype == torch.float32
        return PlacedBlock(index, block, fused, attentions, loader, self.context, is_at_home)

    def _add_offloaded_experts(self, block: nn.Module, index: int) -> None:
        num_experts, device = self.device_map.offloaded_experts[index]
        moe = self.spec.blocks[index].moe
        assert moe
        loader = replace(self._loader_on(device), prefetcher=None)
        on_host = loader.offloaded_experts(index, moe.name, num_experts)
        if not host_experts_obstacle(self.device_map, self.config, index):
            fuse_experts(on_host, index, loader, self.slow_paths)

        prefetcher = None
        if can_stream(on_host):
            prefetcher = self.expert_prefetchers[self.device_map.devices[index]]
        else:
            self.slow_paths.report(
                "In prefill, offloaded experts stay on the CPU: their layers are not plain matrices."
            )
        on_gpu: Any = block.get_submodule(moe.name)
        split = SplitExperts(on_gpu, on_host, loader.dtype, prefetcher)
        on_gpu.fused = split
        if isinstance(loader.store, DiskStore) and split.streamed:
            for layer in split.streamed.modules():
                if isinstance(layer, PrefetchedLinear):  # it does not call the host's layer, which has the hook
                    loader.store.release_after(layer, [layer.stored])

    def _fuse(self, block: nn.Module, index: int, mixer: Any, loader: ResidentLoader) -> FusedBlock | None:
        """The check runs on a cache of one page, so that it touches none of the real one's memory."""
        with ExitStack() as exit_stack:
            if isinstance(mixer, PagedAttention):
                exit_stack.callback(setattr, mixer, "cache", mixer.cache)
                mixer.cache = self._make_cache(index, mixer.spec, num_pages=1)
            return fuse(block, index, mixer, loader, self.slow_paths)

    def _add_paged_attention(self, block: nn.Module, index: int, spec: AttentionSpec) -> PagedAttention:
        costs = self.costs
        owner = (self.device_map.kv_owner(index, spec), spec.name)
        if owner not in self._kv_caches:
            self._kv_caches[owner] = self._make_cache(index, spec, costs.num_pages(spec))
        kernels = self._loader_of(index).kernels
        attention = PagedAttention(spec, index, kernels, self._kv_caches[owner], costs.is_sliding(spec), self.context)

        module: Any = block.get_submodule(spec.name)
        set_handler(module, attention)
        if spec.mla:
            attention.mla = module.kv_b_proj
            keep_kv_compressed(module)
        return attention

    def _make_cache(self, index: int, spec: AttentionSpec, num_pages: int) -> KVCache:
        loader = self._loader_of(index)
        requested_dtype = self.config.cache.dtype
        dtype = DTYPES[requested_dtype] if requested_dtype else loader.kernels.cache_dtype
        if spec.mla:
            key_dim = spec.mla.kv_lora_rank + spec.mla.qk_rope_head_dim
            return KVCache.for_mla(num_pages, key_dim, spec.mla.kv_lora_rank, dtype, loader.device)

        num_kv_heads = len(self.costs.shard_plan.kv_heads(self.spec.blocks[index], spec))
        kv_cache = KVCache.empty(num_kv_heads, num_pages, spec.head_dim, dtype, loader.device)
        source = index if spec.kv_source is None else spec.kv_source
        scales = loader.cache_scales(f"{self.meta_model.block_names[source]}.{spec.name}") if requested_dtype else None
        if not scales:
            return kv_cache
        k_scale, v_scale = scales
        return replace(kv_cache, scales=(float(k_scale.max()), float(v_scale.max())))

    def _read_ahead(self, disk: DiskStore) -> None:
        """While one block on disk is computed, the operating system reads the next. The first follows the last."""
        on_disk = [block for block in self.blocks if block.loader.store is disk]
        for block, next_block in pairwise(on_disk + on_disk[:1]):
            for module in (block.module, block.fused):
                if isinstance(module, nn.Module):
                    disk.read_ahead_at(module, _weights_of(next_block.module, experts=False))


def _weights_of(block: nn.Module, experts: bool = True) -> list[Weight]:
    """Returns each packed weight of the block once."""
    weights = []
    for name, module in block.named_modules():
        if ".experts." in f".{name}" and not experts:
            continue
        weight = vars(module).get("stored")
        if isinstance(weight, Weight):
            weights.append(weight)
    return list(dict.fromkeys(weights))
