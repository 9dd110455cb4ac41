"""GGUF's quantized blocks, to and from a Weight. Each type's bytes are described once, for both ways."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.weights import CodebookWeight, IntegerWeight, SuperblockWeight, Weight
from snugfit.weights.codebook import float4_codebook
from snugfit.weights.packing import pack, unpack

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Plane(NamedTuple):
    """Some bits of each of a block's values of one kind.

    The low bits of `stride` adjacent bytes hold as many values, and the bits above them hold the next.
    """

    kind: str
    nbytes: int
    width: int = 8
    stride: int = 1
    shift: int = 0  # of these bits in the value


class BlockType(NamedTuple):
    size: int  # weights
    bits: int
    planes: tuple[_Plane, ...]
    scale_zero: int = 0  # the stored scale that stands for 0

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)


_D = _Plane("d", 2)
_DMIN = _Plane("dmin", 2)
_M = _Plane("m", 2)
_NIBBLES = _Plane("codes", 16, width=4, stride=16)
_FIFTH_BITS = _Plane("codes", 4, width=1, shift=4)
_K_NIBBLES = _Plane("codes", 128, width=4, stride=32)
_K_PAIRS = _Plane("codes", 64, width=2, stride=32)
_K_SCALES = _Plane("six-bit scales", 12)
_Q3_K_SCALES = (_Plane("scales", 8, width=4, stride=8), _Plane("scales", 4, width=2, stride=4, shift=4))
_Q6_K_CODES = (_Plane("codes", 128, width=4, stride=64), _K_PAIRS._replace(shift=4))
_IQ4_XS_SCALES = (_Plane("scales", 2, width=2, shift=4), _Plane("scales", 4, width=4))

BLOCK_TYPES = {
    "Q4_0": BlockType(32, 4, (_D, _NIBBLES)),
    "Q4_1": BlockType(32, 4, (_D, _M, _NIBBLES)),
    "Q5_0": BlockType(32, 5, (_D, _FIFTH_BITS, _NIBBLES)),
    "Q5_1": BlockType(32, 5, (_D, _M, _FIFTH_BITS, _NIBBLES)),
    "Q8_0": BlockType(32, 8, (_D, _Plane("signed codes", 32))),
    "IQ4_NL": BlockType(32, 4, (_D, _NIBBLES)),
    "MXFP4": BlockType(32, 4, (_Plane("exponent", 1), _NIBBLES)),
    "Q2_K": BlockType(256, 2, (_Plane("scales and mins", 16, width=4, stride=16), _K_PAIRS, _D, _DMIN)),
    "Q3_K": BlockType(256, 3, (_Plane("codes", 32, 1, 32, shift=2), _K_PAIRS, *_Q3_K_SCALES, _D), scale_zero=32),
    "Q4_K": BlockType(256, 4, (_D, _DMIN, _K_SCALES, _K_NIBBLES)),
    "Q5_K": BlockType(256, 5, (_D, _DMIN, _K_SCALES, _Plane("codes", 32, 1, 32, shift=4), _K_NIBBLES)),
    "Q6_K": BlockType(256, 6, (*_Q6_K_CODES, _Plane("scales", 16), _D)),
    "IQ4_XS": BlockType(256, 4, (_D, *_IQ4_XS_SCALES, _K_NIBBLES._replace(stride=16)), scale_zero=32),
}


def decode_blocks(type_name: str, data: Tensor) -> Weight:
    """`data` is uint8 [rows, the bytes of a row]. The values are exactly those of the gguf library."""
    block_type = BLOCK_TYPES[type_name]
    fields = _read_planes(block_type, data.unflatten(1, (-1, block_type.nbytes)))
    codes = (fields["signed codes"] ^ 0x80 if "signed codes" in fields else fields["codes"]).flatten(1)
    columns = codes.shape[1]
    words = pack(codes, block_type.bits)
    codebook = torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=data.device) if "IQ4" in type_name else None
    if "exponent" in fields:
        scales = fields["exponent"].flatten(1).view(torch.float8_e8m0fnu)
        return CodebookWeight(words.view(torch.uint8), scales, float4_codebook(data.device), columns)

    d = _as_float16(fields["d"])
    if "m" in fields:  # each block is a superblock of one group
        ones = torch.ones_like(d, dtype=torch.int8)
        return SuperblockWeight(words, ones, d, block_type.bits, columns, ones, -_as_float16(fields["m"]))
    if "dmin" in fields:
        both = fields["scales and mins"] if "scales and mins" in fields else _from_six_bits(fields["six-bit scales"])
        scales, mins = (half.flatten(1).view(torch.int8) for half in both.chunk(2, -1))
        return SuperblockWeight(words, scales, d, block_type.bits, columns, mins, _as_float16(fields["dmin"]))
    if "scales" in fields:
        scales = fields["scales"].flatten(1).view(torch.int8) - block_type.scale_zero
        return SuperblockWeight(words, scales, d, block_type.bits, columns, codebook=codebook)
    if codebook is not None:
        return CodebookWeight(words.view(torch.uint8), d, codebook, columns)
    return IntegerWeight(words, d, block_type.bits, columns)


def encode_blocks(type_name: str, weight: IntegerWeight | CodebookWeight | SuperblockWeight) -> Tensor:
    """The inverse of `decode_blocks`, for a weight in the form that it gives."""
    block_type = BLOCK_TYPES[type_name]
    num_rows, columns = weight.shape

    def by_block(values: Tensor) -> Tensor:
        return values.contiguous().view(torch.uint8).view(num_rows, columns // block_type.size, -1)

    codes = by_block(unpack(weight.words, block_type.bits, columns))
    fields = {"codes": codes, "signed codes": codes ^ 0x80}
    if type_name == "MXFP4":
        fields["exponent"] = by_block(weight.scales)
    elif not isinstance(weight, SuperblockWeight):
        fields["d"] = by_block(weight.scales.half())
    else:
        fields["d"] = by_block(weight.super_scales)
        fields["scales"] = by_block(weight.scales + block_type.scale_zero)
        if weight.mins is not None and weight.super_mins is not None:
            fields["m"] = by_block(-weight.super_mins)
            fields["dmin"] = by_block(weight.super_mins)
            fields["scales and mins"] = torch.cat([fields["scales"], by_block(weight.mins)], -1)
    if _K_SCALES in block_type.planes:
        fields["six-bit scales"] = _to_six_bits(fields["scales and mins"])
    return torch.cat([_write_plane(plane, fields[plane.kind]) for plane in block_type.planes], -1).flatten(1)


def _read_planes(block_type: BlockType, blocks: Tensor) -> dict[str, Tensor]:
    """Each kind's values, as uint8 [rows, blocks, values]."""
    parts = defaultdict(list)
    for plane, data in zip(block_type.planes, blocks.split([p.nbytes for p in block_type.planes], -1), strict=True):
        data = data.unflatten(-1, (-1, plane.stride)).contiguous()
        mask = 2**plane.width - 1
        if plane.stride % 8 == 0 and plane.width < 8:  # eight bytes at a time is faster
            data = data.view(torch.int64)
            mask *= 0x0101010101010101
        bits = [((data >> shift) & mask) << plane.shift for shift in range(0, 8, plane.width)]
        parts[plane.kind].append(torch.stack(bits, -2).flatten(-3).view(torch.uint8))
    return {kind: sum(others, first) for kind, (first, *others) in parts.items()}


