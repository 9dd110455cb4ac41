"""Chooses the kernels for a device."""

import os
from importlib.util import find_spec

import torch

from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.utils.slow_path_log import SlowPathLog

NO_TRITON_VARIABLE = "SNUGFIT_NO_TRITON"


def kernels_for(device: torch.device, dtype: torch.dtype, dtype_is_explicit: bool, slow_paths: SlowPathLog) -> Kernels:
    """Reports why a device gets slow kernels, unless the reason is the dtype, which the plan reports already."""
    if device.type == "cpu":
        if dtype_is_explicit:
            return ReferenceKernels(dtype)
        if not _native.THREADED:
            slow_paths.report("The native kernels use one thread: snugfit was built without OpenMP.")
        return CpuKernels()
    if dtype == torch.float32:
        return ReferenceKernels(dtype)
    if os.environ.get(NO_TRITON_VARIABLE):
        slow_paths.report(f"GPUs take the reference path, without CUDA graphs: {NO_TRITON_VARIABLE} is set.")
        return ReferenceKernels(dtype)
    if not find_spec("triton"):
        slow_paths.report("GPUs take the reference path, without CUDA graphs: install snugfit's `triton` extra.")
        return ReferenceKernels(dtype)
    from snugfit.kernels.triton.kernels import TritonKernels

    return TritonKernels(dtype, slow_paths)
