"""Chooses the kernels and dtype that a model runs with."""

import logging
import math
from functools import partial

import torch

from snugfit.errors import DoesNotFitError
from snugfit.kernels.cpu import RUN, CpuKernels, is_packable
from snugfit.kernels.reference import ReferenceKernels
from snugfit.layouts import Scheme
from snugfit.machine import format_size
from snugfit.model.devices import choose_device, free_memory
from snugfit.model.loader import Loader, unchanged
from snugfit.model.skeleton import Skeleton
from snugfit.quant.grid import IntegerGrid
from snugfit.quant.nearest import round_to_nearest
from snugfit.weights import DenseWeight, Weight

log = logging.getLogger(__name__)


def choose_loader(
    skeleton: Skeleton, device: torch.device, dtype: torch.dtype | None, round_to: int | None = None
) -> Loader:
    """`dtype` None is the fast path. `round_to` quantizes float weights to that many bits as they are read."""
    prepare = partial(_rounded, bits=round_to) if round_to else unchanged
    if dtype is not None or device.type != "cpu":
        dtype = dtype or skeleton.dtype
        return Loader(skeleton, ReferenceKernels(dtype), device, dtype, prepare)
    if slow := [entry.scheme for entry in skeleton.entries.values() if entry.scheme and not _is_fast(entry.scheme)]:
        log.warning(
            "%d layers (%s) take the slow general path. Fast kernels need symmetric int4 or int8 in groups of %d.",
            *(len(slow), slow[0], RUN),
        )
    head = partial(_rounded, bits=8) if round_to or skeleton.is_quantized else unchanged
    return Loader(skeleton, CpuKernels(), device, torch.float32, prepare, head)


def weight_bytes(skeleton: Skeleton) -> int:
    names = {name for entry in skeleton.entries.values() for name in entry.tensors}
    return sum(skeleton.checkpoint.tensors[name].nbytes for name in names)


def device_that_fits(skeleton: Skeleton, name: str) -> torch.device:
    device, size = choose_device(name), weight_bytes(skeleton)
    if size <= (free := free_memory(device)):
        return device
    shortage = f"The weights take {format_size(size)}, and {device} has {format_size(free)} free."
    if device.type == "cpu" or str(name).lower() != "auto":
        raise DoesNotFitError(shortage)
    log.warning("%s Trying the CPU.", shortage)
    return device_that_fits(skeleton, "cpu")


def _is_fast(scheme: Scheme) -> bool:
    plain = scheme.kind == "int" and scheme.bits in (4, 8) and scheme.symmetric and not scheme.shuffled
    return plain and is_packable(scheme.group_size)


def _rounded(weight: Weight, bits: int) -> Weight:
    if not isinstance(weight, DenseWeight):
        return weight
    columns = weight.shape[1]
    group = math.gcd(columns, 128 if bits == 8 else RUN)
    return round_to_nearest(weight, IntegerGrid(bits, group if is_packable(group) else columns, torch.bfloat16))