def _write_plane(plane: _Plane, values: Tensor) -> Tensor:
    bits = (values >> plane.shift) & (2**plane.width - 1)
    bits = bits.unflatten(-1, (-1, 8 // plane.width, plane.stride))
    return (bits << _shifts(plane, values.device)).sum(-2, dtype=torch.uint8).flatten(-2)


def _shifts(plane: _Plane, device: torch.device) -> Tensor:
    return torch.arange(0, 8, plane.width, dtype=torch.uint8, device=device)[:, None]


def _as_float16(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16).flatten(1)


def _from_six_bits(data: Tensor) -> Tensor:
    """Eight scales and eight mins. The last four of each keep their top two bits in the first four's bytes."""
    scales, mins, nibbles = data.chunk(3, -1)
    last_scales = (nibbles & 15) | (scales >> 6 << 4)
    last_mins = (nibbles >> 4) | (mins >> 6 << 4)
    return torch.cat([scales & 63, last_scales, mins & 63, last_mins], -1)


def _to_six_bits(values: Tensor) -> Tensor:
    scales, last_scales, mins, last_mins = values.chunk(4, -1)
    nibbles = (last_scales & 15) | (last_mins << 4)
    return torch.cat([scales | (last_scales >> 4 << 6), mins | (last_mins >> 4 << 6), nibbles], -1)
