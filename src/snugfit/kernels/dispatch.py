"""Chooses the kernels for a device."""

import os
from importlib.util import find_spec

import torch

from snugfit.kernels import _native
from snugfit.kernels.bfloat16 import lacks_bfloat16
from snugfit.kernels.checks import does_not_run
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels
from snugfit.utils.slow_path_log import SlowPathLog

NO_TRITON_VARIABLE = "SNUGFIT_NO_TRITON"
NO_HUMMING_VARIABLE = "SNUGFIT_NO_HUMMING"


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
    if dtype == torch.bfloat16 and lacks_bfloat16(device):
        slow_paths.report("GPUs take the reference path, without CUDA graphs: this one only emulates bfloat16.")
        return ReferenceKernels(dtype)
    try:
        from snugfit.kernels.triton.kernels import TritonKernels
    except Exception as failure:  # it does not match this torch, for one
        slow_paths.report(f"GPUs take the reference path, without CUDA graphs: Triton {does_not_run(failure)}.")
        return ReferenceKernels(dtype)
    return _humming_kernels(dtype, slow_paths) or TritonKernels(dtype, slow_paths)


def _humming_kernels(dtype: torch.dtype, slow_paths: SlowPathLog) -> Kernels | None:
    if torch.version.cuda is None:  # AMD
        return None
    if os.environ.get(NO_HUMMING_VARIABLE):
        reason = f"{NO_HUMMING_VARIABLE} is set"
    elif not find_spec("humming"):
        reason = "install snugfit's `cuda` extra for humming's"
    else:
        try:
            from snugfit.kernels.humming.kernels import HummingKernels
        except Exception as failure:
            reason = f"humming {does_not_run(failure)}"
        else:
            return HummingKernels(dtype, slow_paths)
    slow_paths.report(f"Quantized layers take Triton's matmul: {reason}.")
    return None
