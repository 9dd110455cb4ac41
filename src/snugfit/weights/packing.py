"""Small unsigned integers packed into int32 words along the last dimension, low bits first."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack(codes: Tensor, bits: int) -> Tensor:
    codes = pad(codes.to(torch.uint8), (0, -codes.shape[-1] % (32 // bits)))
    fields = codes.unflatten(-1, (-1, 8 // bits))
    packed = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // bits):
        packed |= fields[..., index] << (index * bits)
    return packed.view(torch.int32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    packed = words.contiguous().view(torch.uint8)
    fields = [packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2)[..., :count]
