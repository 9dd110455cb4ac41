"""Random weights of every kind that kernels take."""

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
    "int4 cut",
]
KINDS = [*INTEGERS, "nf4", "nvfp4", "mxfp4", "fp8", "fp8 blocks"]


def random_weight(bits, rows, groups, group_size, scale=0.01, zeros=False):
    words = pack(torch.randint(2**bits, (rows, groups * group_size), dtype=torch.uint8), bits)
    points = torch.randint(2**bits, (rows, groups), dtype=torch.uint8) if zeros else None
    return IntegerWeight(words, (torch.randn(rows, groups) * scale).bfloat16(), bits, groups * group_size, points)


def of_kind(kind, rows, columns):
    if kind.startswith("int"):
        size, is_shuffled = 16 if "16" in kind else 128, kind.endswith(("shuffled", "cut"))
        weight = random_weight(int(kind[3]), rows, columns // size, size, zeros=is_shuffled or "zeros" in kind)
        weight = replace(weight, group_of=torch.randperm(columns).int() // size) if is_shuffled else weight
        return weight.inputs(range(columns // 2 + 8)) if "cut" in kind else weight
    if kind.startswith("fp8"):
        size = 160 if "blocks" in kind else columns
        values = (torch.randn(rows, columns) * 64).to(torch.float8_e4m3fn)
        return Float8Weight(values, torch.rand(rows, -(-columns // size)) / 999, size)
    words, scales = torch.randint(256, (rows, columns // 2), dtype=torch.uint8), torch.rand(rows, columns // 16) + 0.1
    if kind == "nf4":
        return CodebookWeight(words, scales[:, ::4] / 9, torch.linspace(-0.96, 0.96, 16).erfinv(), columns)
    codebook = float4_codebook(words.device)
    if kind == "mxfp4":
        return CodebookWeight(words, (scales[:, ::2] / 64).to(torch.float8_e8m0fnu), codebook, columns)
    return CodebookWeight(words, scales.to(torch.float8_e4m3fn), codebook, columns, 77.0).inputs(range(columns - 16))
