"""The memory options as users give them, which are the same for every command that runs a model."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snugfit.config.constants import DEFAULT_IMAGE_PIXELS, MAX_BATCHED_TOKENS
from snugfit.config.engine_config import (
    DEFAULT_NUM_SEQS,
    CacheConfig,
    DeviceConfig,
    EngineConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    default_disk_folder,
)
from snugfit.config.lora_modules import LoraModules, parse_lora_modules
from snugfit.utils.errors import InputError, require_min
from snugfit.utils.units import parse_sizes

log = logging.getLogger(__name__)

Size = str | float
MAX_SEQUENCES = 4096
MAX_RANKS = 1024
_MAX_STEP_TOKENS = 2**20
_DEFAULT_DRAFT_TOKENS = 3
_MAX_DRAFT_TOKENS = 15
_DTYPES = {
    "auto": None,
    **dict.fromkeys(["float32", "float", "fp32"], "F32"),
    **dict.fromkeys(["bfloat16", "bf16"], "BF16"),
    **dict.fromkeys(["float16", "half", "fp16"], "F16"),
}
_CACHE_DTYPES = {"auto": None, "fp8": "F8_E4M3", "fp8_e4m3": "F8_E4M3"}
_LENGTH_UNITS = {"": 1, "k": 1000, "K": 1024}  # as in vLLM


@dataclass(frozen=True)
class Settings:
    """Each field is a flag, and a keyword of `snugfit.load`. docs/memory.md explains them."""

    gpu_memory: Size | Sequence[Size] | None = None
    cpu_memory: Size | None = None
    disk: bool = False
    disk_cache_dir: str | os.PathLike[str] | None = None
    max_model_len: int | str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_image_pixels: int = DEFAULT_IMAGE_PIXELS
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    kv_cache_dtype: str = "auto"
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    gpu_memory_utilization: float | None = None
    cpu_offload_gb: float = 0
    gpu_layers: int | Sequence[int] | None = None
    cpu_moe: bool = False
    n_cpu_moe: int = 0
    auto_devices: bool = False
    cache_max_entry_count: float | None = None
    device: str = "auto"
    dtype: object = "auto"
    enforce_eager: bool = False
    speculate: int | None = None
    draft_model: str | os.PathLike[str] | None = None
    round_activations: bool | None = None
    lora_modules: LoraModules = ()
    serving: bool = False  # `serve` and `plan --for serve` set it

    def resolve(self) -> EngineConfig:
        """Checks every option. Each command calls it once, at its entry."""
        config = EngineConfig(
            model=self._model_config(),
            device=self._device_config(),
            cache=self._cache_config(),
            scheduler=self._scheduler_config(),
            parallel=self._parallel_config(),
            draft_model=os.fspath(self.draft_model) if self.draft_model else None,
            lora_modules=parse_lora_modules(self.lora_modules),
            serving=bool(self.serving),
        )
        if config.scheduler.max_num_seqs > MAX_SEQUENCES or config.parallel.world_size > MAX_RANKS:
            raise InputError(f"The limits are {MAX_SEQUENCES:,} for --max-num-seqs, and {MAX_RANKS:,} ranks.")
        if self.auto_devices:
            _note_unneeded("--auto-devices", "every run is planned over all devices")
        if self.cache_max_entry_count is not None:
            _note_unneeded("--cache-max-entry-count", "--max-model-len and --max-num-seqs size the KV cache")
        return config

    def _model_config(self) -> ModelConfig:
        require_min(1, max_image_pixels=self.max_image_pixels)
        dtype = str(self.dtype).lower().removeprefix("torch.")
        if dtype not in _DTYPES:
            raise InputError(f"--dtype {dtype}: choose auto, float32, bfloat16 or float16.")
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("Give --load-in-4bit or --load-in-8bit, not both.")
        load_in_bits = None
        if self.load_in_4bit:
            load_in_bits = 4
        elif self.load_in_8bit:
            load_in_bits = 8
        return ModelConfig(
            dtype=_DTYPES[dtype],
            load_in_bits=load_in_bits,
            round_activations=bool(self.round_activations),
            exact_activations=self.round_activations is False,
            max_image_pixels=self.max_image_pixels,
            enforce_eager=bool(self.enforce_eager),
        )

    def _device_config(self) -> DeviceConfig:
        name = str(self.device).lower()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
            raise InputError(f"--device {self.device}: choose auto, cpu, cuda or cuda:N.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise InputError(
                f"--gpu-memory-utilization {self.gpu_memory_utilization}: give a fraction above 0, up to 1."
            )
        if not 0 <= self.cpu_offload_gb < 2**20:
            raise InputError(f"--cpu-offload-gb {self.cpu_offload_gb}: give a number of GiB, 0 or more.")
        if self.disk_cache_dir and not self.disk:
            raise InputError("--disk-cache-dir needs --disk.")

        gpu_memory = None
        if self.gpu_memory is not None:
            gpu_memory = tuple(parse_sizes(self.gpu_memory, "--gpu-memory"))
        if name == "cpu" and any(gpu_memory or ()):
            raise InputError("--gpu-memory cannot go with --device cpu.")

        cpu_memory = None
        if self.cpu_memory is not None:
            cpu_memory = parse_sizes(self.cpu_memory, "--cpu-memory", max_count=1)[0]
        max_gpu_blocks = self._max_gpu_blocks()
        if cpu_memory == 0 and (self.cpu_offload_gb or max_gpu_blocks is not None):
            raise InputError("--cpu-memory 0 forbids offload, so it cannot go with --gpu-layers or --cpu-offload-gb.")
        require_min(0, n_cpu_moe=self.n_cpu_moe)
        if cpu_memory == 0 and (self.cpu_moe or self.n_cpu_moe):
            raise InputError("--cpu-memory 0 forbids offload, so it cannot go with --cpu-moe or --n-cpu-moe.")

        return DeviceConfig(
            name=name,
            gpu_memory=gpu_memory,
            cpu_memory=cpu_memory,
            gpu_memory_utilization=self.gpu_memory_utilization,
            cpu_offload_gb=self.cpu_offload_gb,
            max_gpu_blocks=max_gpu_blocks,
            cpu_moe=bool(self.cpu_moe),
            n_cpu_moe=self.n_cpu_moe or 0,
            disk=bool(self.disk),
            disk_folder=Path(self.disk_cache_dir).expanduser() if self.disk_cache_dir else default_disk_folder(),
        )

    def _cache_config(self) -> CacheConfig:
        dtype = str(self.kv_cache_dtype).lower()
        if dtype not in _CACHE_DTYPES:
            raise InputError(f"--kv-cache-dtype {dtype}: choose auto or fp8, which is E4M3.")
        max_model_len = self._max_model_len()
        require_min(1, max_model_len=max_model_len)
        return CacheConfig(dtype=_CACHE_DTYPES[dtype], max_model_len=max_model_len, num_seqs=self.max_num_seqs or 1)

    def _scheduler_config(self) -> SchedulerConfig:
        require_min(1, max_num_seqs=self.max_num_seqs)
        num_draft_tokens = self._num_draft_tokens()
        min_draft_tokens = 1 if self.draft_model else 0
        if not min_draft_tokens <= num_draft_tokens <= _MAX_DRAFT_TOKENS:
            raise InputError(f"--speculate {self.speculate}: give 1 to {_MAX_DRAFT_TOKENS} tokens.")
        require_min(0, speculate=self.speculate)
        max_num_seqs = self.max_num_seqs or DEFAULT_NUM_SEQS
        max_batched_tokens = max(MAX_BATCHED_TOKENS, max_num_seqs)
        if self.max_num_batched_tokens is not None:
            max_batched_tokens = self.max_num_batched_tokens
            if not max_num_seqs <= max_batched_tokens <= _MAX_STEP_TOKENS:
                raise InputError(
                    f"--max-num-batched-tokens {max_batched_tokens}: give {max_num_seqs:,} to {_MAX_STEP_TOKENS:,}. "
                    "A step needs a token for each of --max-num-seqs."
                )
        return SchedulerConfig(
            max_num_seqs=max_num_seqs,
            max_batched_tokens=max_batched_tokens,
            num_draft_tokens=num_draft_tokens,
            auto_draft_tokens=self.speculate is None and not self.draft_model,
            auto_num_seqs=self.max_num_seqs is None,
            auto_batched_tokens=self.max_num_batched_tokens is None,
        )

    def _parallel_config(self) -> ParallelConfig:
        require_min(1, tensor_parallel_size=self.tensor_parallel_size)
        require_min(1, pipeline_parallel_size=self.pipeline_parallel_size)
        return ParallelConfig(self.tensor_parallel_size, self.pipeline_parallel_size)

    def _max_model_len(self) -> int | None:
        text = str(self.max_model_len).strip()
        if text.lower() in ("none", "auto", "-1"):
            return None
        match = re.fullmatch(r"(\d{1,12})([kK]?)", text)
        if not match:
            raise InputError(f"--max-model-len {text}: give a number of tokens, 1 or more, or auto.")
        return int(match[1]) * _LENGTH_UNITS[match[2]]

    def _num_draft_tokens(self) -> int:
        if self.speculate is not None:
            return self.speculate
        return _DEFAULT_DRAFT_TOKENS if self.draft_model else 0

    def _max_gpu_blocks(self) -> int | None:
        """text-generation-webui gives one count for each GPU, each from the first block. A negative one is all."""
        counts = [self.gpu_layers] if isinstance(self.gpu_layers, int) else list(self.gpu_layers or ())
        if not counts or min(counts) < 0:
            return None
        return max(counts)


def note_unneeded_flags(config: EngineConfig, has_gpu: bool, is_quantized: bool) -> None:
    """Warns about flags that turn out to have no effect on this machine or this model."""
    gpu_flags = {
        "--gpu-memory-utilization": config.device.gpu_memory_utilization,
        "--enforce-eager": config.model.enforce_eager,
        "--cpu-offload-gb": config.device.cpu_offload_gb,
        "--gpu-layers": config.device.max_gpu_blocks is not None,
        "--cpu-moe": config.device.cpu_moe,
        "--n-cpu-moe": config.device.n_cpu_moe,
    }
    for flag, is_given in gpu_flags.items():
        if is_given and not has_gpu:
            _note_unneeded(flag, "no GPU is in use")
    if config.model.load_in_bits and is_quantized:
        _note_unneeded(f"--load-in-{config.model.load_in_bits}bit", "the model is quantized already")


def _note_unneeded(flag: str, reason: str) -> None:
    log.warning("%s is not needed: %s.", flag, reason)
