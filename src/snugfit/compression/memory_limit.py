"""The memory that a run may use: refused beforehand if it is too little, and kept to afterwards."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from snugfit.checkpoint.output import disk_shortage
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration_data import TextGenerator, text_generators
from snugfit.compression.cost import Cost, Memory
from snugfit.compression.duration import expected_seconds
from snugfit.compression.job import Job
from snugfit.compression.report import Estimate
from snugfit.config.constants import CUDA_CONTEXT
from snugfit.model.devices import free_memory
from snugfit.utils.errors import DoesNotFitError, InputError
from snugfit.utils.machine import available_memory, keep_heap_small, peak_memory, resident_memory
from snugfit.utils.units import ceil_div, format_size, parse_sizes

log = logging.getLogger(__name__)

_ADVICE_STEP = 2**24  # resident memory differs a little from one start to the next


@dataclass(frozen=True)
class MemoryLimit:
    ranks: DataParallelGroup
    host: int
    gpu: int
    host_is_stated: bool
    earlier_peak: int  # of the program that called us

    @classmethod
    def of(
        cls,
        max_memory: str | float | None,
        gpu_memory: str | float | Sequence[str | float] | None,
        ranks: DataParallelGroup,
    ) -> "MemoryLimit":
        """Each is for one process. Ranks on one machine share what it has."""
        device = ranks.device
        host = resident_memory() + available_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        stated = None if max_memory is None else parse_sizes(max_memory, "--max-memory", max_count=1)[0]
        if stated is not None and stated > host:
            log.warning("--max-memory is more than the %s that is free, so that is the cap.", format_size(host))
        gpus = [] if gpu_memory is None else parse_sizes(gpu_memory, "--gpu-memory")
        gpu = 0
        if device.type == "cuda":
            if len(gpus) > 1 and (device.index or 0) >= len(gpus):
                raise InputError(f"--gpu-memory gives {len(gpus)} sizes, and none for {device}.")
            own = gpus[(device.index or 0) if len(gpus) > 1 else 0 :][:1]
            gpu = min([free_memory(device) + CUDA_CONTEXT, *own])
            if len(gpus) > ranks.world_size:
                log.warning("Each process uses one GPU, here %s. torchrun shares the work over several.", device)
        elif gpus:
            log.warning("--gpu-memory is not needed: this run is on the CPU.")
        is_stated = stated is not None and stated <= host
        return cls(ranks, host if stated is None else min(host, stated), gpu, is_stated, peak_memory())

    def estimate(self, job: Job, has_text: bool, dry_run: bool) -> tuple[Estimate, TextGenerator | None]:
        """With the best way for the model to write its own text that fits, or else the smallest."""
        peak_so_far = peak_memory() if peak_memory() > self.earlier_peak else 0  # the data has been read
        cost, author = Cost(job, self.ranks, peak_so_far), None
        if job.generates_text and not has_text:
            choices = text_generators(self.ranks.device, ceil_div(job.calibration_size.samples, self.ranks.world_size))
            author = next((choice for choice in choices if self._holds(cost.memory(choice))), choices[-1])
        memory = cost.memory(author)
        estimate = Estimate(
            fits=self._holds(memory),
            problem=None if self._holds(memory) else self._shortage(memory, cost.memory(None)),
            peak_memory_bytes=memory.host,
            gpu_memory_bytes=memory.gpu,
            disk_bytes=cost.disk_bytes,
            seconds=expected_seconds(cost, author) if dry_run else 0.0,
            bytes=cost.output_bytes,
            bits_per_weight=job.layers.request.bits or job.destination.bits_per_weight,
            calibration_tokens=sum(job.lengths),
        )
        if estimate.fits and (shortage := disk_shortage(job.out, cost.disk_bytes - cost.not_on_this_disk)):
            estimate = replace(estimate, fits=False, problem=shortage)
        return estimate, author

    @contextmanager
    def kept(self, estimate: Estimate) -> Iterator[None]:
        if estimate.problem:
            raise DoesNotFitError(estimate.problem)
        keep_heap_small()
        device, was_within = self.ranks.device, peak_memory() <= self.host
        if device.type == "cuda":  # torch then fails, and the run can be resumed, rather than pass the cap
            share = (self.gpu - CUDA_CONTEXT) / torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device.index)
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0, device.index)
        if self.host_is_stated and was_within and peak_memory() > self.host:
            log.warning("The run passed --max-memory, and reached %s. This is a fault.", format_size(peak_memory()))

    def _holds(self, memory: Memory) -> bool:
        return memory.host <= self.host and memory.gpu <= self.gpu

    def _shortage(self, memory: Memory, with_data: Memory) -> str:
        on_gpu = memory.gpu > self.gpu
        need, have, flag = (
            (memory.gpu, self.gpu, "--gpu-memory") if on_gpu else (memory.host, self.host, "--max-memory")
        )
        least = (need // _ADVICE_STEP + 2) * _ADVICE_STEP
        message = (
            f"This run needs {format_size(need)} of {'GPU ' * on_gpu}memory, and may use {format_size(have)}. "
            f"The least that would do is {flag} {least >> 20}MiB."
        )
        if with_data != memory:
            smaller = format_size(with_data.gpu if on_gpu else with_data.host)
            message += f"\nPass --data: without writing its own calibration text it needs {smaller}."
        return message
