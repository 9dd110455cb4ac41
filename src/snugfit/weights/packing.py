"""Small unsigned integers packed into int32 words along the last dimension, as one bit stream, low bits first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.utils.units import ceil_div


def pack(codes: Tensor, bits: int) -> Tensor:
    num_words = ceil_div(codes.shape[-1] * bits, 32)
    codes = pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 32))
    if 8 % bits == 0:
        stream = _join(codes, bits, count=8 // bits)
    else:
        # Codes straddle bytes, but eight of them fill exactly `bits` bytes of an int64.
        eights = _viewed(codes, torch.int64)
        for count in (1, 2, 4):  # each step closes the gap between two stretches of so many codes
            low = eights & _low_bits(count * bits, of_every=16 * count)
            eights = ((eights ^ low) >> (count * (8 - bits))) | low
        stream = eights.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].contiguous().flatten(-2)
    return stream.view(torch.int32)[..., :num_words].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    stream = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return _split(stream, bits, count=8 // bits)[..., :count]
    padding = -stream.shape[-1] % bits
    by_eight_codes = pad(stream, (0, padding)).unflatten(-1, (-1, bits))
    eights = _viewed(pad(by_eight_codes, (0, 8 - bits)).flatten(-2), torch.int64)
    for stretch in (4, 2, 1):
        low = eights & _low_bits(stretch * bits, of_every=16 * stretch)
        eights = ((eights ^ low) << (stretch * (8 - bits))) | low
    return eights.view(torch.uint8)[..., :count]


def slice_fields(words: Tensor, bits: int, fields: range) -> Tensor:
    """The packed form of a range of codes. It is a view if the range starts and stops between words."""
    word_bits = 8 * words.itemsize
    start_bit = fields.start * bits
    stop_bit = fields.stop * bits
    if start_bit % word_bits == 0 and stop_bit % word_bits == 0:
        return words[..., start_bit // word_bits : stop_bit // word_bits]
    return pack(unpack(words, bits, fields.stop)[..., fields.start :], bits)


def _viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a wider type. `contiguous` can leave a dimension of size 1 with a stride that `view` refuses."""
    return data.reshape(-1).view(dtype).view(*data.shape[:-1], data.shape[-1] // dtype.itemsize)


def _low_bits(count: int, of_every: int) -> int:
    """A mask for an int64."""
    return sum((2**count - 1) << shift for shift in range(0, 64, of_every))


def _join(fields: Tensor, bits: int, count: int) -> Tensor:
    """Joins every `count` adjacent fields of `bits` bits into one integer."""
    fields = fields.unflatten(-1, (-1, count))
    joined = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, count):
        joined |= fields[..., index] << (index * bits)
    return joined


def _split(joined: Tensor, bits: int, count: int) -> Tensor:
    """Splits each integer into `count` fields of `bits` bits."""
    mask = 2**bits - 1
    fields = [(joined >> (index * bits)) & mask for index in range(count)]
    return torch.stack(fields, -1).flatten(-2)
