"""The memory that a run may use. A job that needs more is refused before it starts, and the limit is then enforced."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from snugfit.checkpoint.output import disk_shortage
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration_data import CalibrationSize, TextGenerator, text_generators
from snugfit.compression.cost import Memory, MemoryCost
from snugfit.compression.disk_usage import disk_bytes
from snugfit.compression.duration import expected_seconds
from snugfit.compression.job import Job
from snugfit.compression.report import Estimate
from snugfit.compression.workload import Workload
from snugfit.config.constants import CUDA_CONTEXT, MIB
from snugfit.model.devices import free_memory
from snugfit.utils.errors import DoesNotFitError, InputError
from snugfit.utils.machine import available_memory, keep_heap_small, peak_memory, resident_memory
from snugfit.utils.units import ceil_div, format_size, parse_sizes

log = logging.getLogger(__name__)

_ADVICE_STEP = 16 * MIB  # resident memory differs a little from one start to the next


@dataclass(frozen=True)
class MemoryLimit:
    """The limits are in bytes, and for one process."""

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
        ranks_on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        host = resident_memory() + available_memory() // ranks_on_machine
        host_is_stated = False
        if max_memory is not None:
            stated = parse_sizes(max_memory, "--max-memory", max_count=1)[0]
            if stated > host:
                log.warning("--max-memory is more than the %s that is free, so that is the limit.", format_size(host))
            else:
                host = stated
                host_is_stated = True
        gpu = _gpu_limit(gpu_memory, ranks)
        return cls(ranks, host=host, gpu=gpu, host_is_stated=host_is_stated, earlier_peak=peak_memory())

    def fitted(self, job: Job) -> Job:
        """The job without the model's own samples, if the user gave text and some rank cannot hold the model."""
        if not job.generated_size or not job.data_lengths:
            return job
        cost = self._cost(job)
        fits = self._holds(cost.peak(self._choose_text_generator(job.generated_size, cost)))
        if all(self.ranks.all_gather_object(fits)):
            return job
        log.warning("The model does not fit in memory, so --effort high adds none of its own samples to --data.")
        return replace(job, generated_size=None)

    def estimate(self, job: Job, has_text: bool, dry_run: bool) -> tuple[Estimate, TextGenerator | None]:
        """Returns what the job takes, and how the model generates its calibration text if it has to."""
        cost = self._cost(job)
        workload = cost.workload

        text_generator = None
        if job.generated_size and not has_text:
            text_generator = self._choose_text_generator(job.generated_size, cost)
        memory = cost.peak(text_generator)
        problem = None
        if not self._holds(memory):
            problem = self._shortage(memory, with_data=cost.peak(None))
        estimate = Estimate(
            fits=problem is None,
            problem=problem,
            peak_memory_bytes=memory.host,
            gpu_memory_bytes=memory.gpu,
            disk_bytes=disk_bytes(workload),
            seconds=expected_seconds(workload, text_generator) if dry_run else 0.0,
            bytes=workload.output_bytes,
            bits_per_weight=job.layers.request.bits or job.destination.bits_per_weight,
            calibration_tokens=sum(job.lengths),
        )

        if estimate.fits:
            local_disk_bytes = estimate.disk_bytes
            if not self.ranks.is_first:  # only the first rank writes the model
                local_disk_bytes -= workload.output_bytes
            problem = disk_shortage(job.out, local_disk_bytes)
            if problem:
                estimate = replace(estimate, fits=False, problem=problem)
        return estimate, text_generator

    @contextmanager
    def enforced(self, estimate: Estimate) -> Iterator[None]:
        if estimate.problem:
            raise DoesNotFitError(estimate.problem)
        keep_heap_small()
        device = self.ranks.device
        was_within_limit = peak_memory() <= self.host
        if device.type == "cuda":  # torch then fails before it passes the limit, and the run can be resumed
            _, total_bytes = torch.cuda.mem_get_info(device)
            fraction = (self.gpu - CUDA_CONTEXT) / total_bytes
            torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0), device.index)
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(1.0, device.index)
        if self.host_is_stated and was_within_limit and peak_memory() > self.host:
            log.warning("The run passed --max-memory, and reached %s. This is a fault.", format_size(peak_memory()))

    def _cost(self, job: Job) -> MemoryCost:
        peak_so_far = peak_memory()  # reading the data may have raised it
        if peak_so_far <= self.earlier_peak:
            peak_so_far = 0
        return MemoryCost(Workload(job, self.ranks), peak_so_far)

    def _choose_text_generator(self, size: CalibrationSize, cost: MemoryCost) -> TextGenerator:
        """The best generator that fits, or the smallest if none does."""
        samples_per_rank = ceil_div(size.samples, self.ranks.world_size)
        generators = text_generators(self.ranks.device, samples_per_rank)
        for generator in generators:
            if self._holds(cost.peak(generator)):
                return generator
        return generators[-1]

    def _holds(self, memory: Memory) -> bool:
        return memory.host <= self.host and memory.gpu <= self.gpu

    def _shortage(self, memory: Memory, with_data: Memory) -> str:
        """Says what is lacking. `with_data` is what the job would need if the model did not generate its text."""
        if memory.gpu > self.gpu:
            kind = "GPU memory"
            flag = "--gpu-memory"
            limit = self.gpu
            needed = memory.gpu
            needed_with_data = with_data.gpu
        else:
            kind = "memory"
            flag = "--max-memory"
            limit = self.host
            needed = memory.host
            needed_with_data = with_data.host
        advised = (needed // _ADVICE_STEP + 2) * _ADVICE_STEP
        message = (
            f"This run needs {format_size(needed)} of {kind}, and may use {format_size(limit)}. "
            f"The least that would do is {flag} {advised // MIB}MiB."
        )
        if with_data != memory:
            message += (
                f"\nPass --data: without writing its own calibration text it needs {format_size(needed_with_data)}."
            )
        return message


def _gpu_limit(gpu_memory: str | float | Sequence[str | float] | None, ranks: DataParallelGroup) -> int:
    """`gpu_memory` is one size for every GPU, or a size for each."""
    device = ranks.device
    sizes = [] if gpu_memory is None else parse_sizes(gpu_memory, "--gpu-memory")
    if device.type != "cuda":
        if sizes:
            log.warning("--gpu-memory is not needed: this run is on the CPU.")
        return 0

    index = 0
    if len(sizes) > 1:
        index = device.index or 0
        if index >= len(sizes):
            raise InputError(f"--gpu-memory gives {len(sizes)} sizes, and none for {device}.")
    limit = free_memory(device) + CUDA_CONTEXT
    if sizes:
        limit = min(limit, sizes[index])
    if len(sizes) > ranks.world_size:
        log.warning("Each process uses one GPU, here %s. torchrun shares the work over several.", device)
    return limit
