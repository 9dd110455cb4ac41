"""Choosing a device and a dtype, and asking what the device has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.kernels.cpu.kernels import has_fast_bfloat16, native_cpu
from snugfit.kernels.cpu.products import rounding_cpu
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, cpu_quota


def choose_device(name: str) -> torch.device:
    hold_threads_to_quota()
    name = str(name).lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        name = gpus[0] if gpus else "cpu"
    if name not in ["cpu", *gpus, *(["cuda"] if gpus else [])]:
        raise InputError(f"--device {name}: this machine and its torch offer {', '.join(['cpu', *gpus])}.")
    return torch.device(name)


def hold_threads_to_quota() -> None:
    """torch counts the host's cores, not the container's."""
    if "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()) and quota < torch.get_num_threads():
        torch.set_num_threads(quota)


def to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Every activation that crosses from one device to another does so here. Floats take the new one's dtype."""
    if isinstance(value, tuple):
        return tuple(to_device(part, device, dtype) for part in value)
    return value.to(device, dtype if value.is_floating_point() else value.dtype)


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def matmul_precision(device: torch.device, *, fast: bool) -> Iterator[None]:
    """Fast lets float32 products round their inputs, where the device has instructions for that. Sums stay float32."""
    backend: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    quick = "tf32" if device.type == "cuda" else "bf16" if has_fast_bfloat16() else "ieee"
    before, backend.fp32_precision = backend.fp32_precision, quick if fast else "ieee"
    name, cpu = native_cpu()
    # Where torch has AVX-512, its float32 products beat our 16-bit ones of half the width.
    only_avx2 = name == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512"
    exact = rounding_cpu.set(cpu if fast and only_avx2 and quick == "ieee" else None)
    try:
        yield
    finally:
        backend.fp32_precision = before
        rounding_cpu.reset(exact)
