"""The options of a run, checked and resolved. A module takes only the config that it needs."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugfit.config.constants import DEFAULT_IMAGE_PIXELS, MAX_BATCHED_TOKENS

DEFAULT_NUM_SEQS = 16
GPU_SERVER_NUM_SEQS = 256


def default_disk_folder() -> Path:
    """Where weights are offloaded to. The temporary folder would not do, since it may itself be in memory."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(cache_home, "snugfit").expanduser()


@dataclass(frozen=True)
class ModelConfig:
    """How the model is loaded and computed. Dtypes have their safetensors names."""

    dtype: str | None = None  # None is the fast path
    load_in_bits: int | None = None  # that a float model is rounded to as it loads
    round_activations: bool = False
    exact_activations: bool = False  # with neither, a GPU rounds them where that gives it 8-bit tensor cores
    max_image_pixels: int = DEFAULT_IMAGE_PIXELS
    enforce_eager: bool = False


@dataclass(frozen=True)
class DeviceConfig:
    """Which devices may hold the model. Memory is in bytes, and None is whatever is free."""

    name: str = "auto"  # or cpu, cuda or cuda:N
    gpu_memory: tuple[int, ...] | None = None
    cpu_memory: int | None = None
    gpu_memory_utilization: float | None = None
    cpu_offload_gb: float = 0
    max_gpu_blocks: int | None = None
    cpu_moe: bool = False  # all routed experts stay off the GPUs
    n_cpu_moe: int = 0  # those of this many first blocks do
    disk: bool = False
    disk_folder: Path = field(default_factory=default_disk_folder)


@dataclass(frozen=True)
class CacheConfig:
    """What is asked of the KV cache. The planner settles its size."""

    dtype: str | None = None  # None is the kernels' choice
    max_model_len: int | None = None  # None is the longest that fits
    num_seqs: int = 1  # sequences that the KV cache holds at full length
    enable_prefix_caching: bool = True


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits of one step."""

    max_num_seqs: int = DEFAULT_NUM_SEQS
    max_batched_tokens: int = MAX_BATCHED_TOKENS  # the token budget
    num_draft_tokens: int = 0  # for each sequence; 0 turns speculative decoding off, unless it is automatic
    auto_draft_tokens: bool = False  # whether the engine may draft, by prompt lookup or an MTP layer, where that pays
    # Whether the planner may raise each limit, since the user has not stated it.
    auto_num_seqs: bool = False
    auto_batched_tokens: bool = False

    @property
    def max_logit_rows(self) -> int:
        """How many tokens of a step may get logits for sampling, draft tokens included."""
        return max(self.max_num_seqs, 1 + self.num_draft_tokens)


@dataclass(frozen=True)
class ParallelConfig:
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


@dataclass(frozen=True)
class EngineConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    scheduler: SchedulerConfig = SchedulerConfig(auto_draft_tokens=True, auto_num_seqs=True, auto_batched_tokens=True)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    draft_model: str | None = None
    lora_modules: tuple[tuple[str, str], ...] = ()  # each adapter's name and path
    serving: bool = False  # a server's memory is planned too

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "EngineConfig":
        """Rebuilds a config from the JSON that a worker process is sent."""
        device = values["device"] | {"disk_folder": Path(values["device"]["disk_folder"])}
        if device["gpu_memory"] is not None:
            device["gpu_memory"] = tuple(device["gpu_memory"])
        return cls(
            model=ModelConfig(**values["model"]),
            device=DeviceConfig(**device),
            cache=CacheConfig(**values["cache"]),
            scheduler=SchedulerConfig(**values["scheduler"]),
            parallel=ParallelConfig(**values["parallel"]),
            draft_model=values["draft_model"],
            lora_modules=tuple((name, path) for name, path in values["lora_modules"]),
            serving=values["serving"],
        )
