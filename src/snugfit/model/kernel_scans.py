"""One mixer's convolutions and recurrence on the kernels, with a state for each sequence.

A state cannot be rewound, so a step with draft tokens runs on a copy of it. The step's inputs are kept, and the state
takes in those of the accepted tokens when it is next used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugfit.architectures.mixers import PendingTokens
from snugfit.kernels.interface import MixerKernels
from snugfit.model.forward_context import ForwardContext

_RECURRENCE = "recurrence"


@dataclass(frozen=True)
class KernelScans:
    name: str  # of the mixer, under which each sequence keeps its states
    kernels: MixerKernels
    context: ForwardContext

    def convolve(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        width, channels = weight.shape
        states = self.conv_states(index, (width - 1, channels), x.device)
        self.keep_conv_inputs(index, x, weight, bias, has_silu)
        return self.kernels.convolve(self.context.lengths, states, x, weight, bias, has_silu)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        _, heads, value_dim = value.shape
        states = self.recurrent_states((heads, key.shape[-1], value_dim), value.device)
        self.keep_recurrence_inputs(query, key, value, decay, beta)
        return self.kernels.recur(self.context.lengths, states, query, key, value, decay, beta)

    def conv_states(self, index: int, shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
        return self._states(f"convolution {index}", shape, device)

    def recurrent_states(self, shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
        return self._states(_RECURRENCE, shape, device)

    def keep_conv_inputs(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> None:
        kernel = partial(self.kernels.convolve, weight=weight, bias=bias, has_silu=has_silu)
        self._keep(f"convolution {index}", kernel, [x])

    def keep_recurrence_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> None:
        if beta is None:
            self._keep(_RECURRENCE, partial(self.kernels.recur, beta=None), [query, key, value, decay])
        else:
            self._keep(_RECURRENCE, self.kernels.recur, [query, key, value, decay, beta])

    def _states(self, kind: str, shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
        key = (self.name, kind)
        states = []
        for cache, scheduled in zip(self.context.each_mixer_cache(), self.context.batch, strict=True):
            if key not in cache.kernel_states:
                cache.kernel_states[key] = torch.zeros(shape, dtype=torch.float32, device=device)
            if key in cache.pending:
                cache.take_in_pending(key, scheduled.start)
                del cache.pending[key]
            state = cache.kernel_states[key]
            states.append(state.clone() if scheduled.has_draft_tokens else state)
        return states

    def _keep(self, kind: str, kernel: Callable[..., Tensor], inputs: list[Tensor]) -> None:
        if not self.context.has_draft_tokens:
            return
        first_row = 0
        for scheduled in self.context.batch:
            rows = slice(first_row, first_row + len(scheduled.tokens))
            first_row = rows.stop
            if scheduled.has_draft_tokens:
                copies = [x[rows].clone(memory_format=torch.contiguous_format) for x in inputs]
                cache = self.context.caches[scheduled.id]
                cache.pending[self.name, kind] = PendingTokens(scheduled.start, kernel, copies)
