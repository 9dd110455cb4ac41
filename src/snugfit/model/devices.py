"""Chooses a device, moves tensors to it, and sets the precision of its matrix products."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.tensors import map_tensors
from snugfit.kernels.cpu.kernels import native_cpu
from snugfit.kernels.cpu.products import rounding_cpu
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, cpu_quota

_AVX2_SETS = ("avx2", "avxvnni")
_AVX512_SETS = ("avx512bw", "avx512", "zen", "amx")


def choose_device(name: str) -> torch.device:
    limit_threads_to_quota()
    name = str(name).lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        name = gpus[0] if gpus else "cpu"
    devices = ["cpu", *gpus]
    is_default_gpu = name == "cuda" and len(gpus) > 0
    if name not in devices and not is_default_gpu:
        raise InputError(f"--device {name}: this machine and its torch offer {', '.join(devices)}.")
    return torch.device(name)


def limit_threads_to_quota() -> None:
    """Limits torch's threads to the container's CPU quota. torch itself counts the host's cores."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    quota = cpu_quota()
    if quota and quota < torch.get_num_threads():
        torch.set_num_threads(quota)


def to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Moves the tensors in `value`, and casts floats to `dtype`. All activations change device here."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device)
        if tensor.dtype != dtype and tensor.ndim == 4:  # a mask, whose lowest value must not become infinite
            tensor = tensor.clamp(min=max(torch.finfo(dtype).min, torch.finfo(tensor.dtype).min))
        return tensor.to(device, dtype)

    return map_tensors(move, value)


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def matmul_precision(device: torch.device, *, fast: bool) -> Iterator[None]:
    """With `fast`, float32 products round their inputs if the device has instructions for that. Sums stay float32."""
    backend: Any
    if device.type == "cuda":
        backend = torch.backends.cuda.matmul
        fast_precision = "tf32"
    else:
        backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        fast_precision = "bf16" if torch.cpu._is_amx_tile_supported() else "ieee"
    previous_precision = backend.fp32_precision
    backend.fp32_precision = fast_precision if fast else "ieee"

    isa, cpu = native_cpu()
    # Our int16 products beat torch's float32 ones unless their vectors are narrower.
    is_wide_enough = isa in _AVX512_SETS or (isa in _AVX2_SETS and torch.backends.cpu.get_cpu_capability() != "AVX512")
    use_int16 = fast and is_wide_enough and fast_precision == "ieee"
    token = rounding_cpu.set(cpu if use_int16 else None)
    try:
        yield
    finally:
        backend.fp32_precision = previous_precision
        rounding_cpu.reset(token)
