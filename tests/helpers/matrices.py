"""Random weights of every kind that kernels take."""

import math
from dataclasses import replace

import torch

from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.formats.codecs.gguf_blocks import BLOCK_TYPES, decode_blocks
from snugfit.kernels.cpu.kernels import native_cpu
from snugfit.utils.units import ceil_div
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
GGUF_TYPES = list(GGUF_SCHEMES)


def max_level(isa=None):
    """The largest magnitude that the kernels round an activation to."""
    return 120 if native_cpu(isa)[0] == "zen" else 127


def on_the_int8_grid(tokens, columns, isa=None):
    """Activations that int8 holds exactly, so that any difference from the reference is a fault."""
    peak = max_level(isa)
    runs = torch.randint(-peak, peak + 1, (tokens, ceil_div(columns, 32), 32)).float()
    runs[..., 0] = peak
    return (runs * torch.rand(*runs.shape[:2], 1)).flatten(1)[:, :columns]


def random_weight(bits, rows, groups, group_size, scale=0.01, zeros=False):
    columns = groups * group_size
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    zero_points = torch.randint(2**bits, (rows, groups), dtype=torch.uint8) if zeros else None
    scales = (torch.randn(rows, groups) * scale).bfloat16()
    return IntegerWeight(pack(codes, bits), scales, bits, columns, zero_points)


def of_kind(kind, rows, columns):
    """A weight of one of KINDS or GGUF_TYPES. To test ragged ends, "int4 sharded" and "nvfp4" lack some columns."""
    if kind in GGUF_TYPES:
        return decode_blocks(kind, gguf_bytes(kind, rows, columns))
    if kind.startswith("int"):
        return _integer_weight(kind, rows, columns)
    if kind.startswith("fp8"):
        return _float8_weight(kind, rows, columns)
    return _codebook_weight(kind, rows, columns)


def gguf_bytes(type_name, rows, columns):
    """Random blocks, as [rows, bytes]. Only their floats are held to a range, so that the weights are near 0.1."""
    block_type = BLOCK_TYPES[type_name]
    shape = (rows, columns // block_type.size)
    largest_level = 127 if "IQ4" in type_name else 2**block_type.bits
    largest_subscale = 32 if block_type.size == 256 else 1
    planes = []
    for plane in block_type.planes:
        if plane.kind == "exponent":
            planes.append(torch.randint(117, 123, (*shape, 1), dtype=torch.uint8))
        elif plane.kind == "d":
            planes.append((torch.randn(*shape, 1) / 4 / largest_level / largest_subscale).half().view(torch.uint8))
        elif plane.kind in ("m", "dmin"):
            planes.append((torch.randn(*shape, 1) / 8 / largest_subscale).half().view(torch.uint8))
        else:
            planes.append(torch.randint(256, (*shape, plane.nbytes), dtype=torch.uint8))
    return torch.cat(planes, -1).flatten(1)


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
