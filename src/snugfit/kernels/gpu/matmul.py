"""Activations times a packed weight: for one token, for many, and for the experts of a mixture."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.gpu.tiles import Operand, tile


@triton.jit
def one_token(
    x, out, codes, scales, zeros, lookup, factor,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, ZEROS: tl.constexpr, SCALE_KIND: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    sums = tl.zeros((BN, BK), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        w = tile(codes, scales, zeros, lookup, tl.minimum(n, N - 1), start,
                 K, KIND, BITS, STRIDE, GROUP, GROUPS, ZEROS, SCALE_KIND, BN, BK)  # fmt: skip
        sums += w * tl.load(x + k, k < K, 0.0).to(tl.float32)[None, :]
    tl.store(out + n, tl.sum(sums, 1) * factor, n < N)


@triton.jit
def _product(
    x, out, sources, targets, is_real, codes, scales, zeros, lookup, factor,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, ZEROS: tl.constexpr, SCALE_KIND: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Rows `sources` of x give rows `targets` of out."""
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)[None, :]
        own = tl.load(x + sources[:, None].to(tl.int64) * K + k, is_real[:, None] & (k < K), 0.0)
        w = tile(codes, scales, zeros, lookup, tl.minimum(n, N - 1), start,
                 K, KIND, BITS, STRIDE, GROUP, GROUPS, ZEROS, SCALE_KIND, BN, BK)  # fmt: skip
        sums = tl.dot(own, tl.trans((w * factor).to(own.dtype)), sums)
    tl.store(out + targets[:, None].to(tl.int64) * N + n[None, :], sums, is_real[:, None] & (n < N)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def many_tokens(
    x, out, tokens, codes, scales, zeros, lookup, factor,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, ZEROS: tl.constexpr, SCALE_KIND: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    _product(x, out, m, m, m < tokens, codes, scales, zeros, lookup, factor,
             N, K, KIND, BITS, STRIDE, GROUP, GROUPS, ZEROS, SCALE_KIND, BM, BN, BK)  # fmt: skip


@triton.jit
def routed_tokens(
    x, out, order, starts, offsets, factors, codes, scales, zeros, lookup, SHARING: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, ZEROS: tl.constexpr, SCALE_KIND: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(0)
    first, end, own = tl.load(starts + expert), tl.load(starts + expert + 1), offsets + 4 * expert
    while first < end:
        m = first + tl.arange(0, BM)
        places = tl.load(order + m, m < end, 0)
        _product(x, out, places // SHARING, places, m < end,
                 codes + tl.multiple_of(tl.load(own), 16), scales + tl.load(own + 1), zeros + tl.load(own + 2),
                 lookup + tl.load(own + 3), tl.load(factors + expert),
                 N, K, KIND, BITS, STRIDE, GROUP, GROUPS, ZEROS, SCALE_KIND, BM, BN, BK)  # fmt: skip
        first += BM


def tiling(tokens: int) -> dict[str, int]:
    """Few tokens take narrow tiles, so that every multiprocessor has some."""
    if tokens == 1:
        return {"BN": 8, "BK": 512, "num_warps": 4}
    if tokens <= 64:
        return {"BM": 16 if tokens <= 16 else 64, "BN": 32, "BK": 128, "num_warps": 4}
    return {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8}


def multiply(x: Tensor, weight: Operand) -> Tensor:
    """x is [tokens, columns]."""
    out, sizes = x.new_empty(len(x), rows := weight.constants["N"]), tiling(len(x))
    across = triton.cdiv(rows, sizes["BN"])
    with torch.cuda.device_of(x):
        if len(x) == 1:
            one_token[across,](x.contiguous(), out, *weight[:5], **weight.constants, **sizes)
        else:
            grid = triton.cdiv(len(x), sizes["BM"]), across
            many_tokens[grid](x.contiguous(), out, len(x), *weight[:5], **weight.constants, **sizes)
    return out


@dataclass(frozen=True)
class Stack:
    """One layer of each expert. They stay where they lie, and are reached by their distance from the first."""

    operands: list[Operand]
    offsets: Tensor  # [experts, 4], in elements
    factors: Tensor

    @classmethod
    def of(cls, operands: list[Operand]) -> "Stack | None":
        first = operands[0]
        if any((own.constants, own.scales.dtype) != (first.constants, first.scales.dtype) for own in operands):
            return None
        offsets = [
            [
                (tensor.data_ptr() - base.data_ptr()) // base.itemsize
                for tensor, base in zip(own[:4], first[:4], strict=True)
            ]
            for own in operands
        ]
        if any(own[0] % 16 for own in offsets):  # the kernel loads wide words
            return None
        device = first.codes.device
        factors = torch.tensor([own.factor for own in operands], dtype=torch.float32, device=device)
        return cls(operands, torch.tensor(offsets, device=device), factors)

    def multiply(self, x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        """A row for each choice of each token. `order` lists those by expert, and `starts` where each begins."""
        first, sizes = self.operands[0], tiling(max(2, len(order) // len(self.operands)))
        out = x.new_zeros(len(order), first.constants["N"])
        grid = len(self.operands), triton.cdiv(out.shape[1], sizes["BN"])
        arguments = x.contiguous(), out, order, starts, self.offsets, self.factors, *first[:4], len(order) // len(x)
        with torch.cuda.device_of(x):
            routed_tokens[grid](*arguments, **first.constants, **sizes)
        return out
