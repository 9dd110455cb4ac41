"""Small unsigned integers packed into int32 words along the last dimension, as one bit stream, low bits first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.utils.units import ceil_div


def pack(codes: Tensor, bits: int) -> Tensor:
    words = ceil_div(codes.shape[-1] * bits, 32)
    codes = pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 32))
    if 8 % bits:  # eight codes fill a whole number of bytes
        stream = _split(_join(codes.long(), bits, 8), 8, bits).to(torch.uint8)
    else:
        stream = _join(codes, bits, 8 // bits)
    return stream.view(torch.int32)[..., :words].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    stream = words.contiguous().view(torch.uint8)
    if 8 % bits:
        eights = _join(pad(stream, (0, -stream.shape[-1] % bits)).long(), 8, bits)
        return _split(eights, bits, 8)[..., :count].to(torch.uint8)
    return _split(stream, bits, 8 // bits)[..., :count]


def slice_fields(words: Tensor, bits: int, fields: range) -> Tensor:
    width = 8 * words.itemsize
    if fields.start * bits % width == fields.stop * bits % width == 0:
        return words[..., fields.start * bits // width : fields.stop * bits // width]
    return pack(unpack(words, bits, fields.stop)[..., fields.start :], bits)


def _join(fields: Tensor, bits: int, count: int) -> Tensor:
    fields = fields.unflatten(-1, (-1, count))
    joined = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, count):
        joined |= fields[..., index] << (index * bits)
    return joined


def _split(joined: Tensor, bits: int, count: int) -> Tensor:
    return torch.stack([joined >> (index * bits) & (2**bits - 1) for index in range(count)], -1).flatten(-2)
