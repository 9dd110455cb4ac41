"""The memory options, which are the same for every command that runs a model."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from snugfit.config.constants import DEFAULT_IMAGE_PIXELS
from snugfit.utils.errors import InputError, require_min
from snugfit.utils.units import parse_sizes

log = logging.getLogger(__name__)

Size = str | float
DEFAULT_SEQUENCES = 16
MAX_SEQUENCES, MAX_RANKS = 4096, 1024
_DEFAULT_GUESSES, _MAX_GUESSES = 3, 15
_DTYPES = {
    "auto": None,
    **dict.fromkeys(["float32", "float", "fp32"], "F32"),
    **dict.fromkeys(["bfloat16", "bf16"], "BF16"),
    **dict.fromkeys(["float16", "half", "fp16"], "F16"),
}
_CACHE_DTYPES = {"auto": None, "fp8": "F8_E4M3", "fp8_e4m3": "F8_E4M3"}


@dataclass(frozen=True)
class Settings:
    """As the user gave them. docs/memory.md explains each."""

    gpu_memory: Size | Sequence[Size] | None = None
    cpu_memory: Size | None = None
    disk: bool = False
    disk_cache_dir: str | os.PathLike[str] | None = None
    max_model_len: int | str | None = None
    max_num_seqs: int | None = None
    max_image_pixels: int = DEFAULT_IMAGE_PIXELS
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    kv_cache_dtype: str = "auto"
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    gpu_memory_utilization: float | None = None
    cpu_offload_gb: float = 0
    gpu_layers: int | Sequence[int] | None = None
    auto_devices: bool = False
    cache_max_entry_count: float | None = None
    device: str = "auto"
    dtype: object = "auto"
    enforce_eager: bool = False
    speculate: int | None = None
    draft_model: str | os.PathLike[str] | None = None
    round_activations: bool = False
    serving: bool = False  # `serve` and `plan --for serve` set it

    def check(self) -> None:
        counts = ("max_num_seqs", "max_image_pixels", "tensor_parallel_size", "pipeline_parallel_size")
        require_min(1, max_model_len=self.context, **{name: getattr(self, name) for name in counts})
        if not 0 <= self.num_draft_tokens <= _MAX_GUESSES or (self.draft_model and not self.num_draft_tokens):
            raise InputError(f"--speculate {self.speculate}: give 1 to {_MAX_GUESSES} tokens.")
        if self.sequences > MAX_SEQUENCES or self.ranks > MAX_RANKS:
            raise InputError(f"The limits are {MAX_SEQUENCES:,} for --max-num-seqs, and {MAX_RANKS:,} ranks.")
        _ = self.compute_dtype, self.cache_dtype, self.cpu_bytes, self.gpu_bytes
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device_name):
            raise InputError(f"--device {self.device}: choose auto, cpu, cuda or cuda:N.")
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("Give --load-in-4bit or --load-in-8bit, not both.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise InputError(f"--gpu-memory-utilization {self.gpu_memory_utilization}: give a share above 0, up to 1.")
        if not 0 <= self.cpu_offload_gb < 2**20:
            raise InputError(f"--cpu-offload-gb {self.cpu_offload_gb}: give a number of GiB, 0 or more.")
        if self.device_name == "cpu" and any(self.gpu_bytes or ()):
            raise InputError("--gpu-memory cannot go with --device cpu.")
        if self.cpu_bytes == 0 and (self.cpu_offload_gb or self.max_gpu_blocks is not None):
            raise InputError("--cpu-memory 0 forbids offload, so it cannot go with --gpu-layers or --cpu-offload-gb.")
        if self.disk_cache_dir and not self.disk:
            raise InputError("--disk-cache-dir needs --disk.")

    def note_what_is_not_needed(self, has_gpu: bool, is_quantized: bool) -> None:
        for_gpus = "no GPU is in use" * (not has_gpu)
        reasons = {
            "--auto-devices": self.auto_devices and "every run is planned over all devices",
            "--cache-max-entry-count": self.cache_max_entry_count is not None
            and "--max-model-len and --max-num-seqs size the cache",
            "--gpu-memory-utilization": self.gpu_memory_utilization and for_gpus,
            "--enforce-eager": self.enforce_eager and for_gpus,
            "--cpu-offload-gb": self.cpu_offload_gb and for_gpus,
            "--gpu-layers": self.gpu_layers is not None and for_gpus,
            f"--load-in-{self.round_to}bit": self.round_to and is_quantized and "the model is quantized already",
        }
        for flag, reason in reasons.items():
            if reason:
                log.warning("%s is not needed: %s.", flag, reason)

    @cached_property
    def context(self) -> int | None:
        """vLLM's forms too: 8k is 8,000 and 8K is 8,192."""
        if (text := str(self.max_model_len).strip()).lower() in ("none", "auto", "-1"):
            return None
        if not (match := re.fullmatch(r"(\d{1,12})([kK]?)", text)):
            raise InputError(f"--max-model-len {text}: give a number of tokens, 1 or more, or auto.")
        return int(match[1]) * {"": 1, "k": 1000, "K": 1024}[match[2]]

    @cached_property
    def gpu_bytes(self) -> list[int] | None:
        return None if self.gpu_memory is None else parse_sizes(self.gpu_memory, "--gpu-memory")

    @cached_property
    def cpu_bytes(self) -> int | None:
        return None if self.cpu_memory is None else parse_sizes(self.cpu_memory, "--cpu-memory", most=1)[0]

    @cached_property
    def compute_dtype(self) -> str | None:
        """None is the fast path."""
        if (name := str(self.dtype).lower().removeprefix("torch.")) not in _DTYPES:
            raise InputError(f"--dtype {name}: choose auto, float32, bfloat16 or float16.")
        return _DTYPES[name]

    @cached_property
    def cache_dtype(self) -> str | None:
        """None is the kernels' own."""
        if (name := str(self.kv_cache_dtype).lower()) not in _CACHE_DTYPES:
            raise InputError(f"--kv-cache-dtype {name}: choose auto or fp8, which is E4M3.")
        return _CACHE_DTYPES[name]

    @property
    def device_name(self) -> str:
        return str(self.device).lower()

    @property
    def sequences(self) -> int:
        return self.max_num_seqs or DEFAULT_SEQUENCES

    @property
    def num_draft_tokens(self) -> int:
        return _DEFAULT_GUESSES * bool(self.draft_model) if self.speculate is None else self.speculate

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def may_fuse(self) -> bool:
        """A fused block neither sums over ranks nor writes an FP8 cache."""
        return self.tensor_parallel_size == 1 and not self.cache_dtype

    @property
    def round_to(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    @property
    def max_gpu_blocks(self) -> int | None:
        """text-generation-webui gives one for each GPU, each counted from the first block."""
        counts = [self.gpu_layers] if isinstance(self.gpu_layers, int) else list(self.gpu_layers or [-1])
        return None if min(counts) < 0 else max(counts)

    @property
    def disk_folder(self) -> Path:
        """Not the temporary folder, which may itself be memory."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "snugfit")
        return Path(self.disk_cache_dir or usual).expanduser()
