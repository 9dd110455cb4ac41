"""Measures a device's peak memory bandwidth and matmul speed."""

import gc
import time
from collections.abc import Callable

import torch

from snugfit.config.constants import FLOAT32_BYTES
from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets
from snugfit.weights import IntegerWeight

_READ_BYTES = 2**29  # more than any cache holds
_READ_COLUMNS = 4096
_MIN_SECONDS = 0.5
_MIN_RUNS = 3


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, in the faster of two ways to read."""
    gc.collect()
    values = torch.ones(_READ_BYTES // FLOAT32_BYTES // _READ_COLUMNS, _READ_COLUMNS, device=device)
    sum_seconds = best_seconds(values.sum, device)
    product_seconds = best_seconds(lambda: values @ values[0], device)
    return values.nbytes / min(sum_seconds, product_seconds)


def matmul_peak(kernels: str, device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second: of the int4 kernel if `kernels` names a native instruction set, and otherwise of torch."""
    if kernels in instruction_sets():
        return _native_peak(kernels, device)
    size = 1024 if device.type == "cpu" else 4096
    x = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / best_seconds(lambda: x @ x, device)


def _native_peak(instruction_set: str, device: torch.device) -> float:
    """The matrix is small enough to stay in the CPU's cache."""
    tokens = 144
    rows = 2048 * torch.get_num_threads()
    columns = 512
    bits = 4
    group_size = 128
    x = torch.ones(tokens, columns, device=device)
    words = x.new_zeros(rows, columns * bits // 32, dtype=torch.int32)
    scales = x.new_ones(rows, columns // group_size)
    layer = CpuKernels(instruction_set).linear(IntegerWeight(words, scales, bits, columns), None)
    return 2 * tokens * rows * columns / best_seconds(lambda: layer(x), device)


def best_seconds(run: Callable[[], object], device: torch.device, min_seconds: float = _MIN_SECONDS) -> float:
    """The time of the fastest call. It calls `run` at least three times, and for at least `min_seconds` in all."""
    times: list[float] = []
    while len(times) < _MIN_RUNS or sum(times) < min_seconds:
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
