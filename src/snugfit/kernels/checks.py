"""Compares each variant of a GPU kernel with a slower path, once, and keeps to that path if the two differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.utils.slow_path_log import SlowPathLog

PROBE_TOKENS = (1, 16, 32, 64, 256)  # a count for each size of tile
_TOLERANCE = 0.03

Compute = Callable[[], Tensor]
# A kernel's name for messages, and then whatever sets apart one variant of it, which is checked by itself.
Case = tuple[Any, ...]


class KernelChecks:
    def __init__(self, slow_paths: SlowPathLog) -> None:
        self.slow_paths = slow_paths
        self.passed: dict[Case, bool] = {}
        self.can_replay = True

    def run(
        self, case: Case, fast: Compute, slow: Compute, fallback: str = "The reference path", slow_replays: bool = True
    ) -> Tensor:
        """`fallback` names `slow`, and `slow_replays` says that it depends on its tensors alone."""
        passed = self.passed.get(case)
        if passed is not None:
            return fast() if passed else slow()
        if _is_capturing():  # a comparison waits for the device, which a capture does not allow
            return slow() if slow_replays else fast()

        expected = slow()
        if not expected.isfinite().all():
            return expected
        fault = fault_of(fast, expected)
        self.passed[case] = fault is None
        if fault is None:
            return fast()  # so that the first call gives the same bits as later ones
        consequence = ""
        if not slow_replays:
            self.can_replay = False
            consequence = ", without CUDA graphs"
        self.slow_paths.report(f"The GPU kernel for {case[0]} {fault}. {fallback} takes its place{consequence}.")
        return expected


def fault_of(fast: Compute, expected: Tensor) -> str | None:
    """What is wrong with a kernel, or None. Running out of memory says nothing of it, and is raised."""
    try:
        error = float((fast().float() - expected).norm() / expected.float().norm().clamp(min=1e-20))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # it does not compile for this GPU, or needs more than the GPU has
        return does_not_run(failure)
    return None if error <= _TOLERANCE else f"differs from the reference by {error:.3g}"


def does_not_run(failure: Exception) -> str:
    return f"does not run here ({type(failure).__name__}: {str(failure)[-300:]})"


def probe(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random values of -1, 0 and 1, which a kernel that rounds its input to 8 bits leaves as they are."""
    rng = torch.Generator(device).manual_seed(0)
    return torch.randint(-1, 2, shape, generator=rng, dtype=dtype, device=device)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
