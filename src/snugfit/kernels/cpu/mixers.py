"""The native convolution and recurrence on checked tensors."""

from dataclasses import dataclass

from torch import Tensor

from snugfit.kernels import _native
from snugfit.kernels.cpu.arguments import checked_floats, require_floats, state_addresses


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
        require_floats(x, sum(lengths), channels)
        if x.stride(1) != 1:  # its rows may have gaps between them, as those of a projection's slice do
            x = x.contiguous()
        weight = checked_floats(weight, width, channels)
        bias = None if bias is None else checked_floats(bias, channels)
        out = x.new_empty(x.shape)
        _native.convolve(
            self.cpu,
            lengths,
            state_addresses(states, width - 1, channels),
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
            checked_floats(query, tokens, key_heads, key_dim),
            checked_floats(key, tokens, key_heads, key_dim),
            checked_floats(value, tokens, heads, value_dim),
            checked_floats(decay, tokens, heads),
            None if beta is None else checked_floats(beta, tokens, heads),
            out,
        ]
        addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
        sizes = (heads, key_heads, key_dim, value_dim)
        _native.recur(self.cpu, lengths, state_addresses(states, heads, key_dim, value_dim), sizes, addresses)
        return out
