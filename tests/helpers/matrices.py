"""Random weights of every kind that kernels take."""

import math
from dataclasses import replace

import torch

from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack

INTEGERS = [
    "int2",
    "int3",
    "int4",
    "int6",
    "int8",
    "int4 in 16s",
    "int3 zeros",
    "int4 zeros",
    "int4 shuffled",
    "int4 sharded",
]
KINDS = [*INTEGERS, "nf4", "nvfp4", "mxfp4", "fp8", "fp8 blocks"]


def random_weight(bits, rows, groups, group_size, scale=0.01, zeros=False):
    columns = groups * group_size
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    zero_points = torch.randint(2**bits, (rows, groups), dtype=torch.uint8) if zeros else None
    scales = (torch.randn(rows, groups) * scale).bfloat16()
    return IntegerWeight(pack(codes, bits), scales, bits, columns, zero_points)


def of_kind(kind, rows, columns):
    """A weight of one of KINDS. To test ragged ends, "int4 sharded" and "nvfp4" have fewer columns than asked for."""
    if kind.startswith("int"):
        return _integer_weight(kind, rows, columns)
    if kind.startswith("fp8"):
        return _float8_weight(kind, rows, columns)
    return _codebook_weight(kind, rows, columns)


def _integer_weight(kind, rows, columns):
    bits = int(kind[3])
    group_size = 16 if "16" in kind else 128
    is_shuffled = kind.endswith(("shuffled", "sharded"))
    weight = random_weight(bits, rows, columns // group_size, group_size, zeros=is_shuffled or "zeros" in kind)
    if is_shuffled:
        weight = replace(weight, group_of=torch.randperm(columns).int() // group_size)
    if "sharded" in kind:
        weight = weight.slice_columns(range(columns // 2 + 8))
    return weight


def _float8_weight(kind, rows, columns):
    group_size = 160 if "blocks" in kind else columns
    values = (torch.randn(rows, columns) * 64).to(torch.float8_e4m3fn)
    scales = torch.rand(rows, math.ceil(columns / group_size)) / 999
    return Float8Weight(values, scales, group_size)


def _codebook_weight(kind, rows, columns):
    words = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = torch.rand(rows, columns // 16) + 0.1
    if kind == "nf4":
        codebook = torch.linspace(-0.96, 0.96, 16).erfinv()
        return CodebookWeight(words, scales[:, ::4] / 9, codebook, columns)
    codebook = float4_codebook(words.device)
    if kind == "mxfp4":
        return CodebookWeight(words, (scales[:, ::2] / 64).to(torch.float8_e8m0fnu), codebook, columns)
    weight = CodebookWeight(words, scales.to(torch.float8_e4m3fn), codebook, columns, divisor=77.0)
    return weight.slice_columns(range(columns - 16))
