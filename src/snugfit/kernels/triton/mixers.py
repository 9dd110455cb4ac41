"""The convolution and the recurrence of Mamba-2, gated delta nets and short convolutions, for a whole batch.

A table has a row for each sequence: its first token, its number of tokens, and the address of its float32 state.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.transfers import Upload
from snugfit.utils.units import ceil_div

_BLOCK_TOKENS = 16
_BLOCK_CHANNELS = 128
_BLOCK_VALUES = 16


@triton.jit
def _sequence_of(table):
    row = table + 3 * tl.program_id(0)
    return tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.pointer_type(tl.float32))


@triton.jit
def _inputs_at(x, state, token, channel, length, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """The inputs [tokens, channels]. Those before the first token come from the state."""
    is_channel = channel < CHANNELS
    new = tl.load(x + token * CHANNELS + channel, is_channel & (token >= 0) & (token < length), 0.0)
    old = tl.load(state + (token + WIDTH - 1) * CHANNELS + channel, is_channel & (token < 0), 0.0)
    return new.to(tl.float32) + old


@triton.jit
def convolve_kernel(
    table,
    x,
    weight,
    bias,
    out,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_W: tl.constexpr,
):
    first_token, length, state = _sequence_of(table)
    x += first_token * CHANNELS
    out += first_token * CHANNELS
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    is_channel = channel < CHANNELS

    start = tl.zeros_like(length)
    while start < length:
        token = (start + tl.arange(0, BLOCK_T))[:, None]
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
        for tap in tl.static_range(WIDTH):
            weights = tl.load(weight + tap * CHANNELS + channel, is_channel, 0.0).to(tl.float32)
            total += weights * _inputs_at(x, state, token - (WIDTH - 1) + tap, channel, length, CHANNELS, WIDTH)
        if HAS_SILU:
            total *= tl.sigmoid(total)
        tl.store(out + token * CHANNELS + channel, total, is_channel & (token < length))
        start += BLOCK_T

    row = tl.arange(0, BLOCK_W)[:, None]
    last_inputs = _inputs_at(x, state, length - (WIDTH - 1) + row, channel, length, CHANNELS, WIDTH)
    tl.debug_barrier()  # other threads may still be reading the old state
    tl.store(state + row * CHANNELS + channel, last_inputs, is_channel & (row < WIDTH - 1))


@triton.jit
def recur_kernel(
    table,
    query,
    key,
    value,
    decay,
    beta,
    out,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """A program holds some columns of one head's state in its registers, and walks through the tokens."""
    token, length, stored_state = _sequence_of(table)
    head = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    v = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    state_pointers = stored_state + (head * KEY_DIM + k[:, None]) * VALUE_DIM + v[None, :]
    is_state = (k < KEY_DIM)[:, None] & (v < VALUE_DIM)[None, :]
    state = tl.load(state_pointers, is_state, 0.0)

    end = token + length
    while token < end:
        index = token * HEADS + head
        key_offsets = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + k
        keys = tl.load(key + key_offsets, k < KEY_DIM, 0.0).to(tl.float32)[:, None]
        queries = tl.load(query + key_offsets, k < KEY_DIM, 0.0).to(tl.float32)[:, None]
        update = tl.load(value + index * VALUE_DIM + v, v < VALUE_DIM, 0.0).to(tl.float32)
        state *= tl.load(decay + index).to(tl.float32)
        if beta is not None:
            update = (update - tl.sum(keys * state, 0)) * tl.load(beta + index).to(tl.float32)
        state += keys * update[None, :]
        tl.store(out + index * VALUE_DIM + v, tl.sum(queries * state, 0), v < VALUE_DIM)
        token += 1
    tl.store(state_pointers, state, is_state)


class TritonMixers:
    def convolve(
        self, lengths: list[int], states: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> Tensor:
        width, channels = weight.shape
        out = x.new_empty(x.shape)
        with torch.cuda.device_of(x):
            convolve_kernel[(len(lengths), ceil_div(channels, _BLOCK_CHANNELS))](
                table=_table(lengths, states),
                x=x.contiguous(),
                weight=weight.contiguous(),
                bias=bias,
                out=out,
                CHANNELS=channels,
                WIDTH=width,
                HAS_SILU=has_silu,
                BLOCK_T=_BLOCK_TOKENS,
                BLOCK_C=_BLOCK_CHANNELS,
                BLOCK_W=triton.next_power_of_2(width),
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
        _, key_heads, key_dim = key.shape
        _, heads, value_dim = value.shape
        out = value.new_empty(value.shape)
        with torch.cuda.device_of(value):
            recur_kernel[(len(lengths), heads, ceil_div(value_dim, _BLOCK_VALUES))](
                table=_table(lengths, states),
                query=query.contiguous(),
                key=key.contiguous(),
                value=value.contiguous(),
                decay=decay.contiguous(),
                beta=None if beta is None else beta.contiguous(),
                out=out,
                HEADS=heads,
                KEY_HEADS=key_heads,
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                BLOCK_K=triton.next_power_of_2(key_dim),
                BLOCK_V=_BLOCK_VALUES,
            )
        return out


def _table(lengths: list[int], states: list[Tensor]) -> Tensor:
    first_tokens = [0, *accumulate(lengths[:-1])]
    addresses = [state.data_ptr() for state in states]
    upload = Upload(states[0].device)
    table = upload.add_integers(list(zip(first_tokens, lengths, addresses, strict=True)))
    upload.send()
    return table.tensor
