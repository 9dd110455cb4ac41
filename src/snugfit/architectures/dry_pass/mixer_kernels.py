"""Tells whether all that a mixer carries from token to token passes through operations that have kernels."""

import torch
from torch import Tensor, nn

from snugfit.architectures.batched_mixers import batched_forward
from snugfit.architectures.dry_pass.trace import Call


class _TokenwiseScans:
    """Each token's result depends on all its own inputs, and on no other token's."""

    def __init__(self) -> None:
        self.states: list[int | None] = []  # those that were asked for

    def convolve(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        self.states.append(index)
        return x * weight[-1]

    def recur(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        self.states.append(None)
        gates = decay if beta is None else decay * beta
        return value * gates.view(*value.shape[:2], 1) * (query * key).mean((1, 2), keepdim=True)


def has_mixer_kernels(mixer: nn.Module, call: Call, block_input: Tensor) -> bool:
    """The first token is made NaN. If the mixer mixes tokens by other code, that reaches the later ones."""
    scans = _TokenwiseScans()
    try:
        hidden = call.input.clone()
        hidden[:, 0] = torch.nan
        output = batched_forward(mixer, scans)(hidden)
    except Exception:  # it needs more arguments, or calls those functions in another way
        return False
    if not isinstance(output, Tensor) or not scans.states or len(set(scans.states)) < len(scans.states):
        return False
    return hidden.shape == block_input.shape and bool(output[:, 1:].isfinite().all())
