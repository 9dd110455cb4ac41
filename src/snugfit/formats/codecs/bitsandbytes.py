"""bitsandbytes blocks run over the flattened matrix, and its bytes hold the high nibble first."""

import math

import torch

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import Parts
from snugfit.formats.layouts.bitsandbytes import quant_state
from snugfit.formats.layouts.entry import Layer
from snugfit.weights import CodebookWeight, IntegerWeight
from snugfit.weights.packing import pack


def read_4bit(parts: Parts, scheme: Scheme) -> CodebookWeight:
    state = quant_state(Layer(parts.checkpoint, parts.entry.stem), scheme.kind) or {}
    scales = parts["weight.absmax"]
    if parts.entry.has("weight.nested_absmax"):
        outer = parts["weight.nested_absmax"].repeat_interleave(state.get("nested_blocksize", 256))[: len(scales)]
        scales = parts["weight.nested_quant_map"][scales.int()] * outer + state.get("nested_offset", 0.0)
    pairs = parts["weight"].view(-1).view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).view(-1)[: parts.rows * parts.columns].view(parts.rows, -1)
    # Blocks cross the ends of rows that they do not divide. Groups of the common divisor never do.
    group = math.gcd(parts.columns, state["blocksize"])
    scales = scales.repeat_interleave(state["blocksize"] // group)[: codes.numel() // group].view(parts.rows, -1)
    return CodebookWeight(pack(codes, 4), scales, parts["weight.quant_map"], parts.columns)


def read_8bit(parts: Parts, scheme: Scheme) -> IntegerWeight:
    return IntegerWeight.from_levels(parts["weight"].short(), parts["SCB"].float()[:, None] / 127, 8)
