"""What a device can do at best."""

import gc
import time
from collections.abc import Callable

import torch

from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets
from snugfit.weights import IntegerWeight

_READ_BYTES = 2**29  # more than any cache holds
_SECONDS = 0.5


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, in the faster of two ways to read."""
    gc.collect()
    values = torch.ones(_READ_BYTES // 4 // 4096, 4096, device=device)
    return values.nbytes / min(best_seconds(read, device) for read in (values.sum, lambda: values @ values[0]))


def matmul_peak(kernels: str, device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second: of the native int4 kernel on a matrix that stays in cache, or else of torch's own."""
    if kernels not in instruction_sets():
        x = torch.ones(size := 1024 if device.type == "cpu" else 4096, size, dtype=dtype, device=device)
        return 2 * size**3 / best_seconds(lambda: x @ x, device)
    rows, x = 2048 * torch.get_num_threads(), torch.ones(144, 512, device=device)
    weight = IntegerWeight(x.new_zeros(rows, 64, dtype=torch.int32), x.new_ones(rows, 4), 4, 512)
    layer = CpuKernels(kernels).linear(weight, None)
    return 2 * rows * x.numel() / best_seconds(lambda: layer(x), device)


def best_seconds(run: Callable[[], object], device: torch.device, patience: float = _SECONDS) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < patience:
        started = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
