"""The native convolution and recurrence on checked tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.kernels import _native


@dataclass(frozen=True)
class NativeMixers:
    cpu: _native.Cpu

    def convolve(
        self,
        lengths: list[int],
        states: list[Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        has_silu: bool,
    ) -> Tensor:
        width, channels = weight.shape
        _require(x, sum(lengths), channels)
        if x.stride(1) != 1:  # its rows may have gaps between them, as those of a projection's slice do
            x = x.contiguous()
        weight = _checked(weight, width, channels)
        bias = None if bias is None else _checked(bias, channels)
        out = x.new_empty(x.shape)
        _native.convolve(
            self.cpu,
            lengths,
            _addresses(states, width - 1, channels),
            channels,
            width,
            has_silu,
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            x.data_ptr(),
            x.stride(0),
            out.data_ptr(),
        )
        return out

    def recur(
        self,
        lengths: list[int],
        states: list[Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        tokens = sum(lengths)
        _, key_heads, key_dim = key.shape
        _, heads, value_dim = value.shape
        if heads % key_heads:
            raise ValueError(f"{key_heads} key heads cannot serve {heads} value heads")
        out = value.new_empty(tokens, heads, value_dim)
        # The kernel takes addresses, so this list is what keeps the copies alive.
        operands = [
            _checked(query, tokens, key_heads, key_dim),
            _checked(key, tokens, key_heads, key_dim),
            _checked(value, tokens, heads, value_dim),
            _checked(decay, tokens, heads),
            None if beta is None else _checked(beta, tokens, heads),
            out,
        ]
        addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
        sizes = (heads, key_heads, key_dim, value_dim)
        _native.recur(self.cpu, lengths, _addresses(states, heads, key_dim, value_dim), sizes, addresses)
        return out


def _require(x: Tensor, *shape: int) -> None:
    if x.dtype is not torch.float32 or not x.is_cpu or x.shape != shape:
        raise ValueError(f"expected float32 {list(shape)} on the CPU, not {x.dtype} {list(x.shape)} on {x.device}")


def _checked(x: Tensor, *shape: int) -> Tensor:
    _require(x, *shape)
    return x.contiguous()


def _addresses(states: list[Tensor], *shape: int) -> list[int]:
    if not all(_checked(state, *shape) is state for state in states):
        raise ValueError("a state is updated in place, and so must be contiguous")
    return [state.data_ptr() for state in states]
