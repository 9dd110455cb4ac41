"""Gives each loaded mixer its forward: on kernels for the whole batch, or else for one sequence at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.batched_mixers import batched_forward
from snugfit.architectures.mixers import run_per_sequence
from snugfit.architectures.spec import MixerSpec
from snugfit.kernels.checks import does_not_run
from snugfit.kernels.interface import MixerKernels
from snugfit.model.forward_context import ForwardContext, ScheduledSequence
from snugfit.model.kernel_scans import KernelScans
from snugfit.model.resident import ResidentLoader
from snugfit.utils.slow_path_log import SlowPathLog

_PROBE_STEPS = (range(4), range(4, 5), range(5, 7))  # a prefill, a decode and a further chunk
_TOLERANCE = 0.03  # as for a fused block


@dataclass
class _GuardedScans:
    """Notes a kernel's failure and goes on, since the other ranks wait for this one in the mixer's later layers."""

    scans: KernelScans
    fault: str | None = None

    def convolve(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        return self._guarded(partial(self.scans.convolve, index, x, weight, bias, has_silu), like=x)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        return self._guarded(partial(self.scans.recur, query, key, value, decay, beta), like=value)

    def _guarded(self, kernel: Callable[[], Tensor], like: Tensor) -> Tensor:
        try:
            return kernel()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            self.fault = does_not_run(failure)
            return like.new_zeros(like.shape)


class MixerInstaller:
    """Tensor-parallel ranks all choose alike, since they gather the outputs of a mixer's layers."""

    def __init__(self, context: ForwardContext, slow_paths: SlowPathLog) -> None:
        self.context = context
        self.slow_paths = slow_paths
        # transformers' own scan is too slow to check every block.
        self._faults: dict[tuple[type, torch.device], str | None] = {}

    def install(self, block: nn.Module, index: int, mixer: MixerSpec, loader: ResidentLoader) -> KernelScans | None:
        """Returns what holds the mixer's states, if it runs on the kernels."""
        module = block.get_submodule(mixer.name)
        kernels = loader.kernels.mixers if mixer.has_kernels else None
        any_lacks_kernels = _on_any_rank(kernels is None, loader)
        if kernels and not any_lacks_kernels:
            kind = (type(module), loader.device)
            if _on_any_rank(kind not in self._faults, loader):
                self._faults[kind] = self._fault_of(module, kernels, loader)
            if not _on_any_rank(self._faults[kind] is not None, loader):
                scans = KernelScans(f"{index}.{mixer.name}", kernels, self.context)
                module.forward = batched_forward(module, scans)
                return scans
            fault = self._faults[kind] or "failed on another rank"
            self.slow_paths.report(f"{mixer.name} takes one sequence at a time: its kernel {fault}.")
        module.forward = partial(_run_per_sequence, self.context, module.forward, mixer)
        return None

    def _fault_of(self, module: nn.Module, kernels: MixerKernels, loader: ResidentLoader) -> str | None:
        """Compares the kernels, step by step, with one pass of the mixer's own code."""
        rng = torch.Generator().manual_seed(0)
        num_tokens = _PROBE_STEPS[-1].stop
        hidden = torch.randn(1, num_tokens, loader.meta_model.spec.hidden_size, generator=rng, device="cpu")
        hidden = hidden.to(loader.device, loader.dtype)
        expected = module(hidden).float()

        context = ForwardContext(self.context.config)
        scans = _GuardedScans(KernelScans("probe", kernels, context))
        forward = batched_forward(module, scans)
        outputs = []
        for step in _PROBE_STEPS:
            context.begin([ScheduledSequence([0] * len(step), step.start, num_tokens, pages=[], sliding_pages=[])])
            outputs.append(forward(hidden[:, step.start : step.stop]))
        if scans.fault:
            return scans.fault
        errors = (torch.cat(outputs, 1) - expected).norm(dim=-1)
        return None if (errors <= _TOLERANCE * expected.norm(dim=-1)).all() else "gave another result"


def _on_any_rank(condition: bool, loader: ResidentLoader) -> bool:
    if loader.shard_plan.tp_size == 1:
        return condition
    return bool(loader.collectives.all_reduce(torch.tensor([float(condition)], device="cpu")))


def _run_per_sequence(context: ForwardContext, forward: Any, mixer: MixerSpec, /, *args: Any, **kwargs: Any) -> Any:
    return run_per_sequence(forward, mixer, context.lengths, context.each_mixer_cache(), args, kwargs)
