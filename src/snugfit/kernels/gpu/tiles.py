"""A tile of any weight, dequantized in registers from the tensors as they are stored."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, Weight

INTEGERS, TABLE, FLOAT8 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_BYTE_SCALES = {torch.float8_e4m3fn: 1, torch.float8_e8m0fnu: 2}  # older GPUs cannot convert these


class Operand(NamedTuple):
    """A tensor that the weight lacks is stood in for by its codes."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    lookup: Tensor  # each column's group, or the codebook
    factor: float
    constants: dict[str, Any]


def operand_of(weight: Weight) -> Operand | None:
    if not isinstance(weight, IntegerWeight | CodebookWeight | Float8Weight):
        return None
    (rows, columns), scales = weight.shape, weight.scales.contiguous()
    zeros, lookup, factor, bits, group = None, None, 1.0, 8, columns // scales.shape[1]
    if isinstance(weight, IntegerWeight):
        kind, codes, bits, zeros, lookup = (
            INTEGERS,
            weight.words.contiguous(),
            weight.bits,
            weight.zeros,
            weight.group_of,
        )
        group = group if lookup is None else 0
    elif isinstance(weight, Float8Weight):
        kind, codes, group = FLOAT8, weight.values.contiguous().view(torch.uint8), weight.group_size
    elif weight.words[0].nbytes % 4 == 0:
        kind, codes, bits = TABLE, weight.words.contiguous().view(torch.int32), 4
        lookup, factor = weight.codebook, 1 / weight.divisor
    else:
        return None
    constants = {
        **{"N": rows, "K": columns, "KIND": kind.value, "BITS": bits, "STRIDE": codes.shape[1]},
        **{"GROUP": group, "GROUPS": scales.shape[1], "ZEROS": zeros is not None},
        "SCALE_KIND": _BYTE_SCALES.get(scales.dtype, 0),
    }
    scales = scales.view(torch.uint8) if scales.dtype in _BYTE_SCALES else scales
    zeros, lookup = (codes if tensor is None else tensor.contiguous() for tensor in (zeros, lookup))
    return Operand(codes, scales, zeros, lookup, factor, constants)


@triton.jit
def from_e4m3(byte):
    """Its bits, moved up, are a float16 that is 256 times too small."""
    bits = byte.to(tl.int32)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def _fields(words, n, start, BITS: tl.constexpr, STRIDE: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = words + n[:, None].to(tl.int64) * STRIDE
    if 32 % BITS == 0:  # each word is loaded once
        at = start // (32 // BITS) + tl.arange(0, BK * BITS // 32)[None, :]
        own = tl.load(rows + at, at < STRIDE, 0)
        fields = tl.reshape(own[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :], (BN, BK))
    else:
        bit = (start + tl.arange(0, BK)[None, :]) * BITS
        low = tl.load(rows + bit // 32, bit // 32 < STRIDE, 0).to(tl.uint32, bitcast=True).to(tl.int64)
        high = tl.load(rows + bit // 32 + 1, bit // 32 + 1 < STRIDE, 0).to(tl.int64)
        fields = ((low | high << 32) >> (bit % 32)).to(tl.int32)
    return fields & ((1 << BITS) - 1)


@triton.jit
def _by_group(
    numbers, group_of, n, start,
    K: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    rows, k = numbers + n[:, None] * GROUPS, tl.minimum(start + tl.arange(0, BK), K - 1)
    if GROUP == 0:
        found = tl.load(rows + tl.load(group_of + k)[None, :])
    elif GROUPS == 1 or GROUP % BK == 0:
        found = tl.load(rows + start // GROUP)
    elif BK % GROUP == 0:
        own = tl.load(rows + tl.minimum(start // GROUP + tl.arange(0, BK // GROUP), GROUPS - 1)[None, :])
        found = tl.reshape(tl.broadcast_to(own[:, :, None], (BN, BK // GROUP, GROUP)), (BN, BK))
    else:
        found = tl.load(rows + (k // GROUP)[None, :])
    return found


@triton.jit
def tile(
    codes, scales, zeros, lookup, n, start,
    K: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, ZEROS: tl.constexpr, SCALE_KIND: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Float32 [BN, BK] of rows `n`, which must exist, from column `start`. Columns past the end are only finite."""
    if KIND == FLOAT8:
        k = start + tl.arange(0, BK)[None, :]
        values = from_e4m3(tl.load(codes + n[:, None].to(tl.int64) * STRIDE + k, k < K, 0))
    elif KIND == TABLE:
        values = tl.load(lookup + _fields(codes, n, start, BITS, STRIDE, BN, BK))
    else:  # in the mantissa of 2^23 a code needs no conversion, which is slow
        values = (_fields(codes, n, start, BITS, STRIDE, BN, BK) | 0x4B000000).to(tl.float32, bitcast=True)
        if ZEROS:
            values -= 8388608.0 + _by_group(zeros, lookup, n, start, K, GROUP, GROUPS, BN, BK).to(tl.float32)
        else:
            values -= 8388608.0 + (1 << (BITS - 1))
    stored = _by_group(scales, lookup, n, start, K, GROUP, GROUPS, BN, BK)
    if SCALE_KIND == 1:
        steps = from_e4m3(stored)
    elif SCALE_KIND == 2:
        steps = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        steps = stored.to(tl.float32)
    return values * steps
