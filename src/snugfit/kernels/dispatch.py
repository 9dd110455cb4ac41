"""Which kernels a device gets."""

import logging
import os
from importlib.util import find_spec

import torch

from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.kernels.interface import Kernels
from snugfit.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

NO_TRITON_VARIABLE = "SNUGFIT_NO_TRITON"


def kernels_for(device: torch.device, dtype: torch.dtype, is_stated: bool) -> Kernels:
    """`is_stated` says that the user chose the dtype."""
    if device.type == "cpu":
        return ReferenceKernels(dtype) if is_stated else CpuKernels()
    if dtype == torch.float32 or os.environ.get(NO_TRITON_VARIABLE):
        return ReferenceKernels(dtype)
    if not find_spec("triton"):
        log.warning("Without Triton, %s takes the slow reference path. Install snugfit's `triton` extra.", device)
        return ReferenceKernels(dtype)
    from snugfit.kernels.triton.kernels import TritonKernels

    return TritonKernels(dtype)
